package locallink

import (
	"runtime"
	"sync/atomic"
	"time"
)

// This file lets a dense stream run on one thread at each end, with no system call. Its consumer stays awake, says so in the
// shared queue, and wakes the producer before it sleeps. So the producer can let frames gather into batches with no timer to send
// the last: see link.Gatherer. Nor need it be woken for a credit, as it looks in the mailbox for each frame.

var (
	// denseFrames is the most time for each frame at which a stream counts as dense. A wake-up costs more than that.
	denseFrames = 4 * time.Microsecond
	// denseSlots is the least depth of a ring that does not fill while frames gather.
	denseSlots uint64 = 64
)

// A producer is taken to be asleep if it has left a credit unread for remindPosts more, or while no frame came for remindAfter.
const (
	remindPosts = 3
	remindAfter = 20 * time.Microsecond
)

// gatherers is how many more consumers may stay awake. The other half of the cores is for their producers.
var gatherers atomic.Int32

func init() { gatherers.Store(int32(runtime.GOMAXPROCS(0) / 2)) }

// gathering is a receiver's state for a dense stream.
type gathering struct {
	on       atomic.Bool
	owed     atomic.Bool // the producer has asked for a wake-up, which has been put off
	replaced int         // how many posts in a row found the last one unread; only for Post

	// Only for the receiving goroutine.
	started time.Time
	queued  bool // another goroutine has the frames of the last batch
}

// CanGather implements link.Gatherer. A copy by the GPU may block.
func (s *sender) CanGather() bool {
	return atomic.LoadUint64(s.queue.gathering) != 0 && s.copying == nil && !s.from.OnDevice()
}

// followRate is called before each batch, and starts or stops gathering. It starts at most once in a rateWindow, which bounds
// the time that is wasted if the producer cannot run meanwhile. A user who asks for busy polling wants each frame at once.
func (r *receiver) followRate(received uint64) {
	g := &r.gathering
	switch {
	case r.spinner.always || r.queue.slots < denseSlots:
	case r.spinner.period(received) > denseFrames:
		r.stopGathering()
	case g.on.Load() || time.Since(g.started) < rateWindow:
	case gatherers.Add(-1) < 0:
		gatherers.Add(1)
	default:
		g.started = time.Now()
		g.on.Store(true)
		atomic.StoreUint64(r.queue.gathering, 1)
	}
}

// stopGathering wakes the producer last, so that it finds every frame and credit that was left for this.
func (r *receiver) stopGathering() {
	if g := &r.gathering; g.on.Load() {
		g.on.Store(false)
		atomic.StoreUint64(r.queue.gathering, 0)
		gatherers.Add(1)
		r.bell.ring()
	}
}

// awaitBatch polls for more frames if it is gathering, and reports whether they came. If not, it stops.
func (r *receiver) awaitBatch(received uint64) bool {
	if !r.Gathering() {
		return false
	}
	if r.gathering.queued {
		runtime.Gosched() // that goroutine waits for this thread
	}
	for start := time.Now(); !changes(r.queue.posted, received, pollsPerYield); {
		if waited := time.Since(start); waited >= spinFor {
			r.stopGathering()
			return false
		} else if waited >= remindAfter {
			r.remind()
		}
	}
	return true
}

// Gathering implements link.Poster.
func (r *receiver) Gathering() bool { return r.gathering.on.Load() }

// putOffWakeup is called after each post while gathering, with the mailbox's old word. The producer asks for a wake-up whenever
// it needs a credit, as it cannot know whether its source will send again. It gets one only if it does not come for the mail.
func (r *receiver) putOffWakeup(old uint64) {
	g := &r.gathering
	if old&mailUnread == 0 {
		g.replaced = 0
	} else {
		g.replaced++
	}
	if old&mailWake != 0 {
		g.owed.Store(true)
	}
	if g.replaced >= remindPosts {
		r.remind()
	}
}

func (r *receiver) remind() {
	if g := &r.gathering; g.owed.Load() && atomic.LoadUint64(r.queue.mailbox)&mailUnread != 0 && g.owed.Swap(false) {
		r.bell.ring()
	}
}
