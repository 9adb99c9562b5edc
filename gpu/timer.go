package gpu

import (
	"errors"
	"fmt"
	"time"

	"github.com/penstock-go/penstock/internal/driver/cuda"
)

// A Timer measures work on a stream by the GPU's own clock, with a pair of CUDA events. It can be
// used again, but not by two goroutines at once.
type Timer struct {
	stream      *Stream
	start, stop cuda.Event
	closed      bool
}

// NewTimer returns a timer for the stream's work.
func (s *Stream) NewTimer() (t *Timer, err error) {
	t, ctx := &Timer{stream: s}, s.device.ctx
	if t.start, err = ctx.NewTimingEvent(); err == nil {
		if t.stop, err = ctx.NewTimingEvent(); err == nil {
			return t, nil
		}
		_ = ctx.DestroyEvent(t.start) // the first error is the one that matters
	}
	return nil, fmt.Errorf("create a timer on %s: %w", s.device, err)
}

// Start marks the point after the work enqueued so far.
func (t *Timer) Start() error { return t.record(t.start) }

var errTimerClosed = errors.New("the timer is closed")

// record keeps freed handles from the driver, which would follow them.
func (t *Timer) record(e cuda.Event) error {
	switch {
	case t.closed:
		return errTimerClosed
	case t.stream.closed.Load():
		return errStreamClosed
	}
	return t.stream.device.ctx.Record(e, t.stream.handle)
}

// Stop does so too, and returns the event after which Elapsed has its answer.
func (t *Timer) Stop() (Event, error) {
	err := t.record(t.stop)
	t.stream.dirty.Store(true)
	return t.stream.Record(), err
}

// Elapsed returns the time between the two points, to about a microsecond. That includes any time
// for which the stream had nothing to do.
func (t *Timer) Elapsed() (time.Duration, error) {
	if t.closed {
		return 0, errTimerClosed
	}
	return t.stream.device.ctx.Elapsed(t.start, t.stop)
}

// Close frees the timer. A second call does nothing.
func (t *Timer) Close() error {
	if t.closed {
		return nil
	}
	t.closed = true
	ctx := t.stream.device.ctx
	return errors.Join(ctx.DestroyEvent(t.start), ctx.DestroyEvent(t.stop))
}
