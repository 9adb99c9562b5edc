package gpu

import (
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/penstock-go/penstock/internal/host/nap"
)

// A watcher is the one goroutine per device that polls events and runs their callbacks.
//
// CUDA offers two other ways to wait. Blocking calls take a thread each. Host functions stall their
// stream, and are skipped after a fault, which would leave their waiters hanging.
type watcher struct {
	hasNew   atomic.Bool // a callback has been added since the last polling round
	hasSoon  atomic.Bool // and it is worth spinning for
	wake     chan struct{}
	waiters  atomic.Int32 // goroutines in Event.Wait
	sleepers sync.Pool    // of *sleeper, so that Wait allocates nothing

	openStreams atomic.Int32

	mu      sync.Mutex
	added   []*Stream
	running bool
}

const (
	busyPollFor     = 400 * time.Microsecond // poll without sleeping this long, which covers a 4K frame's copy over PCIe
	maxPollInterval = 200 * time.Microsecond
	idleTimeout     = 200 * time.Millisecond // the goroutine ends after this long with nothing to poll
)

// With more than crowdedFrom streams open, some event is nearly always pending, so spinning would take whole cores.
// Nobody spins then, and the watcher sleeps for crowdedPollInterval between its rounds.
const (
	crowdedFrom         = 32
	crowdedPollInterval = 100 * time.Microsecond
)

func (w *watcher) crowded() bool { return w.openStreams.Load() > crowdedFrom }

// A callback is a function to call when its stream reaches an event.
type callback struct {
	number uint64
	f      func(error)
}

// A sleeper is what a goroutine parks on in Event.Wait.
type sleeper struct {
	done chan error
	wake func(error)
}

func newSleeper() any {
	done := make(chan error, 1)
	return &sleeper{done, func(err error) { done <- err }}
}

// watch tells the watcher that the stream has a new callback. first means that it had none before.
func (w *watcher) watch(s *Stream, first, soon bool) {
	if soon {
		w.hasSoon.Store(true)
	}
	w.hasNew.Store(true)
	if !first {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.added = append(w.added, s)
	if !w.running {
		w.running = true
		go w.run()
	}
	select {
	case w.wake <- struct{}{}:
	default:
	}
}

func (w *watcher) run() {
	var streams []*Stream
	var ready []callback
	idle := time.NewTimer(idleTimeout)
	defer idle.Stop()
	active := time.Now()
	for expired := false; ; {
		w.mu.Lock()
		streams = append(streams, w.added...)
		clear(w.added)
		w.added = w.added[:0]
		if len(streams) == 0 && expired {
			w.running = false
			w.mu.Unlock()
			return
		}
		w.mu.Unlock()
		expired = false
		if len(streams) == 0 {
			idle.Reset(idleTimeout)
			select {
			case <-w.wake:
			case <-idle.C:
				expired = true
			}
			continue
		}

		hasNew, progress := w.hasNew.Swap(false), w.hasSoon.Swap(false)
		streams = slices.DeleteFunc(streams, func(s *Stream) (finished bool) {
			ready, finished = s.takeReady(ready[:0])
			for _, c := range ready {
				c.f(Event{s, c.number}.err())
				progress = true
			}
			clear(ready)
			return finished
		})
		if progress {
			active = time.Now()
		} else if hasNew && time.Since(active) > busyPollFor { // its waiter has done the spinning
			active = time.Now().Add(-busyPollFor)
		}
		switch quiet := time.Since(active); {
		case w.crowded():
			nap.For(crowdedPollInterval)
		case quiet < busyPollFor:
			runtime.Gosched()
			pause()
		default:
			nap.For(min(quiet/16, maxPollInterval))
		}
	}
}

// takeReady appends the callbacks of resolved events to ready, and reports whether none are left.
func (s *Stream) takeReady(ready []callback) (_ []callback, finished bool) {
	s.mu.Lock()
	oldest, newest := s.callbacks[0].number, s.callbacks[len(s.callbacks)-1].number
	s.mu.Unlock()
	if !s.poll(oldest) {
		return ready, false
	}
	// One query covers all earlier events. Try the newest, and halve the distance until one is complete.
	for span := newest - oldest; span > 0 && !s.poll(oldest+span); {
		span /= 2
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	n := 0
	for n < len(s.callbacks) && s.resolved(s.callbacks[n].number) {
		n++
	}
	ready = append(ready, s.callbacks[:n]...)
	s.callbacks = slices.Delete(s.callbacks, 0, n)
	s.watched = len(s.callbacks) > 0
	return ready, !s.watched
}

// pause spins between two polls, so that goroutines that are enqueueing work can get the driver's locks.
func pause() {
	for start := time.Now(); time.Since(start) < time.Microsecond; {
	}
}
