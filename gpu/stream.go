package gpu

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/penstock-go/penstock/internal/base/fifo"
	"github.com/penstock-go/penstock/internal/driver/cuda"
)

// A Stream runs copies and kernels on one device, in order. Copy, Launch and After enqueue their
// work and return. Use [Stream.Sync] or an [Event] to wait for it.
type Stream struct {
	device   *Device
	handle   cuda.Stream
	destroy  func() error // gives up the handle
	external atomic.Bool  // Handle was called, so another library may be enqueueing work
	closed   atomic.Bool  // set under mu
	dirty    atomic.Bool  // work has been enqueued since the newest event

	// Events are numbered from 1. They complete in order, so one number gives the stream's progress.
	completed atomic.Uint64
	failure   atomic.Pointer[error] // after a fault nothing more completes

	pollMu sync.Mutex // held while a CUDA event is queried, so that Close cannot destroy it

	mu         sync.Mutex
	recorded   uint64
	pending    fifo.Queue[pendingEvent] // the newest events, which are not known to be complete
	latest     work                     // the work since the newest event
	freeEvents []cuda.Event
	callbacks  []callback // ordered by event number
	watched    bool       // the watcher is polling the stream

	launchMu sync.Mutex
	params   []byte // scratch space for a launch's parameters
}

var errStreamClosed = errors.New("the stream is closed")

// A pendingEvent is a CUDA event, and the work since the previous event.
type pendingEvent struct {
	handle cuda.Event
	work
}

// NewStream returns a stream that does not synchronise with CUDA's default stream.
func (d *Device) NewStream() (*Stream, error) {
	handle, err := d.ctx.NewStream()
	if err != nil {
		return nil, fmt.Errorf("create a stream on %s: %w", d, err)
	}
	return d.newStream(handle, func() error { return d.ctx.DestroyStream(handle) }), nil
}

func (d *Device) newStream(handle cuda.Stream, destroy func() error) *Stream {
	d.watcher.openStreams.Add(1)
	return &Stream{device: d, handle: handle, destroy: destroy}
}

// Device returns the stream's GPU.
func (s *Stream) Device() *Device { return s.device }

// Handle returns the CUstream, so that another library can enqueue work on it.
func (s *Stream) Handle() uintptr {
	s.external.Store(true)
	return uintptr(s.handle)
}

// Copy enqueues a copy of src to the start of dst. Do not free either buffer until the copy has run.
// A Go slice is kept alive automatically. If either side is unpinned host memory, the driver may make
// the copy before Copy returns.
func (s *Stream) Copy(dst, src Span) error {
	if err := checkFit(dst, src); err != nil || src.n == 0 {
		return err
	}
	if s.closed.Load() {
		return errStreamClosed
	}
	err := s.device.ctx.Copy(s.handle, dst.Addr(), src.Addr(), src.n)
	s.dirty.Store(true)
	if dst.buffer.mayBeGoMemory() || src.buffer.mayBeGoMemory() {
		s.keepAlive(dst.buffer, src.buffer)
	}
	return err
}

// keepAlive keeps the buffers reachable until the work so far has finished, because the garbage
// collector cannot see the driver's use of them. The empty callback makes the watcher hold the stream
// and poll it, and the poll then drops the buffers.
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
	if dst.buffer.ReadOnly() {
		return fmt.Errorf("copy %d bytes: the destination is mapped read-only, as the frames of a shared ring are", src.n)
	}
	return nil
}

// Copy copies src to the start of dst, and waits for the copy. Each may be in any memory. The copy does
// not wait for work on any stream.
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

// After makes later work on the stream wait for the event, which may come from another stream or GPU.
func (s *Stream) After(e Event) error { return s.after(e, true) }

// AfterAwaited is After for a caller that will also wait for the event on the host. It is quicker, as it wakes no goroutine
// to poll the event.
func (s *Stream) AfterAwaited(e Event) error { return s.after(e, false) }

func (s *Stream) after(e Event, watch bool) error {
	from := e.stream
	if from == nil || from == s || e.number <= from.completed.Load() {
		return nil
	}
	if s.closed.Load() {
		return errStreamClosed
	}
	s.noteWork(work{after: e})
	if watch { // poll it now: after a fault, Unfinished could no longer learn that it completed
		e.Notify(func(error) {})
	}
	from.mu.Lock()
	defer from.mu.Unlock()
	if err := from.err(); err != nil {
		return err
	}
	handle, ok := from.cudaEvent(e.number)
	if !ok {
		return nil
	}
	err := s.device.ctx.Wait(s.handle, handle)
	s.dirty.Store(true)
	return err
}

// Sync waits until the work enqueued so far has finished.
func (s *Stream) Sync(ctx context.Context) error { return s.Record().Wait(ctx) }

// Close waits for the stream's work, then frees the stream. Its events remain valid. Other goroutines
// may call Record during Close, but must not enqueue work.
func (s *Stream) Close() error {
	s.mu.Lock()
	last := s.record() // Record makes no newer event once closed is set
	wasClosed := s.closed.Swap(true)
	s.mu.Unlock()
	if wasClosed {
		return nil
	}
	err := last.Wait(context.Background())
	s.pollMu.Lock()
	defer s.pollMu.Unlock()
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.pending.Len() > 0 {
		s.freeEvents = append(s.freeEvents, s.pending.Pop().handle)
	}
	// After a fault these fail too, and for the same reason.
	var cleanup error
	for _, e := range s.freeEvents {
		cleanup = errors.Join(cleanup, s.device.ctx.DestroyEvent(e))
	}
	s.device.watcher.openStreams.Add(-1)
	return cmp.Or(err, errors.Join(cleanup, s.destroy()))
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
