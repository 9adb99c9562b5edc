package cudatest

import (
	"time"

	"github.com/penstock-go/penstock/internal/base/fifo"
	"github.com/penstock-go/penstock/internal/driver/cuda"
	"github.com/penstock-go/penstock/internal/host/hostmem"
)

// A stream's goroutine lives while it has work, and for a moment after.
type stream struct {
	work         fifo.Queue[operation]
	queued, done uint64
	running      bool
	wake         chan struct{}
}

// A point is where an event was last recorded.
type point struct {
	stream *stream
	after  uint64
	at     *time.Time // only a timing event has one
}

func (p point) reached() bool { return p.stream == nil || p.stream.done >= p.after }

// An operation is a copy, a wait or a kernel.
type operation struct {
	dst, src uintptr // not slices: a driver does not keep Go's memory alive
	n        int
	wait     point
	stamp    *time.Time
	kernel   Kernel
	params   [256]byte
}

func (f *Mock) handle() uintptr {
	f.handles++
	return f.handles
}

// enqueue is called with the lock held.
func (f *Mock) enqueue(call string, handle cuda.Stream, op operation) error {
	if err := f.fault.Load(); err != nil {
		return err
	}
	s := f.streams[handle]
	if s == nil {
		return invalid(call, "no stream %d", handle)
	}
	s.work.Push(op)
	s.queued++
	if !s.running {
		s.running = true
		go f.run(s)
	}
	select {
	case s.wake <- struct{}{}:
	default:
	}
	return nil
}

func (f *Mock) run(s *stream) {
	call := &Call{mock: f}
	idle := time.NewTimer(0)
	defer idle.Stop()
	f.mu.Lock()
	defer f.mu.Unlock()
	for {
		for expired := false; s.work.Len() == 0; {
			if expired {
				s.running = false
				return
			}
			f.mu.Unlock()
			idle.Reset(100 * time.Millisecond)
			select {
			case <-s.wake:
			case <-idle.C:
				expired = true
			}
			f.mu.Lock()
		}
		op := s.work.Pop()
		for !op.wait.reached() {
			f.changed.Wait()
		}
		f.mu.Unlock()
		if f.fault.Load() == nil {
			if op.n > 0 {
				copy(hostmem.At(op.dst, op.n), hostmem.At(op.src, op.n))
			}
			if op.kernel != nil {
				call.params, call.offset = op.params, 0
				call.run(op.kernel)
			}
		}
		f.mu.Lock()
		if s.done++; op.stamp != nil {
			*op.stamp = time.Now()
		}
		f.changed.Broadcast()
	}
}

func (d device) NewStream() (cuda.Stream, error) {
	if err := d.f.fault.Load(); err != nil {
		return 0, err
	}
	d.f.mu.Lock()
	defer d.f.mu.Unlock()
	handle := cuda.Stream(d.f.handle())
	d.f.streams[handle] = &stream{wake: make(chan struct{}, 1)}
	return handle, nil
}

func (d device) DestroyStream(s cuda.Stream) error {
	d.f.mu.Lock()
	defer d.f.mu.Unlock()
	delete(d.f.streams, s)
	return nil
}

func (d device) NewEvent() (cuda.Event, error) {
	d.f.mu.Lock()
	defer d.f.mu.Unlock()
	handle := cuda.Event(d.f.handle())
	d.f.events[handle] = &point{}
	return handle, nil
}

func (d device) DestroyEvent(e cuda.Event) error {
	d.f.mu.Lock()
	defer d.f.mu.Unlock()
	delete(d.f.events, e)
	return nil
}

func (d device) Record(e cuda.Event, handle cuda.Stream) error {
	d.f.mu.Lock()
	defer d.f.mu.Unlock()
	p, s := d.f.events[e], d.f.streams[handle]
	if p == nil || s == nil {
		return invalid("cuEventRecord", "no event %d, or no stream %d", e, handle)
	}
	var err error
	if p.at != nil {
		err = d.f.enqueue("cuEventRecord", handle, operation{stamp: p.at})
	}
	*p = point{s, s.queued, p.at}
	return err
}

func (d device) NewTimingEvent() (cuda.Event, error) {
	e, err := d.NewEvent()
	d.f.mu.Lock()
	defer d.f.mu.Unlock()
	d.f.events[e].at = new(time.Time)
	return e, err
}

func (d device) Elapsed(from, to cuda.Event) (time.Duration, error) {
	d.f.mu.Lock()
	defer d.f.mu.Unlock()
	for _, e := range [...]cuda.Event{from, to} {
		if p := d.f.events[e]; p == nil || p.at == nil || p.stream == nil || !p.reached() {
			return 0, invalid("cuEventElapsedTime", "%d is not a timing event that has happened", e)
		}
	}
	return d.f.events[to].at.Sub(*d.f.events[from].at), nil
}

func (d device) Query(e cuda.Event) (bool, error) {
	d.f.mu.Lock()
	defer d.f.mu.Unlock()
	if err := d.f.fault.Load(); err != nil {
		return false, err
	}
	p := d.f.events[e]
	if p == nil {
		return false, invalid("cuEventQuery", "no event %d", e)
	}
	return p.reached(), nil
}

func (d device) Wait(s cuda.Stream, e cuda.Event) error {
	d.f.mu.Lock()
	defer d.f.mu.Unlock()
	p := d.f.events[e]
	if p == nil {
		return invalid("cuStreamWaitEvent", "no event %d", e)
	}
	return d.f.enqueue("cuStreamWaitEvent", s, operation{wait: *p})
}

func (d device) Copy(s cuda.Stream, dst, src uintptr, n int) error {
	d.f.mu.Lock()
	defer d.f.mu.Unlock()
	op := operation{dst: d.f.resolve(dst, n), src: d.f.resolve(src, n), n: n}
	if op.dst == 0 || op.src == 0 {
		return invalid("cuMemcpyAsync", "%d bytes from %#x to %#x overrun an allocation", n, src, dst)
	}
	d.f.Copies.Add(1)
	return d.f.enqueue("cuMemcpyAsync", s, op)
}
