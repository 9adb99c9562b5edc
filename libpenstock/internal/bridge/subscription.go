package bridge

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/base/fifo"
	"github.com/penstock-go/penstock/internal/config"
	"github.com/penstock-go/penstock/internal/config/stageopts"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
)

// ErrSlotsHeld says that no frame can come until the caller releases one.
var ErrSlotsHeld = errors.New("every slot is held")

const (
	// heldFor is how long a caller that holds every slot waits for a frame before it gets ErrSlotsHeld. Another
	// thread may be about to release one.
	heldFor = time.Second
	// leaveWithin is how long Close waits to tell the producer that this consumer is leaving.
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
	input   *input    // the current format
	starved time.Time // when a caller began to wait with every slot held
	stopped bool
	failure error // from waiting for the GPU work on a released frame
}

// An input is one format of the stream. Each call of OpenSink creates one.
type input struct {
	pipeline.Input
	env    *pipeline.Env
	number uint64
	whole  Array // a full frame, at address 0
	// held counts the slots that the caller holds. The subscription's lock guards it. Inputs in the same
	// ring share one count.
	held *int
}

var formatNumbers atomic.Uint64

// A Frame keeps its slot until its Release.
type Frame struct {
	pipeline.Frame
	input *input
	from  *Subscription
}

var subscribeOptions = slices.Concat(sharedOptions, config.ConsumerOptions, []*config.Option{config.GPU, config.Frames})

// Subscribe connects to NATS, and joins the stream in the background.
func Subscribe(stream string, options []string, getenv func(string) string) (*Subscription, error) {
	s := &Subscription{arrived: make(chan struct{}, 1), emptied: make(chan struct{}, 1)}
	if err := s.parse(stream, options, subscribeOptions); err != nil {
		return nil, err
	}
	s.latest, s.inGroup = config.Get[string](s.values, config.Policy) == "latest", s.values.Has(config.Group)
	if s.values.Has(config.GPU) {
		device, err := openGPU(config.Get[int](s.values, config.GPU))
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
	s.subscriber = stages.Subscribe(s.conn, stream, stageopts.Subscribe(s.values)...)
	s.sink = s.graph.From(s.subscriber).To(s).Named("caller")
	s.start()
	return s, nil
}

func openGPU(index int) (*gpu.Device, error) {
	if n, err := gpu.Count(); err == nil && index >= n {
		return nil, config.Errorf("there is no GPU %d: choose from 0 to %d", index, n-1)
	}
	return gpu.Open(index)
}

// OpenSink implements [pipeline.Sink].
func (s *Subscription) OpenSink(ctx context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	in := &input{Input: env.Inputs()[0], env: env, number: formatNumbers.Add(1), held: new(int)}
	in.whole = arrayOf(in.Format, in.Memory)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.input != nil && s.input.Buffer == in.Buffer {
		in.held = s.input.held
	} else {
		s.awaitEmpty(ctx) // otherwise old rings would pile up behind a slow caller
	}
	s.input, s.starved = in, time.Time{}
	return func(ctx context.Context, f pipeline.Frame) error {
		s.mu.Lock()
		defer s.mu.Unlock()
		// To the pipeline a queued frame is delivered, so stages.Latest cannot replace it. That must be done here.
		if s.latest {
			s.discard("superseded")
		}
		s.queue.Push(Frame{f.Retain(), in, s})
		if s.stopped {
			s.discard("abandoned")
		}
		wake(s.arrived)
		if s.inGroup { // once this returns, the producer counts the frame as done, and gives it to no other member
			s.awaitEmpty(ctx)
		}
		return nil
	}, nil
}

// awaitEmpty waits until the caller has taken every frame, unless it wants only the newest. It is called with
// s.mu held, and releases it while it waits.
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

// discard drops every queued frame. It is called with s.mu held.
func (s *Subscription) discard(cause string) {
	for s.queue.Len() > 0 {
		f := s.queue.Pop()
		f.input.env.DropFrame(f.Frame, cause)
		f.Frame.Release(nil)
	}
}

// Receive returns the next frame, or io.EOF after the last. A negative timeout means no timeout.
func (s *Subscription) Receive(timeout time.Duration) (Frame, error) {
	f, err := s.take()
	if timeout == 0 || !errors.Is(err, ErrTimeout) {
		return f, err
	}
	ctx, cancel := withTimeout(timeout)
	defer cancel()
	for errors.Is(err, ErrTimeout) && ctx.Err() == nil {
		select {
		case <-s.arrived:
		case <-s.done:
		case <-ctx.Done():
		case <-time.After(heldFor / 4): // to notice that every slot is held
		}
		f, err = s.take()
	}
	return f, err
}

// take is Receive without waiting.
func (s *Subscription) take() (Frame, error) {
	ended := tryReceive(s.done) // read this first: the last frame is queued before done is closed
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.failure != nil:
		return Frame{}, s.failure
	case s.queue.Len() > 0:
		f := s.queue.Pop()
		*f.input.held++
		if s.queue.Len() > 0 {
			wake(s.arrived) // for another thread
		} else {
			wake(s.emptied)
		}
		return f, nil
	case s.stopped || ended && s.err == nil:
		return Frame{}, io.EOF
	case ended:
		return Frame{}, s.err
	case s.input == nil || *s.input.held < s.input.Slots:
	case s.starved.IsZero():
		s.starved = time.Now()
	case time.Since(s.starved) > heldFor:
		s.starved = time.Time{}
		return Frame{}, fmt.Errorf("%w (%d), so no frame can come: release a frame and its arrays, copy what you keep, or ask for more slots",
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
	wake(s.emptied)
	s.graph.Drain()
	if err := s.await(timeout); errors.Is(err, ErrTimeout) {
		return err
	}
	return nil // Receive reports how the stream ended
}

// Close calls End. If that takes longer than leaveWithin, it stops without telling the producer.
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
// wait. If that work fails or cannot be waited for, the slot stays out of use, and Receive fails.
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
