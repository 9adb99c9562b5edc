package gpu

import (
	"errors"
	"fmt"
	"time"

	"github.com/penstock-go/penstock/internal/driver/cuda"
)

// A Timer measures work on a stream by the GPU's own clock, with a pair of CUDA events. It can be
// reused. It is not safe for concurrent use.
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

// Start starts the timer when the work enqueued so far has finished.
func (t *Timer) Start() error { return t.record(t.start) }

var errTimerClosed = errors.New("the timer is closed")

// record never passes a destroyed handle to the driver, which would dereference it.
func (t *Timer) record(e cuda.Event) error {
	switch {
	case t.closed:
		return errTimerClosed
	case t.stream.closed.Load():
		return errStreamClosed
	}
	return t.stream.device.ctx.Record(e, t.stream.handle)
}

// Stop stops the timer when the work enqueued so far has finished. Wait for the event before calling Elapsed.
func (t *Timer) Stop() (Event, error) {
	err := t.record(t.stop)
	t.stream.dirty.Store(true)
	return t.stream.Record(), err
}

// Elapsed returns the time from Start to Stop, to about a microsecond. It includes any time
// during which the stream was idle.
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
