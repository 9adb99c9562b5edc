package tracing

import (
	"sync/atomic"
	"time"
)

// [time.Now] reads two clocks: the wall clock and the monotonic one. Their difference changes only when the wall clock is set,
// so Now reads the monotonic clock alone, and checks the difference from time to time.
var (
	base      = time.Now()
	wallAhead atomic.Int64 // the wall clock, less the time since base
	checked   atomic.Int64 // when that was last checked, since base
)

const checkEvery = int64(time.Millisecond)

func init() { wallAhead.Store(base.UnixNano()) }

// Now reads this host's clock, in Unix nanoseconds. If the clock is set, Now follows within a millisecond.
func Now() int64 {
	since := int64(time.Since(base))
	if since < checked.Load() || since >= checked.Load()+checkEvery {
		return checkClock(since)
	}
	return since + wallAhead.Load()
}

func checkClock(before int64) int64 {
	now := time.Now()
	wall, after := now.UnixNano(), int64(now.Sub(base))
	if before >= 0 { // not a test's virtual clock
		// The wall clock was read between the two. The difference moves only as far as that proves it wrong, so a goroutine
		// that is interrupted here does no harm.
		wallAhead.Store(min(max(wallAhead.Load(), wall-after), wall-before))
		checked.Store(after)
	}
	return wall
}
