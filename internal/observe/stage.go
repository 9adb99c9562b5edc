// Package observe times frames and stages, and turns the times into spans off the frames' way.
//
// It is what package pipeline shares with Publish and Subscribe, and keeps out of its own API. Times
// are nanoseconds since 1970 by this host's clock.
package observe

import (
	"context"
	"math"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/penstock-go/penstock/internal/observe/clock"
	"github.com/penstock-go/penstock/internal/observe/histogram"
)

// Now reads the clock.
func Now() int64 { return time.Now().UnixNano() }

// Stamps travel with a frame, and pass to those made from it.
type Stamps struct {
	// Ingested is the time from which the frame's latency counts: see pipeline.Frame.Ingested.
	Ingested int64
	// Sent is when the frame's source sent it, or when it arrived over a stream.
	Sent int64
	// Skew leads from this host's clock to that of the host that captured the frame.
	Skew  clock.Skew
	Trace *Trace // nil for most frames
	// Origin is the source that sent the frame. It is nil for one that a processor made from nothing.
	Origin *Stage
	// Lost holds the source's totals when it sent the frame.
	Lost Losses
}

// A Stage is one stage of a running pipeline.
type Stage struct {
	Name     string
	Source   bool
	Paced    bool
	Live     bool      // by pipeline.Node.Live, so a draft may be scratch memory outside the ring
	Recorder *Recorder // nil without tracing
	// Before and After list the stages through which its frames have come, and will go.
	Before, After []*Stage
	// Dropped returns the stage's own drops. Any goroutine may call it, also after the run.
	Dropped func() map[string]uint64
	// Outcome is set for a source. Any goroutine may call it, also after the run.
	Outcome func() Outcome
	// Slot returns the stamps of a slot of the stage's output, which its draft's holder may set.
	// The pipeline leaves those of a frame that has a Sent as they are, but for Origin and Lost.
	Slot func(index int) *Stamps
	// Taken may be set to a func(pipeline.Frame) before the stage makes an output. It is called with
	// each frame just before the first of the next stages handles it, on that stage's goroutine.
	Taken any
	// Current belongs to the frame that is being handled, and is only for the handler.
	Current *Stamps
	// Blocked adds up the nanoseconds spent waiting for a free slot.
	Blocked atomic.Int64
	// Waiting counts the claims that are waiting for one now.
	Waiting atomic.Int32
	// StatedRate returns the frames a second that the stage's newest format gives, or 0.
	StatedRate func() float64

	// TimedRate is about how many frames a second are timed. Above that, Draw samples.
	TimedRate float64
	mask      atomic.Uint32
	limiter   Limiter
	lastTimed atomic.Int64
	lost      [len(Losses{})]atomic.Uint32

	mu     sync.Mutex
	totals Totals
}

// Totals are a stage's times so far.
type Totals struct {
	Times         histogram.Histogram // of the sample
	Busy, Blocked time.Duration       // of all frames
	GPU           bool
}

type stageKey struct{}

// Context returns a context that leads to the stage.
func (s *Stage) Context(parent context.Context) context.Context {
	return context.WithValue(parent, stageKey{}, s)
}

// StageOf returns the stage whose Env has the context.
func StageOf(ctx context.Context) *Stage { return ctx.Value(stageKey{}).(*Stage) }

// Draw says whether to time the next frame, without reading a clock: if so, it returns how many
// frames that one stands for, and Timing must follow.
func (s *Stage) Draw() (weight uint32) {
	mask := s.mask.Load()
	if mask != 0 && rand.Uint32()&mask != 0 {
		return 0
	}
	return mask + 1
}

// Timing says that a frame from Draw is being timed, and adapts the odds to the frame rate.
func (s *Stage) Timing(now int64) {
	const sparsest, lull = 127, int64(100 * time.Millisecond)
	switch mask := s.mask.Load(); {
	case now-s.lastTimed.Swap(now) > lull:
		s.mask.Store(0)
	case !s.limiter.Admit(now, s.TimedRate):
		s.mask.Store(min(2*mask+1, sparsest))
	case mask != 0:
		s.mask.Store(mask / 2)
	}
}

// Timed counts the time that the stage spent on a frame from Draw.
func (s *Stage) Timed(d time.Duration, weight uint32, onGPU bool) {
	if weight == 0 {
		return
	}
	d = max(d, 0)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.totals.Times.Add(d)
	s.totals.Busy += d * time.Duration(weight)
	s.totals.GPU = onGPU
}

// Read copies the totals.
func (s *Stage) Read(into *Totals) {
	s.mu.Lock()
	defer s.mu.Unlock()
	into.Times.Set(&s.totals.Times)
	into.Busy, into.Blocked, into.GPU = s.totals.Busy, time.Duration(s.Blocked.Load()), s.totals.GPU
}

// A Limiter admits events at a steady rate, after a burst of up to one second's worth. It is safe
// for concurrent use.
type Limiter struct{ due atomic.Int64 }

// Admit reports whether an event at the given time is within a rate per second.
func (l *Limiter) Admit(now int64, rate float64) bool {
	due := l.due.Load()
	// Further ahead than a turn and two seconds, the clock has been set back.
	if ahead := float64(due - now); ahead > 0 && (ahead-2e9)*rate <= 1e9 || !(rate > 0) {
		return false
	}
	if math.IsInf(rate, 1) {
		return true
	}
	period := int64(min(float64(time.Second)/rate, 1e18))
	return l.due.CompareAndSwap(due, max(min(due, now), now-int64(time.Second))+period)
}
