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

	"github.com/nats-io/nats.go"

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
	heldFor = 2 * time.Second
	// sweepEvery is how often a backlog is searched for stale frames, whose slots can then take fresh ones.
	sweepEvery = 50 * time.Millisecond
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
	counted    bool   // the caller asked for a number of frames, so none is skipped as stale
	fence      *fence // nil on the host
	arrived    chan struct{}
	emptied    chan struct{}

	mu      sync.Mutex
	queue   fifo.Queue[Frame]
	input   *input      // the current format
	starved time.Time   // when a caller began to wait with every slot held
	sweep   *time.Timer // nil unless a sweep is due
	stopped bool
	failure error // from waiting for the GPU work on a released frame

	ready     readyFD
	heldTimer *time.Timer // makes ready readable when ErrSlotsHeld is due
}

// An input is one format of the stream. Each call of OpenSink creates one.
type input struct {
	pipeline.Input
	env    *pipeline.Env
	taken  func(pipeline.Frame)
	number uint64
	whole  Array             // a full frame, at address 0
	parts  []Array           // likewise
	items  []pipeline.Format // by index
	// held counts the slots that the caller holds. The subscription's lock guards it. Inputs in the same
	// ring share one count.
	held *int
}

var formatNumbers atomic.Uint64

var subscribeOptions = slices.Concat(sharedOptions, config.ConsumerOptions, []*config.Option{config.GPU, config.Frames})

// Subscribe connects to NATS, and joins the stream in the background.
func Subscribe(stream string, options []string, getenv func(string) string) (*Subscription, error) {
	s := &Subscription{arrived: make(chan struct{}, 1), emptied: make(chan struct{}, 1)}
	if err := s.parse(stream, options, subscribeOptions); err != nil {
		return nil, err
	}
	s.latest, s.inGroup = config.Get[string](s.values, config.Policy) == "latest", s.values.Has(config.Group)
	s.counted = s.values.Has(config.Frames)
	prepare := func() (err error) {
		if s.values.Has(config.GPU) {
			s.fence, err = fenceAt(config.Get[int](s.values, config.GPU))
		}
		return err
	}
	return s, s.open("consumer", getenv, prepare, func(conn *nats.Conn) {
		s.subscriber = stages.Subscribe(conn, stream, stageopts.Subscribe(s.values)...)
		s.sink = s.graph.From(s.subscriber).To(s).Named("caller")
	})
}

// OpenSink implements [pipeline.Sink].
func (s *Subscription) OpenSink(ctx context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	env.ReleasesLater() // the caller gets ErrSlotsHeld instead, and may go on
	if s.counted {
		env.KeepAll()
	}
	in := &input{Input: env.Inputs()[0], env: env, taken: env.HandsOver(), number: formatNumbers.Add(1), held: new(int)}
	in.whole, in.items = arrayOf(in.Format, in.Memory), itemFormats(in.Format)
	for _, part := range in.Format.Parts {
		in.parts = append(in.parts, arrayOf(part, in.Memory))
	}
	s.mu.Lock()
	defer s.unlock()
	if s.input != nil && s.input.Buffer == in.Buffer {
		in.held = s.input.held
	} else {
		s.awaitEmpty(ctx) // otherwise old rings would pile up behind a slow caller
	}
	s.input, s.starved = in, time.Time{}
	return func(ctx context.Context, f pipeline.Frame) error {
		s.mu.Lock()
		defer s.unlock()
		// To the pipeline a queued frame is delivered, so stages.Latest cannot replace it. That must be done here.
		if s.latest {
			s.discard("superseded")
		}
		s.queue.Push(Frame{f.Retain(), in, s})
		if s.stopped {
			s.discard("abandoned")
		}
		s.skipStale()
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
		s.unlock()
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
		s.dropOldest(cause)
	}
}

func (s *Subscription) dropOldest(cause string) {
	f := s.queue.Pop()
	f.input.env.DropFrame(f.Frame, cause)
	f.Frame.Release(nil)
}

// skipStale drops each overdue frame that has a newer one behind it. It is called with s.mu held.
func (s *Subscription) skipStale() {
	if s.queue.Len() < 2 || s.counted || !s.input.Live {
		return
	}
	for s.queue.Len() > 1 && s.queue.At(0).Overdue() {
		s.dropOldest(pipeline.Stale)
	}
	if s.sweep == nil { // a full ring takes no new frame, so nothing else would call this before the next Receive
		s.sweep = time.AfterFunc(sweepEvery, func() {
			s.mu.Lock()
			defer s.unlock()
			s.sweep = nil
			s.skipStale()
		})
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
		case <-time.After(heldFor / 8): // to notice that every slot is held
		}
		f, err = s.take()
	}
	return f, err
}

// take is Receive without waiting.
func (s *Subscription) take() (Frame, error) {
	ended := tryReceive(s.done) // read this first: the last frame is queued before done is closed
	s.mu.Lock()
	defer s.unlock()
	switch {
	case s.failure != nil:
		return Frame{}, s.failure
	case s.queue.Len() > 0:
		s.skipStale()
		f := s.queue.Pop()
		f.input.taken(f.Frame)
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
		if _, invalid := errors.AsType[*config.Error](s.err); invalid { // from Receive, that would mean a closed handle
			return Frame{}, errors.New(s.err.Error())
		}
		return Frame{}, s.err
	case s.starving() && time.Since(s.starved) >= heldFor:
		s.starved = time.Time{}
		return Frame{}, fmt.Errorf("%w (%d), so no frame can come: release a frame and its arrays, copy what you keep, or ask for more slots",
			ErrSlotsHeld, s.input.Slots)
	}
	return Frame{}, ErrTimeout
}

// starving reports whether the caller holds every slot, and if so notes since when. It is called with s.mu held.
func (s *Subscription) starving() bool {
	if s.input == nil || *s.input.held < s.input.Slots {
		return false
	}
	if s.starved.IsZero() {
		s.starved = time.Now()
	}
	return true
}

// unlock releases s.mu, after making the descriptor say whether take has anything to return.
func (s *Subscription) unlock() {
	if s.ready.open {
		ready := s.failure != nil || s.queue.Len() > 0 || s.stopped || tryReceive(s.done)
		if !ready && s.starving() {
			left := heldFor - time.Since(s.starved)
			if ready = left <= 0; !ready {
				s.heldTimer.Reset(left)
			}
		}
		s.ready.set(ready)
	}
	s.mu.Unlock()
}

func (s *Subscription) refresh() {
	s.mu.Lock()
	s.unlock()
}

// PollFD returns a new descriptor, which is readable while Receive would not wait. The caller must close it.
func (s *Subscription) PollFD() (int, error) {
	s.mu.Lock()
	defer s.unlock()
	if s.heldTimer == nil {
		s.heldTimer = time.AfterFunc(heldFor, s.refresh)
		go func() {
			<-s.done
			s.refresh()
		}()
	}
	return s.ready.dup()
}

// End leaves the stream, as a failure if there is a reason. Frames that the caller holds stay valid. Only
// the first call's reason counts.
func (s *Subscription) End(reason string, timeout time.Duration) error {
	running := s.settle(nil, nil)
	s.mu.Lock()
	if reason != "" && !s.stopped && running {
		s.sink.Fail(callerFailure(reason))
	}
	s.stopped = true
	s.discard("abandoned")
	s.unlock()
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
	s.mu.Lock()
	defer s.mu.Unlock()
	s.ready.close()
}

// Report returns a [stages.ConsumerReport], in which a frame that the caller never got counts as dropped.
func (s *Subscription) Report() any {
	if !s.isRunning() {
		return stages.Subscribe(nil, s.stream).Report()
	}
	return s.subscriber.Report()
}
