package capture

import "github.com/penstock-go/penstock/pipeline"

// A loopClock shifts the capture times of a looping file, so that each pass starts when the last one ended.
// Its times are in nanoseconds.
type loopClock struct {
	looped           bool  // this is not the first pass
	started          bool  // this pass has sent a frame
	shift            int64 // added to the recorded times
	first, last, end int64 // the times of the pass's first and latest frames, and when the latest one ends
	firstSequence    uint64
}

// adjust returns the capture time of the next frame, given its recorded time. For a short frame, fraction is under 1.
func (c *loopClock) adjust(recorded int64, sequence uint64, fraction float64, rate pipeline.Rate) int64 {
	if !c.started {
		if c.looped {
			c.shift = c.end - recorded
		}
		c.started, c.first, c.last, c.firstSequence = true, recorded+c.shift, recorded+c.shift, sequence
	}
	c.last = max(c.last, recorded+c.shift)
	duration := 1e6 // arbitrary, for a single frame with no rate
	if rate.Num != 0 {
		duration = float64(rate.Den) * 1e9 / float64(rate.Num) * fraction
	} else if sequence > c.firstSequence {
		duration = float64(c.last-c.first) / float64(sequence-c.firstSequence)
	}
	c.end = c.last + max(int64(duration+0.5), 1)
	return recorded + c.shift
}

func (c *loopClock) nextPass() { c.looped, c.started = true, false }
