package pipeline

import (
	"time"

	"github.com/penstock-go/penstock/gpu"
)

// This file decides when a stage that may be inline would cost its sender too much.

// Inline calls use the sender's core, so a busy chain of them is slower than the same stages on a core each. A stage is
// therefore called inline only while its calls are trivial, or are short and leave the sender most of its time.
const (
	trivialCall = time.Microsecond
	// batchCall is the most that one call of a trivial stage may take for the work of many, as Publish does for small frames.
	batchCall = 20 * time.Microsecond
	longCall  = 500 * time.Microsecond
	busyShare = 0.25
)

// A load follows the calls that are timed, including the later stages that they call inline. Its means are moving ones.
type load struct {
	call, period   float64 // nanoseconds: a call's length, and the time from one call to the next
	lastStart      int64
	wasLong, heavy bool
}

// add notes a call that stands for weight frames.
func (l *load) add(start int64, took time.Duration, weight uint32) {
	// One call that the system interrupts must not have many of the next ones queued. Two in a row are the stage's own doing.
	call := min(float64(took), 4*max(l.call, float64(trivialCall)), float64(2*longCall))
	if took > longCall && l.wasLong {
		l.call, call = float64(2*longCall), float64(2*longCall)
	}
	period := min(max(float64(start-l.lastStart)/float64(weight), 0), float64(longCall)/busyShare)
	span := 8.0
	if l.call < float64(2*trivialCall) && took < batchCall {
		span = 64
	}
	l.call, l.period = l.call+(call-l.call)/span, l.period+(period-l.period)/8
	l.lastStart, l.wasLong = start, took > longCall
	l.heavy = l.call > max(float64(trivialCall), busyShare*l.period)
}

// backlogStep is how many calls lie between a gpuBacklog's marks.
const backlogStep = 32

// A gpuBacklog follows how far a stage is ahead of its GPU. A launch blocks once CUDA's queue is full, which a deep ring allows.
type gpuBacklog struct {
	calls        uint32
	older, newer gpu.Event
}

// add notes a call that has returned. The stream may be nil.
func (b *gpuBacklog) add(stream *gpu.Stream) {
	if b.calls++; b.calls%backlogStep == 0 {
		b.older, b.newer = b.newer, stream.Record()
	}
}

// short reports whether the GPU has finished all but at most two steps of calls.
func (b *gpuBacklog) short() bool { return b.older.Done() }
