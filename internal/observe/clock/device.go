package clock

import (
	"math"
	"slices"
	"time"
)

const (
	keepBins = 64
	maxBin   = 500 * time.Millisecond
	// lowest is how many of the least delays show how sharp their floor is, and how many recent bursts must be off the
	// floor before it is doubted.
	lowest = 8
	warmUp = 250 * time.Millisecond
	// A frame that is later than maxLate is more likely to follow a step than to have been held up.
	maxLate = time.Second
	// minStep is the least fall in the delays that is taken for a step. The floor just follows a smaller one.
	minStep = time.Millisecond
	// relearn is how long the delays must stay off the floor before that is taken for a step.
	relearn = 5 * time.Second
	// resolution allows for rounded timestamps, and for a drift that is not quite constant.
	resolution = 100 * time.Microsecond
)

// A point is a frame's time by the device's clock, and its delay: its arrival by the host's clock, less that time.
// Both are taken from the first frame's, so that a float holds them exactly.
type point struct{ at, delay float64 }

// A Device follows a device's clock, from the times at which its frames arrive. The zero Device is ready to use. It is
// not safe for concurrent use.
//
// A frame's delay is the offset between the clocks, plus the device's least latency, plus some queueing that is never
// negative. So the delays lie on or above a line, their floor, whose slope is the drift. Device fits that line under the
// least delays of the last half minute. The least latency cannot be told from the offset, and stays in the result.
type Device struct {
	stamp0, arrived0 int64 // of the first frame since a reset
	last             point
	bins             []point // the least delay in each stretch of time, oldest first
	binBegan         float64

	floor  point // a point of the line
	drift  float64
	jitter float64 // how far the floor may be too high, because no frame has reached the true one

	// Frames that arrive together count as one burst, as only the last of them can be on time.
	recent    [lowest]point // the least delay of each of the last bursts
	bursts    int
	falling   int     // frames in a row that were under the floor
	lastFloor float64 // when a delay was last near the floor
}

// Reset forgets the clock, as when its device has restarted.
func (d *Device) Reset() { *d = Device{bins: d.bins[:0]} }

// Doubt says that the clock may have been stepped since the last frame. The bound then covers the whole delay of the
// next frames, until one of them is on time.
func (d *Device) Doubt() {
	for i := range d.recent {
		d.recent[i].delay = math.Inf(1)
	}
}

// Add takes a frame's timestamp and its arrival. It returns when the frame would have arrived with no queueing, and a
// bound on the error of that. There is no bound for the first frames after a reset or a step.
func (d *Device) Add(stamp, arrived int64) (onTime int64, bound time.Duration, bounded bool) {
	p := point{float64(stamp - d.stamp0), float64((arrived - d.arrived0) - (stamp - d.stamp0))}
	if d.bursts == 0 || d.stepped(p) {
		d.Reset()
		d.stamp0, d.arrived0, p = stamp, arrived, point{}
	}
	d.record(p)

	// The floor may be too low, but by no more than any recent delay is above it.
	late, doubt := d.above(p), math.Inf(1)
	for _, r := range d.recent[:min(d.bursts, lowest)] {
		doubt = min(doubt, d.above(r)+(maxDrift-d.drift)*(p.at-r.at))
	}
	if late <= d.jitter {
		d.lastFloor = p.at
	}
	if late > float64(maxLate) {
		doubt = late
	}
	return arrived - int64(late), time.Duration(min(d.jitter+max(doubt, 0), 1e18)), d.warm()
}

func (d *Device) warm() bool { return len(d.bins) >= lowest && d.last.at >= float64(warmUp) }

func (d *Device) above(p point) float64 {
	return p.delay - d.floor.delay - d.drift*(p.at-d.floor.at)
}

// stepped reports whether the frames so far say nothing about the clock as it is now.
func (d *Device) stepped(p point) bool {
	under, elapsed := -d.above(p), p.at-d.last.at
	if d.falling++; under <= 2*maxDrift*elapsed+float64(resolution) {
		d.falling = 0
	}
	return elapsed < 0 || // it has wrapped, or been set back
		d.falling >= 3 || // the frames so far were a backlog
		d.warm() && under > d.jitter+float64(minStep)+maxDrift*elapsed || // it has been set forward
		d.last.at-d.lastFloor > float64(relearn) || // it has paused
		elapsed > float64(keepBins*maxBin) // the drift may have changed during the silence
}

// record adds a point to its burst and its bin, and moves the floor if that changes the bins.
func (d *Device) record(p point) {
	elapsed := p.at - d.last.at
	newBurst := d.bursts == 0 || elapsed > 0 && p.delay-d.last.delay > -elapsed/2
	if d.last = p; newBurst {
		d.bursts++
	}
	if r := &d.recent[(d.bursts-1)%lowest]; newBurst || p.delay < r.delay {
		*r = p
	}
	n := len(d.bins)
	switch {
	case n == 0 || newBurst && p.at-d.binBegan >= min(p.at/16, float64(maxBin)): // short at first, to warm up quickly
		if n == keepBins {
			d.bins = slices.Delete(d.bins, 0, 1)
		}
		d.bins, d.binBegan = append(d.bins, p), p.at
	case d.above(p) < d.above(d.bins[n-1]):
		d.bins[n-1] = p
	default:
		return
	}
	d.fit()
}

// fit finds the line under all the bins that is nearest to them: the edge of their lower convex hull at their mean time.
func (d *Device) fit() {
	var room [keepBins]point
	hull, mean := room[:0], 0.0
	for _, p := range d.bins {
		for n := len(hull); n > 1 && slope(hull[n-2], hull[n-1]) >= slope(hull[n-1], p); n-- {
			hull = hull[:n-1]
		}
		hull, mean = append(hull, p), mean+p.at/float64(len(d.bins))
	}
	d.drift = 0
	for i := 1; i < len(hull) && hull[i-1].at <= mean; i++ {
		d.drift = min(max(slope(hull[i-1], hull[i]), -maxDrift), maxDrift)
	}
	d.floor = hull[0]
	for _, p := range hull {
		if d.above(p) < 0 {
			d.floor = p
		}
	}
	var heights [keepBins]float64
	for i, p := range d.bins {
		heights[i] = d.above(p)
	}
	slices.Sort(heights[:len(d.bins)])
	// The more bins lie near the floor, the less room there is under it. The factor is from simulation, with a margin.
	n := len(d.bins)
	d.jitter = (3+96/float64(n))*heights[max(min(n, lowest), n/4)-1] + float64(resolution)
}

func slope(a, b point) float64 { return (b.delay - a.delay) / max(b.at-a.at, 1) }
