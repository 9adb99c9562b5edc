package stagekit

import (
	"io"
	"io/fs"
	"math/bits"
	"time"

	"github.com/penstock-go/penstock/pipeline"
)

// A Timeline gives capture times to the frames of a recording that states its rate, but no date. The zero
// Timeline starts at the Unix epoch, so that two recordings line up in the same way on every run.
type Timeline struct {
	startsOnArrival bool
	start           int64 // of the frames at this rate, in nanoseconds since 1970
	rate            pipeline.Rate
	frames          uint64 // since start
}

// NewTimeline returns the timeline for an input. A pipe or a device may come from a live sensor,
// so it starts at the time when its first frame is read.
func NewTimeline(input io.Reader) Timeline {
	if f, ok := input.(fs.File); ok {
		if info, err := f.Stat(); err == nil && info.Mode()&fs.ModeCharDevice != 0 { // many pretend to seek
			return Timeline{startsOnArrival: true}
		}
	}
	_, seekable := Position(input)
	return Timeline{startsOnArrival: !seekable}
}

// SetRate sets the rate of the frames from now on.
func (t *Timeline) SetRate(rate pipeline.Rate) {
	if rate != t.rate { // starting again would round the time
		t.start, t.rate, t.frames = t.next(), rate, 0
	}
}

// Stamp gives the next frame its capture time. While the rate is unknown it leaves the draft's default.
func (t *Timeline) Stamp(d pipeline.Draft) {
	if t.rate.Num == 0 {
		return
	}
	if t.startsOnArrival {
		t.start, t.frames, t.startsOnArrival = time.Now().UnixNano(), 0, false // frames lost before it took no time
	}
	d.SetCaptured(time.Unix(0, t.next()))
	t.frames++
}

// Skip passes over frames that the recording has lost.
func (t *Timeline) Skip(frames uint64) { t.frames += frames }

// next works in 128 bits, so that 30000/1001 frames a second never drift.
func (t *Timeline) next() int64 {
	if t.rate.Num == 0 {
		return t.start
	}
	num := uint64(t.rate.Num)
	high, low := bits.Mul64(t.frames, uint64(t.rate.Den))
	seconds, rest := bits.Div64(high%num, low, num)
	high, low = bits.Mul64(rest, 1e9)
	nanoseconds, _ := bits.Div64(high, low, num)
	return t.start + int64(seconds*1e9+nanoseconds)
}
