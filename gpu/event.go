package gpu

import (
	"context"
	"slices"
	"time"

	"github.com/penstock-go/penstock/internal/driver/cuda"
)

// An Event is a point in a stream's work. It completes when all the work before it has finished.
// It is a plain value, which can be copied and needs no freeing. The zero Event is already complete.
type Event struct {
	stream *Stream
	number uint64
}

// Record returns an event for the work enqueued so far. If recording fails, waiting for the
// event returns the error. A nil stream gives the zero Event.
func (s *Stream) Record() Event {
	if s == nil {
		return Event{}
	}
	s.mu.Lock()
	e, backlog := s.record(), s.pending.Len()
	s.mu.Unlock()
	if backlog > 0 && backlog%256 == 0 { // nobody is polling, so recycle the completed CUDA events
		s.poll(e.number - uint64(backlog/2))
	}
	return e
}

// record is called with mu held.
func (s *Stream) record() Event {
	// dirty is cleared before recording and set after enqueueing, so some event covers every command.
	if !s.closed.Load() && (s.dirty.Swap(false) || s.external.Load()) {
		s.recorded++
		if s.err() == nil {
			s.recordCUDAEvent()
		}
	}
	return Event{s, s.recorded}
}

func (s *Stream) recordCUDAEvent() {
	ctx := s.device.ctx
	if len(s.freeEvents) == 0 {
		handle, err := ctx.NewEvent()
		if err != nil {
			s.fail(err)
			return
		}
		s.freeEvents = append(s.freeEvents, handle)
	}
	handle := s.freeEvents[len(s.freeEvents)-1]
	if err := ctx.Record(handle, s.handle); err != nil {
		s.fail(err)
		return
	}
	s.freeEvents = s.freeEvents[:len(s.freeEvents)-1]
	s.pending.Push(pendingEvent{handle, s.latest})
	s.latest = work{}
}

// cudaEvent returns the CUDA event for an event number, if that is still pending. The caller holds mu.
func (s *Stream) cudaEvent(number uint64) (cuda.Event, bool) {
	done := s.completed.Load()
	if number <= done || number-done > uint64(s.pending.Len()) {
		return 0, false
	}
	return s.pending.At(int(number - done - 1)).handle, true
}

// resolved reports, without asking the driver, whether the event has completed or the stream has failed.
func (s *Stream) resolved(number uint64) bool {
	return number <= s.completed.Load() || s.failure.Load() != nil
}

// poll is like resolved, but asks the driver. If event N is complete, so are all earlier ones.
func (s *Stream) poll(number uint64) bool {
	if s.resolved(number) {
		return true
	}
	s.pollMu.Lock()
	defer s.pollMu.Unlock()
	s.mu.Lock()
	handle, ok := s.cudaEvent(number)
	s.mu.Unlock()
	if !ok {
		return s.resolved(number)
	}
	done, err := s.device.ctx.Query(handle)
	if err != nil {
		s.fail(err)
		return true
	}
	if done {
		s.mu.Lock()
		for range number - s.completed.Load() {
			s.freeEvents = append(s.freeEvents, s.pending.Pop().handle)
		}
		s.completed.Store(number)
		s.mu.Unlock()
	}
	return done
}

// Done reports whether Wait would return at once.
func (e Event) Done() bool { return e.stream == nil || e.stream.poll(e.number) }

// err returns the result of a resolved event.
func (e Event) err() error {
	if e.stream == nil || e.number <= e.stream.completed.Load() {
		return nil
	}
	return e.stream.err()
}

const (
	// spinFor is about what it costs to park a goroutine and have it woken from another thread.
	spinFor = 30 * time.Microsecond
	// spinAloneFor applies if no other goroutine waits on the device. Parking would only make the watcher spin instead.
	// It covers a short kernel that must first wait for the GPU to switch from another process.
	spinAloneFor = busyPollFor
)

func (w *watcher) worthSpinning(spun time.Duration) bool {
	return !w.crowded() && (spun < spinFor || spun < spinAloneFor && w.waiters.Load() == 1)
}

// Wait returns when the work before the event has finished or failed, or ctx has ended.
func (e Event) Wait(ctx context.Context) error {
	if e.Done() {
		return e.err()
	}
	w := &e.stream.device.watcher
	w.waiters.Add(1)
	defer w.waiters.Add(-1)
	var spun time.Duration
	for start := time.Now(); w.worthSpinning(spun); spun = time.Since(start) {
		pause()
		if e.Done() {
			return e.err()
		}
	}
	sleeper := w.sleepers.Get().(*sleeper)
	e.notify(sleeper.wake, spun < spinAloneFor)
	select {
	case err := <-sleeper.done:
		w.sleepers.Put(sleeper)
		return err
	case <-ctx.Done():
		return ctx.Err() // the callback will still run, so the sleeper cannot be reused
	}
}

// Notify calls f once, when the event completes or fails, with the error that Wait would return.
// It may call f before it returns. f must not block: one goroutine runs all the device's callbacks.
func (e Event) Notify(f func(error)) { e.notify(f, true) }

// notify is Notify. soon says that the event may be about to complete, so that the watcher should poll without sleeping.
func (e Event) notify(f func(error), soon bool) {
	s := e.stream
	if s == nil || s.resolved(e.number) {
		f(e.err())
		return
	}
	s.mu.Lock()
	i := len(s.callbacks)
	for i > 0 && s.callbacks[i-1].number > e.number {
		i--
	}
	s.callbacks = slices.Insert(s.callbacks, i, callback{e.number, f})
	first := !s.watched
	s.watched = true
	s.mu.Unlock()
	s.device.watcher.watch(s, first, soon)
}
