package gpu

import (
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/penstock-go/penstock/internal/host/nap"
)

// A watcher is the one goroutine per device that polls events for all who wait on them.
//
// CUDA offers two other ways to wait. Blocking calls take a thread each. Host functions stall their
// stream, and are skipped after a fault, which would leave their waiters hanging.
type watcher struct {
	fresh   atomic.Bool // a notice has been added since the last round
	wake    chan struct{}
	waiters atomic.Int32 // goroutines in Event.Wait

	mu       sync.Mutex
	added    []*Stream
	running  bool
	sleepers []*sleeper
}

const (
	eagerFor   = 400 * time.Microsecond // covers a 4K frame's copy over PCIe
	longestNap = 200 * time.Microsecond
	lingerFor  = 200 * time.Millisecond // idle this long, the goroutine ends
)

// A notice is a function to call when its stream reaches an event.
type notice struct {
	number uint64
	f      func(error)
}

// A sleeper is what a goroutine parks on in Event.Wait.
type sleeper struct {
	done chan error
	wake func(error)
}

func (w *watcher) init() { w.wake = make(chan struct{}, 1) }

func (w *watcher) sleeper() *sleeper {
	w.mu.Lock()
	defer w.mu.Unlock()
	if n := len(w.sleepers); n > 0 {
		s := w.sleepers[n-1]
		w.sleepers = w.sleepers[:n-1]
		return s
	}
	s := &sleeper{done: make(chan error, 1)}
	s.wake = func(err error) { s.done <- err }
	return s
}

func (w *watcher) recycle(s *sleeper) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.sleepers = append(w.sleepers, s)
}

// watch says that the stream has a new notice, and whether that is its only one.
func (w *watcher) watch(s *Stream, first bool) {
	w.fresh.Store(true)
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
	var due []notice
	linger := time.NewTimer(lingerFor)
	defer linger.Stop()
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
			linger.Reset(lingerFor)
			select {
			case <-w.wake:
			case <-linger.C:
				expired = true
			}
			continue
		}

		progress := w.fresh.Swap(false)
		streams = slices.DeleteFunc(streams, func(s *Stream) (finished bool) {
			due, finished = s.takeDue(due[:0])
			for _, n := range due {
				n.f(Event{s, n.number}.err())
				progress = true
			}
			clear(due)
			return finished
		})
		if progress {
			active = time.Now()
		}
		if quiet := time.Since(active); quiet < eagerFor {
			runtime.Gosched()
			pause()
		} else {
			nap.For(min(quiet/16, longestNap))
		}
	}
}

// takeDue moves the notices whose events have settled to due, and reports whether none are left.
func (s *Stream) takeDue(due []notice) (_ []notice, finished bool) {
	s.mu.Lock()
	oldest, newest := s.notices[0].number, s.notices[len(s.notices)-1].number
	s.mu.Unlock()
	if !s.poll(oldest) {
		return due, false
	}
	// Each answer covers all earlier events, so a backlog takes few queries.
	for span := newest - oldest; span > 0 && !s.poll(oldest+span); {
		span /= 2
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	n := 0
	for n < len(s.notices) && s.settled(s.notices[n].number) {
		n++
	}
	due = append(due, s.notices[:n]...)
	s.notices = slices.Delete(s.notices, 0, n)
	s.watched = len(s.notices) > 0
	return due, !s.watched
}

// pause leaves the driver's locks, between two polls, to those who are enqueueing work.
func pause() {
	for start := time.Now(); time.Since(start) < time.Microsecond; {
	}
}
