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
	"github.com/penstock-go/penstock/internal/base/fifo"
	"github.com/penstock-go/penstock/internal/stream/control"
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
	sink       *pipeline.Node
	latest     bool
	inGroup    bool
	fence      *fence // nil on the host
	arrived    chan struct{}
	emptied    chan struct{}

	mu      sync.Mutex
	queue   fifo.Queue[Frame]
	input   *input    // the newest
	starved time.Time // since when a caller has waited with every slot held
	stopped bool
	failure error // of a release
}

// An input is one opening of the sink, and so one format.
type input struct {
	pipeline.Input
	env    *pipeline.Env
	number uint64
	whole  Array // a full frame, at address 0
	// held counts the slots that the caller has, under the subscription's lock. Formats that share a
	// Buffer share it.
	held *int
}

var formatNumbers atomic.Uint64

// A Frame keeps its slot until its Release.
type Frame struct {
	pipeline.Frame
	input *input
	from  *Subscription
}

// Subscribe connects to NATS, and joins the stream in the background.
func Subscribe(stream string, options []string, getenv func(string) string) (*Subscription, error) {
	s := &Subscription{arrived: make(chan struct{}, 1), emptied: make(chan struct{}, 1)}
	var own []stages.SubscribeOption
	index := -1
	s.register()
	s.number("gpu", 0, math.MaxInt32, func(n int) { index, own = n, append(own, stages.OnGPU(n)) })
	policies := map[string]stages.SubscribeOption{"lossless": stages.Lossless(), "drop": stages.Drop(), "latest": stages.Latest()}
	s.choice("policy", []string{"lossless", "drop", "latest"}, func(v string) { s.latest, own = v == "latest", append(own, policies[v]) })
	s.toggle("follow", func() { own = append(own, stages.Follow()) })
	s.number("frames", 1, math.MaxInt, func(n int) { own = append(own, stages.Frames(uint64(n))) })
	s.flags.Func("group", "", func(v string) error {
		s.inGroup, own = true, append(own, stages.Group(v))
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
	s.sink = s.graph.From(s.subscriber).To(s).Named("caller")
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
	in := &input{Input: env.Inputs()[0], env: env, number: formatNumbers.Add(1), held: new(int)}
	in.whole = arrayOf(in.Format, in.Memory)
	s.mu.Lock()
	defer s.mu.Unlock()
	sameRing := s.input != nil && s.input.Buffer == in.Buffer
	if sameRing {
		in.held = s.input.held
	}
	if !sameRing { // or rings would pile up behind a slow caller
		s.awaitEmpty(ctx)
	}
	s.input, s.starved = in, time.Time{}
	return func(ctx context.Context, f pipeline.Frame) error {
		s.mu.Lock()
		defer s.mu.Unlock()
		// The pipeline cannot know when the caller will ask, so the newest frame is chosen here too.
		if s.latest {
			s.discard("superseded")
		}
		if s.queue.Push(Frame{f.Retain(), in, s}); s.stopped {
			s.discard("abandoned")
		}
		kick(s.arrived)
		if s.inGroup { // the producer takes a handled frame for done, and no other member will get it
			s.awaitEmpty(ctx)
		}
		return nil
	}, nil
}

// awaitEmpty waits until the caller has taken every frame, unless it wants only the newest. The lock is held, and let go meanwhile.
func (s *Subscription) awaitEmpty(ctx context.Context) {
	for s.queue.Len() > 0 && !s.latest && ctx.Err() == nil {
		s.mu.Unlock()
		select {
		case <-s.emptied:
		case <-ctx.Done():
		}
		s.mu.Lock()
	}
}

// discard empties the queue. The caller holds the lock.
func (s *Subscription) discard(cause string) {
	for s.queue.Len() > 0 {
		f := s.queue.Pop()
		f.input.env.DropFrame(f.Frame, cause)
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
		*f.input.held++
		if s.queue.Len() > 0 {
			kick(s.arrived) // for another thread
		} else {
			kick(s.emptied)
		}
		return f, nil
	case s.stopped || over && s.err == nil:
		return Frame{}, io.EOF
	case over:
		return Frame{}, s.err
	case s.input == nil || *s.input.held < s.input.Slots:
	case s.starved.IsZero():
		s.starved = time.Now()
	case time.Since(s.starved) > heldFor:
		s.starved = time.Time{}
		return Frame{}, fmt.Errorf("%w (%d), so no frame can come: let go of a frame and its arrays, copy what you keep, or ask for more slots",
			ErrSlotsHeld, s.input.Slots)
	}
	return Frame{}, ErrTimeout
}

// End leaves the stream, as a failure if there is a reason. Frames that the caller holds stay valid. Only
// the first call's reason counts.
func (s *Subscription) End(reason string, timeout time.Duration) error {
	s.mu.Lock()
	if reason != "" && !s.stopped {
		s.sink.Fail(callerFailure(reason))
	}
	s.stopped = true
	s.discard("abandoned")
	s.mu.Unlock()
	kick(s.emptied)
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
func (s *Subscription) Report() any { return s.subscriber.Report() }

// Format returns the frame's format, and a number that no other format has had in this process.
func (f Frame) Format() (pipeline.Format, uint64) { return f.input.Format, f.input.number }

// Array returns the frame's elements.
func (f Frame) Array() Array { return f.input.whole.over(f.Data()) }

// Release gives the slot back once the work so far on the CUDA streams has finished. It does not
// wait. If that work fails or cannot be followed, the slot stays out of use, and Receive fails.
func (f Frame) Release(streams []uintptr) {
	s := f.from
	s.mu.Lock()
	*f.input.held--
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
			s.sink.Fail(s.failure)
		})
	}
}
