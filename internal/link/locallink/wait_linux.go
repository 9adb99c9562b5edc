package locallink

import (
	"runtime"
	"sync/atomic"
	"time"

	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/sock"
)

const (
	// fastFrames is the most time for each frame at which a stream counts as fast, averaged over at least rateWindow. Sleeping
	// and being woken would then take about as long as the wait itself.
	fastFrames = 50 * time.Microsecond
	rateWindow = time.Millisecond
	// spinFor is how long an end of a fast stream polls before it sleeps.
	spinFor = 100 * time.Microsecond
	// pollsPerYield is how often a spinner reads its word before it lets other goroutines run, which takes a global lock.
	pollsPerYield = 4096
	// manyCores is from how many cores the busy pollers and pacers leave enough to the other goroutines without yielding.
	manyCores = 8
)

// spareCores is how many more goroutines may spin. With few cores none may, as it would take the core of the work that it
// waits for.
var spareCores atomic.Int32

func init() { spareCores.Store(int32(runtime.GOMAXPROCS(0) / 4)) }

// A spinner polls shared memory in place of sleeping: briefly while frames flow fast, and always with Options.BusyPoll.
type spinner struct {
	always   bool
	keepCore bool          // see spin
	perFrame time.Duration // in the last window
	since    time.Time     // the start of the window in which the rate is being measured
	frames   uint64        // the stream's count then
}

func newSpinner(conn *sock.Conn, o link.Options) spinner {
	busy, stop := o.StartBusyPoll()
	conn.Defer(stop)
	return spinner{always: busy, keepCore: busy && runtime.GOMAXPROCS(0) >= manyCores}
}

// period returns the time for each frame lately, given how many frames the stream has had.
func (s *spinner) period(frames uint64) time.Duration {
	if elapsed := time.Since(s.since); elapsed >= rateWindow {
		s.perFrame = time.Duration(uint64(elapsed) / max(frames-s.frames, 1))
		s.since, s.frames = time.Now(), frames
	}
	return s.perFrame
}

// worthwhile reports whether to spin.
func (s *spinner) worthwhile(frames uint64) bool {
	return s.always || spareCores.Load() > 0 && s.period(frames) <= fastFrames
}

// spin waits briefly for a word to change. If it returns false, the caller should sleep.
func (s *spinner) spin(word *uint64, old, frames uint64) bool {
	if !s.worthwhile(frames) {
		return false
	}
	if s.keepCore && frames == s.frames { // it has woken nobody, and a yield could move it to a core whose caches are cold
		changes(word, old, pollsPerYield)
		return true
	}
	if s.always {
		s.frames = frames
		poll(word, old)
		return true
	}
	defer spareCores.Add(1)
	if spareCores.Add(-1) < 0 {
		return false
	}
	for start := time.Now(); time.Since(start) < spinFor; {
		if poll(word, old) {
			return true
		}
	}
	return false
}

// poll reads a word for a microsecond or two, and reports whether it changed. It yields first, because a goroutine that the
// caller has just woken waits for this thread.
func poll(word *uint64, old uint64) bool {
	runtime.Gosched()
	return changes(word, old, pollsPerYield)
}

func changes(word *uint64, old uint64, polls int) bool {
	for range polls {
		if atomic.LoadUint64(word) != old {
			return true
		}
	}
	return false
}
