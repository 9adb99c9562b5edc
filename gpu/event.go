package gpu

import (
	"context"
	"time"

	"github.com/penstock-go/penstock/internal/driver/cuda"
)

// An Event is a point in a stream's work. It is a plain value: copy it freely, and never free it.
// The zero Event has already happened.
type Event struct {
	stream *Stream
	number uint64
}

// Record returns the point after the work enqueued so far. If recording fails, waiting for the
// event reports it. A nil stream gives the zero Event.
func (s *Stream) Record() Event {
	if s == nil {
		return Event{}
	}
	s.mu.Lock()
	e, backlog := s.record(), s.pending.Len()
	s.mu.Unlock()
	if backlog > 0 && backlog%256 == 0 { // nobody is waiting: take the finished ones back
		s.poll(e.number - uint64(backlog/2))
	}
	return e
}

// record is called with mu held.
func (s *Stream) record() Event {
	// The flag is cleared before recording, and set after enqueueing, so no work goes uncovered.
	if !s.closed.Load() && (s.dirty.Swap(false) || s.foreign.Load()) {
		s.recorded++
		if s.err() == nil {
			s.addMark()
		}
	}
	return Event{s, s.recorded}
}

func (s *Stream) addMark() {
	ctx := s.device.ctx
	if len(s.spare) == 0 {
		handle, err := ctx.NewEvent()
		if err != nil {
			s.fail(err)
			return
		}
		s.spare = append(s.spare, handle)
	}
	handle := s.spare[len(s.spare)-1]
	if err := ctx.Record(handle, s.handle); err != nil {
		s.fail(err)
		return
	}
	s.spare = s.spare[:len(s.spare)-1]
	s.pending.Push(mark{handle, s.latest})
	s.latest = work{}
}

// lookUp finds the CUDA event behind a number that is still pending. The caller holds mu.
func (s *Stream) lookUp(number uint64) (cuda.Event, bool) {
	done := s.completed.Load()
	if number <= done || number-done > uint64(s.pending.Len()) {
		return 0, false
	}
	return s.pending.At(int(number - done - 1)).handle, true
}

// settled reports, without asking the driver, whether the event has happened or never will.
func (s *Stream) settled(number uint64) bool {
	return number <= s.completed.Load() || s.failure.Load() != nil
}

// poll is settled after asking the driver.
func (s *Stream) poll(number uint64) bool {
	if s.settled(number) {
		return true
	}
	s.polling.Lock()
	defer s.polling.Unlock()
	s.mu.Lock()
	handle, ok := s.lookUp(number)
	s.mu.Unlock()
	if !ok {
		return s.settled(number)
	}
	done, err := s.device.ctx.Query(handle)
	if err != nil {
		s.fail(err)
		return true
	}
	if done {
		s.mu.Lock()
		for range number - s.completed.Load() {
			s.spare = append(s.spare, s.pending.Pop().handle)
		}
		s.completed.Store(number)
		s.mu.Unlock()
	}
	return done
}

// Done reports whether Wait would return at once.
func (e Event) Done() bool { return e.stream == nil || e.stream.poll(e.number) }

// err is the outcome of an event that has settled.
func (e Event) err() error {
	if e.stream == nil || e.number <= e.stream.completed.Load() {
		return nil
	}
	return e.stream.err()
}

const (
	// spinFor is about what it costs to park a goroutine and have it woken from another thread.
	spinFor = 30 * time.Microsecond
	// spinAloneFor applies to a device's only waiter, for whom the watcher would just spin instead.
	spinAloneFor = 150 * time.Microsecond
)

// Wait returns when the work before the event has finished or failed, or ctx has ended.
func (e Event) Wait(ctx context.Context) error {
	if e.Done() {
		return e.err()
	}
	w := &e.stream.device.watcher
	w.waiters.Add(1)
	defer w.waiters.Add(-1)
	for start, spun := time.Now(), time.Duration(0); spun < spinFor || spun < spinAloneFor && w.waiters.Load() == 1; spun = time.Since(start) {
		pause()
		if e.Done() {
			return e.err()
		}
	}
	sleeper := w.sleeper()
	e.Notify(sleeper.wake)
	select {
	case err := <-sleeper.done:
		w.recycle(sleeper)
		return err
	case <-ctx.Done():
		return ctx.Err() // the sleeper will still be woken, so it is not used again
	}
}

// Notify calls f once, with what Wait would return, when the event has happened or failed. It may
// do so before returning. f must be quick: it runs on a goroutine that serves the whole device.
func (e Event) Notify(f func(error)) {
	s := e.stream
	if s == nil || s.settled(e.number) {
		f(e.err())
		return
	}
	s.mu.Lock()
	i := len(s.notices)
	s.notices = append(s.notices, notice{})
	for ; i > 0 && s.notices[i-1].number > e.number; i-- {
		s.notices[i] = s.notices[i-1]
	}
	s.notices[i] = notice{e.number, f}
	first := !s.watched
	s.watched = true
	s.mu.Unlock()
	s.device.watcher.watch(s, first)
}
