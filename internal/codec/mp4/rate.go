package mp4

import (
	"iter"
	"math"
	"slices"

	"github.com/penstock-go/penstock/internal/codec"
	"github.com/penstock-go/penstock/pipeline"
)

// rateSamples is how many pictures the frame rate is taken from.
const rateSamples = 1024

// A rateMeter finds a track's frame rate, which no box states.
type rateMeter struct {
	intervals []int64 // between decoding times
	last      sample
}

// add returns errStopped when it has enough.
func (r *rateMeter) add(samples iter.Seq[sample]) error {
	for s := range samples {
		if r.last.size > 0 {
			r.intervals = append(r.intervals, min(max(s.decoded-r.last.decoded, 0), math.MaxUint32))
		}
		if r.last = s; len(r.intervals) == rateSamples {
			return errStopped
		}
	}
	return nil
}

// rate is from the mean of the intervals near the median. So rounded times average out, and a camera's stall does not count.
func (r *rateMeter) rate(timescale uint32) pipeline.Rate {
	if len(r.intervals) == 0 {
		r.intervals = []int64{int64(r.last.duration)}
	}
	slices.Sort(r.intervals)
	median := r.intervals[len(r.intervals)/2]
	var n, ticks int64
	for _, interval := range r.intervals {
		if 5*interval >= 3*median && 3*interval <= 5*median {
			n, ticks = n+1, ticks+interval
		}
	}
	if ticks == 0 {
		return pipeline.Rate{}
	}
	num, den := n*int64(timescale), ticks
	if ticks%n != 0 { // the intervals vary
		num, den = (1000*num+den/2)/den, 1000
	}
	frames, seconds := codec.LowestTerms(num, den)
	return pipeline.Rate{Num: frames, Den: seconds}
}
