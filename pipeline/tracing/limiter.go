package tracing

import (
	"math"
	"sync/atomic"
	"time"
)

// A Limiter admits events at a steady rate, after a burst of up to one second's worth. The zero Limiter is ready to
// use, and is safe for concurrent use.
//
// It is asked about every frame, so unlike a rate.Limiter it takes no lock, and it accepts times that are out of order.
type Limiter struct{ due atomic.Int64 }

// Admit reports whether an event at the given time is within a rate per second.
func (l *Limiter) Admit(now int64, rate float64) bool {
	due := l.due.Load()
	// If the next event is due more than one period plus two seconds from now, the clock has been set back.
	if ahead := float64(due - now); ahead > 0 && (ahead-2e9)*rate <= 1e9 || !(rate > 0) {
		return false
	}
	if math.IsInf(rate, 1) {
		return true
	}
	period := int64(min(float64(time.Second)/rate, 1e18))
	return l.due.CompareAndSwap(due, max(min(due, now), now-int64(time.Second))+period)
}
