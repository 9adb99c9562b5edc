package cudatest

import (
	"time"

	"github.com/penstock-go/penstock/internal/base/fifo"
	"github.com/penstock-go/penstock/internal/driver/cuda"
	"github.com/penstock-go/penstock/internal/host/hostmem"
)

// A stream runs its work on a goroutine, which ends after 100 ms with nothing to do.
type stream struct {
	work         fifo.Queue[operation]
	queued, done uint64
	running      bool
	wake         chan struct{}
}

// A point is the position in a stream at which an event was last recorded.
type point struct {
	stream *stream
	after  uint64
	at     *time.Time // only a timing event has one
}

func (p point) reached() bool { return p.stream == nil || p.stream.done >= p.after }

// An operation is a copy, a wait or a kernel.
type operation struct {
	dst, src uintptr // not slices: a real driver does not keep Go memory alive
	n        int
	wait     point
	stamp    *time.Time
	kernel   Kernel
	params   []byte
}

// enqueue is called with the lock held.
func (m *Mock) enqueue(call string, handle cuda.Stream, op operation) error {
	if err := m.fault.Load(); err != nil {
		return err
	}
	s := m.streams[handle]
	if s == nil {
		return invalid(call, "no stream %d", handle)
	}
	s.work.Push(op)
	s.queued++
	if !s.running {
		s.running = true
		go m.run(s)
	}
	select {
	case s.wake <- struct{}{}:
	default:
	}
	return nil
}

func (m *Mock) run(s *stream) {
	call := &Call{mock: m}
	idle := time.NewTimer(0)
	defer idle.Stop()
	m.mu.Lock()
	defer m.mu.Unlock()
	for {
		for expired := false; s.work.Len() == 0; {
			if expired {
				s.running = false
				return
			}
			m.mu.Unlock()
			idle.Reset(100 * time.Millisecond)
			select {
			case <-s.wake:
			case <-idle.C:
				expired = true
			}
			m.mu.Lock()
		}
		op := s.work.Pop()
		for !op.wait.reached() {
			m.changed.Wait()
		}
		m.mu.Unlock()
		if m.fault.Load() == nil {
			if op.n > 0 {
				copy(hostmem.At(op.dst, op.n), hostmem.At(op.src, op.n))
			}
			if op.kernel != nil {
				call.params, call.offset = op.params, 0
				call.run(op.kernel)
			}
		}
		m.mu.Lock()
		if op.params != nil {
			m.spareParams.Push(op.params)
		}
		s.done++
		if op.stamp != nil {
			*op.stamp = time.Now()
		}
		m.changed.Broadcast()
	}
}

func (d device) NewStream() (cuda.Stream, error) {
	if err := d.m.fault.Load(); err != nil {
		return 0, err
	}
	return create(d.m, d.m.streams, &stream{wake: make(chan struct{}, 1)})
}

func (d device) NewEvent() (cuda.Event, error) { return create(d.m, d.m.events, &point{}) }

func (d device) NewTimingEvent() (cuda.Event, error) {
	return create(d.m, d.m.events, &point{at: new(time.Time)})
}

func (d device) DestroyStream(s cuda.Stream) error { return destroy(d.m, d.m.streams, s) }
func (d device) DestroyEvent(e cuda.Event) error   { return destroy(d.m, d.m.events, e) }

func (d device) Record(e cuda.Event, handle cuda.Stream) error {
	d.m.mu.Lock()
	defer d.m.mu.Unlock()
	p, s := d.m.events[e], d.m.streams[handle]
	if p == nil || s == nil {
		return invalid("cuEventRecord", "no event %d, or no stream %d", e, handle)
	}
	var err error
	if p.at != nil {
		err = d.m.enqueue("cuEventRecord", handle, operation{stamp: p.at})
	}
	*p = point{s, s.queued, p.at}
	return err
}

func (d device) Elapsed(from, to cuda.Event) (time.Duration, error) {
	d.m.mu.Lock()
	defer d.m.mu.Unlock()
	for _, e := range [...]cuda.Event{from, to} {
		if p := d.m.events[e]; p == nil || p.at == nil || p.stream == nil || !p.reached() {
			return 0, invalid("cuEventElapsedTime", "%d is not a timing event that has completed", e)
		}
	}
	return d.m.events[to].at.Sub(*d.m.events[from].at), nil
}

func (d device) Query(e cuda.Event) (bool, error) {
	d.m.mu.Lock()
	defer d.m.mu.Unlock()
	if err := d.m.fault.Load(); err != nil {
		return false, err
	}
	p := d.m.events[e]
	if p == nil {
		return false, invalid("cuEventQuery", "no event %d", e)
	}
	return p.reached(), nil
}

func (d device) Wait(s cuda.Stream, e cuda.Event) error {
	d.m.mu.Lock()
	defer d.m.mu.Unlock()
	p := d.m.events[e]
	if p == nil {
		return invalid("cuStreamWaitEvent", "no event %d", e)
	}
	return d.m.enqueue("cuStreamWaitEvent", s, operation{wait: *p})
}

func (d device) Copy(s cuda.Stream, dst, src uintptr, n int) error {
	d.m.mu.Lock()
	defer d.m.mu.Unlock()
	op := operation{dst: d.m.resolve(dst, n), src: d.m.resolve(src, n), n: n}
	if op.dst == 0 || op.src == 0 {
		return invalid("cuMemcpyAsync", "%d bytes from %#x to %#x overrun an allocation", n, src, dst)
	}
	if r, _ := d.m.find(dst); r != nil && r.readOnly {
		return invalid("cuMemcpyAsync", "%#x is mapped read-only", dst)
	}
	d.m.Copies.Add(1)
	return d.m.enqueue("cuMemcpyAsync", s, op)
}

// joinAll returns a point that is reached when every stream has done its work so far. The caller holds the lock.
func (m *Mock) joinAll() point {
	join := &stream{}
	for _, s := range m.streams {
		if s.done < s.queued {
			join.work.Push(operation{wait: point{stream: s, after: s.queued}})
			join.queued++
		}
	}
	if join.queued > 0 {
		go m.run(join)
	}
	return point{stream: join, after: join.queued}
}

func (d device) RecordAll(e cuda.Event) error {
	d.m.mu.Lock()
	defer d.m.mu.Unlock()
	p := d.m.events[e]
	if p == nil {
		return invalid("cuCtxRecordEvent", "no event %d", e)
	}
	*p = d.m.joinAll()
	return nil
}

func (d device) SyncAll() error {
	d.m.mu.Lock()
	defer d.m.mu.Unlock()
	for p := d.m.joinAll(); !p.reached(); {
		d.m.changed.Wait()
	}
	return nil
}
