package gpu

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/penstock-go/penstock/internal/base/fifo"
	"github.com/penstock-go/penstock/internal/driver/cuda"
)

// A Stream runs copies and kernels on one device, in order. Its methods enqueue work and return.
type Stream struct {
	device  *Device
	handle  cuda.Stream
	foreign atomic.Bool // others may enqueue work unseen
	closed  atomic.Bool // set under mu
	dirty   atomic.Bool // work has been enqueued since the newest event

	// Events are numbered from 1. They complete in order, so one number says how far the stream is.
	completed atomic.Uint64
	failure   atomic.Pointer[error] // after a fault nothing more completes

	polling sync.Mutex // held while a CUDA event is queried, so that Close cannot destroy it

	mu       sync.Mutex
	recorded uint64
	pending  fifo.Queue[mark] // the last Len() events
	latest   work             // since the newest event
	spare    []cuda.Event
	notices  []notice
	watched  bool

	launching sync.Mutex
	params    []byte
}

var errStreamClosed = errors.New("the stream is closed")

// A mark is a CUDA event, and the work between it and the one before.
type mark struct {
	handle cuda.Event
	work
}

// NewStream returns a stream that does not synchronise with CUDA's default stream.
func (d *Device) NewStream() (*Stream, error) {
	handle, err := d.ctx.NewStream()
	if err != nil {
		return nil, fmt.Errorf("create a stream on %s: %w", d, err)
	}
	return &Stream{device: d, handle: handle}, nil
}

// Device returns the stream's GPU.
func (s *Stream) Device() *Device { return s.device }

// Handle returns the CUstream, so that another library can enqueue work on it.
func (s *Stream) Handle() uintptr {
	s.foreign.Store(true)
	return uintptr(s.handle)
}

// Copy enqueues a copy of src to the start of dst. Free neither until it has run; a Go slice is kept
// alive until then. To or from host memory that is not pinned, the driver may do the work before Copy returns.
func (s *Stream) Copy(dst, src Span) error {
	if err := checkFit(dst, src); err != nil || src.n == 0 {
		return err
	}
	if s.closed.Load() {
		return errStreamClosed
	}
	err := s.device.ctx.Copy(s.handle, dst.Addr(), src.Addr(), src.n)
	s.dirty.Store(true)
	if dst.buffer.collectable() || src.buffer.collectable() {
		s.keepAlive(dst.buffer, src.buffer)
	}
	return err
}

// keepAlive holds the buffers until the work so far has finished, as the garbage collector cannot see
// the driver's use of them. The watcher holds the stream meanwhile, and its poll lets them go.
func (s *Stream) keepAlive(dst, src *Buffer) {
	s.mu.Lock()
	s.latest.buffers = [2]*Buffer{dst, src}
	s.dirty.Store(true) // another goroutine may have recorded since the copy
	e := s.record()
	s.mu.Unlock()
	e.Notify(func(error) {})
}

func checkFit(dst, src Span) error {
	if src.n > dst.n {
		return fmt.Errorf("copy %d bytes: the destination holds only %d", src.n, dst.n)
	}
	return nil
}

// Copy copies src to the start of dst, wherever each lives, and waits for it. It is not ordered
// with the work on any stream.
func Copy(dst, src Span) error {
	m := dst.Memory()
	if !m.OnDevice() {
		m = src.Memory()
	}
	if !m.OnDevice() {
		err := checkFit(dst, src)
		if err == nil {
			copy(dst.Bytes(), src.Bytes())
		}
		return err
	}
	s, err := m.device.copier()
	if err != nil {
		return err
	}
	if err := s.Copy(dst, src); err != nil {
		return err
	}
	return s.Sync(context.Background())
}

// After makes later work on the stream wait for the event, which may be of another stream or GPU.
func (s *Stream) After(e Event) error {
	from := e.stream
	if from == nil || from == s || e.number <= from.completed.Load() {
		return nil
	}
	if s.closed.Load() {
		return errStreamClosed
	}
	s.note(work{after: e})
	e.Notify(func(error) {}) // so that it is seen to happen, which a fault would prevent: see Unfinished
	from.mu.Lock()
	defer from.mu.Unlock()
	if err := from.err(); err != nil {
		return err
	}
	handle, ok := from.lookUp(e.number)
	if !ok {
		return nil
	}
	err := s.device.ctx.Wait(s.handle, handle)
	s.dirty.Store(true)
	return err
}

// Sync waits until the work enqueued so far has finished.
func (s *Stream) Sync(ctx context.Context) error { return s.Record().Wait(ctx) }

// Close waits for the stream's work, then frees the stream. Its events remain valid, and others may
// record them meanwhile, but nobody may be enqueueing work.
func (s *Stream) Close() error {
	s.mu.Lock()
	last := s.record() // no later event can be left waiting
	again := s.closed.Swap(true)
	s.mu.Unlock()
	if again {
		return nil
	}
	err := last.Wait(context.Background())
	s.polling.Lock()
	defer s.polling.Unlock()
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.pending.Len() > 0 {
		s.spare = append(s.spare, s.pending.Pop().handle)
	}
	// After a fault these fail too, and for the same reason.
	var cleanup error
	for _, e := range s.spare {
		cleanup = errors.Join(cleanup, s.device.ctx.DestroyEvent(e))
	}
	cleanup = errors.Join(cleanup, s.device.ctx.DestroyStream(s.handle))
	if err != nil {
		return err
	}
	return cleanup
}

func (s *Stream) err() error {
	if p := s.failure.Load(); p != nil {
		return *p
	}
	return nil
}

func (s *Stream) fail(cause error) {
	err := fmt.Errorf("work on %s failed: %w", s.device, cause)
	s.failure.CompareAndSwap(nil, &err)
}
