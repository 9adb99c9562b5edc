package bridge

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/control"
	"github.com/penstock-go/penstock/internal/fifo"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
)

// ErrSlotsHeld says that no frame can come until the caller releases one.
var ErrSlotsHeld = errors.New("every slot is held")

const (
	// heldFor is how long a caller with every slot may wait for a frame: another thread may be about to release one.
	heldFor = time.Second
	// leaveWithin is how long closing waits for the producer to hear of it.
	leaveWithin = 5 * time.Second
)

// A Subscription receives a stream. It is safe for concurrent use.
type Subscription struct {
	end
	subscriber *stages.Subscriber
	latest     bool
	fence      *fence // nil on the host
	arrived    chan struct{}
	emptied    chan struct{}

	mu      sync.Mutex
	queue   fifo.Queue[Frame]
	ring    *ring
	starved time.Time // since when a caller has waited with every slot held
	stopped bool
	failure error             // of a release
	unseen  map[string]uint64 // frames that came, but that the caller never got
	bytes   uint64            // in those
}

// A ring is the slots of one format.
type ring struct {
	pipeline.Input
	number uint64
	whole  Array // a full frame, at address 0
	held   int   // under the subscription's lock
}

var rings atomic.Uint64

// A Frame keeps its slot until its Release.
type Frame struct {
	pipeline.Frame
	ring *ring
	from *Subscription
}

// Subscribe connects to NATS, and joins the stream in the background.
func Subscribe(stream string, options []string, getenv func(string) string) (*Subscription, error) {
	s := &Subscription{arrived: make(chan struct{}, 1), emptied: make(chan struct{}, 1), unseen: map[string]uint64{}}
	var own []stages.SubscribeOption
	index := -1
	s.register()
	s.number("gpu", 0, math.MaxInt32, func(n int) { index, own = n, append(own, stages.OnGPU(n)) })
	policies := map[string]stages.SubscribeOption{"lossless": stages.Lossless(), "drop": stages.Drop(), "latest": stages.Latest()}
	s.choice("policy", []string{"lossless", "drop", "latest"}, func(v string) { s.latest, own = v == "latest", append(own, policies[v]) })
	s.toggle("follow", func() { own = append(own, stages.Follow()) })
	s.number("frames", 1, math.MaxInt, func(n int) { own = append(own, stages.Frames(uint64(n))) })
	s.flags.Func("group", "", func(v string) error {
		own = append(own, stages.Group(v))
		return control.CheckName("group", v)
	})
	if err := s.parse(stream, options); err != nil {
		return nil, err
	}
	if index >= 0 {
		device, err := openGPU(index)
		if err == nil {
			s.fence, err = fenceOf(device)
		}
		if err != nil {
			return nil, err
		}
	}
	if err := s.connect("consumer", getenv); err != nil {
		return nil, err
	}
	for _, o := range s.shared {
		own = append(own, o)
	}
	s.subscriber = stages.Subscribe(s.conn, stream, append(own, stages.Slots(s.slots))...)
	s.graph.From(s.subscriber).To(s).Named("caller")
	s.start()
	return s, nil
}

func openGPU(index int) (*gpu.Device, error) {
	if n, err := gpu.Count(); err == nil && index >= n {
		return nil, Mistaken("there is no GPU %d: choose from 0 to %d", index, n-1)
	}
	return gpu.Open(index)
}

// OpenSink implements [pipeline.Sink].
func (s *Subscription) OpenSink(ctx context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	r := &ring{Input: env.Inputs()[0], number: rings.Add(1)}
	r.whole = arrayOf(r.Format, r.Memory)
	s.mu.Lock()
	defer s.mu.Unlock()
	// Without this wait, rings would pile up behind a slow caller.
	for s.queue.Len() > 0 && !s.latest && ctx.Err() == nil {
		s.mu.Unlock()
		select {
		case <-s.emptied:
		case <-ctx.Done():
		}
		s.mu.Lock()
	}
	s.ring, s.starved = r, time.Time{}
	return func(_ context.Context, f pipeline.Frame) error {
		s.mu.Lock()
		defer s.mu.Unlock()
		// The pipeline cannot know when the caller will ask, so the newest frame is chosen here too.
		if s.latest {
			s.discard("superseded")
		}
		if s.queue.Push(Frame{f.Retain(), r, s}); s.stopped {
			s.discard("abandoned")
		}
		kick(s.arrived)
		return nil
	}, nil
}

// discard empties the queue. The caller holds the lock.
func (s *Subscription) discard(cause string) {
	for s.queue.Len() > 0 {
		f := s.queue.Pop()
		s.unseen[cause]++
		s.bytes += uint64(f.Data().Len())
		f.Frame.Release(nil)
	}
}

// Receive returns the next frame, or io.EOF after the last. A negative timeout is none.
func (s *Subscription) Receive(timeout time.Duration) (Frame, error) {
	f, err := s.take()
	if timeout == 0 || !errors.Is(err, ErrTimeout) {
		return f, err
	}
	for began := time.Now(); ; {
		pause := heldFor / 4
		if timeout > 0 {
			if pause = min(pause, timeout-time.Since(began)); pause <= 0 {
				return f, err
			}
		}
		select {
		case <-s.arrived:
		case <-s.done:
		case <-time.After(pause):
		}
		if f, err = s.take(); !errors.Is(err, ErrTimeout) {
			return f, err
		}
	}
}

func (s *Subscription) take() (Frame, error) {
	over := closed(s.done) // read first: the last frame is queued before it is set
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.failure != nil:
		return Frame{}, s.failure
	case s.queue.Len() > 0:
		f := s.queue.Pop()
		if f.ring.held++; s.queue.Len() > 0 {
			kick(s.arrived) // for another thread
		} else {
			kick(s.emptied)
		}
		return f, nil
	case s.stopped || over && s.err == nil:
		return Frame{}, io.EOF
	case over:
		return Frame{}, s.err
	case s.ring == nil || s.ring.held < s.ring.Slots:
	case s.starved.IsZero():
		s.starved = time.Now()
	case time.Since(s.starved) > heldFor:
		s.starved = time.Time{}
		return Frame{}, fmt.Errorf("%w (%d), so no frame can come: let go of a frame and its arrays, copy what you keep, or ask for more slots",
			ErrSlotsHeld, s.ring.Slots)
	}
	return Frame{}, ErrTimeout
}

// End leaves the stream. Frames that the caller holds stay valid.
func (s *Subscription) End(_ string, timeout time.Duration) error {
	s.mu.Lock()
	s.stopped = true
	s.discard("abandoned")
	s.mu.Unlock()
	s.graph.Drain()
	if err := s.await(timeout); errors.Is(err, ErrTimeout) {
		return err
	}
	return nil // how the stream ended is for Receive to say
}

// Close is End with a limit, after which it stops without the producer's knowing.
func (s *Subscription) Close() {
	_ = s.End("", leaveWithin)
	s.cancel()
	<-s.done
}

// Report returns a [stages.ConsumerReport], in which a frame that the caller never got counts as dropped.
func (s *Subscription) Report() any {
	s.mu.Lock()
	defer s.mu.Unlock()
	r := s.subscriber.Report()
	for cause, n := range s.unseen {
		r.Dropped[cause] += n
		r.Frames -= min(n, r.Frames)
	}
	r.Bytes -= min(s.bytes, r.Bytes)
	return r
}

// Format returns the frame's format, and a number that no other format has had in this process.
func (f Frame) Format() (pipeline.Format, uint64) { return f.ring.Format, f.ring.number }

// Array returns the frame's elements.
func (f Frame) Array() Array { return f.ring.whole.over(f.Data()) }

// Release gives the slot back once the work so far on the CUDA streams has finished. It does not
// wait. If that work fails or cannot be followed, the slot stays out of use, and Receive fails.
func (f Frame) Release(streams []uintptr) {
	s := f.from
	s.mu.Lock()
	f.ring.held--
	s.starved = time.Time{}
	s.mu.Unlock()
	if s.fence == nil || len(streams) == 0 {
		f.Frame.Release(nil)
		return
	}
	for i, stream := range streams {
		kept := f.Frame
		if i < len(streams)-1 {
			kept = kept.Retain()
		}
		s.fence.after(stream, func(err error) {
			if err == nil {
				kept.Release(nil)
				return
			}
			s.mu.Lock()
			defer s.mu.Unlock()
			if s.failure == nil {
				s.failure = fmt.Errorf("wait for the GPU work on a released frame: %w", err)
			}
			s.graph.Drain()
		})
	}
}
