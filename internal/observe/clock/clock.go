// Package clock relates other clocks to this host's: a device's in device.go, TAI in tai.go, and here a peer's wall
// clock, from round trips.
//
// A ping leaves at the local time "left", is stamped by the peer at "stamp", and returns at "back". The offset then
// lies between stamp-back and stamp-left, however unequal the two directions are. Each estimate is the middle of such
// an interval, and its error is half the width, so the error is a true bound.
package clock

import (
	"cmp"
	"encoding/binary"
	"math"
	"time"
)

// A Skew says what to add to one clock's reading to get another's. The zero Skew is exact.
type Skew struct {
	Offset int64  // in nanoseconds
	Error  uint32 // in nanoseconds, or Unknown
	Host   uint32 // identifies the host of the other clock; 0 if that is this host, or is not known
}

// Unknown is the Error of a Skew that has no bound.
const Unknown = math.MaxUint32

// Then chains two skews: from a first clock to a second, and from there to a third.
func (s Skew) Then(next Skew) Skew {
	return Skew{s.Offset + next.Offset, uint32(min(uint64(s.Error)+uint64(next.Error), Unknown)), cmp.Or(next.Host, s.Host)}
}

// Bound returns the error of converting a reading that was taken some time before the skew was, if that has a bound.
func (s Skew) Bound(age time.Duration) (time.Duration, bool) {
	if s == (Skew{}) {
		return 0, true
	}
	return time.Duration(s.Error) + time.Duration(maxDrift*float64(age.Abs())), s.Error != Unknown
}

// An Estimate is a Skew that changes with time.
type Estimate struct {
	At     int64 // by the local clock
	Offset int64
	Error  float64
	// Drift is how fast the offset grows, and Growth how fast its error does, per nanosecond.
	Drift, Growth float64
}

// Skew returns the skew at a local time. That of a nil Estimate is unknown.
func (e *Estimate) Skew(now int64) Skew {
	if e == nil {
		return Skew{Error: Unknown}
	}
	age := float64(now - e.At)
	return Skew{Offset: e.Offset + int64(e.Drift*age), Error: uint32(min(math.Ceil(e.Error+e.Growth*math.Abs(age))+1, Unknown))}
}

const (
	maxDrift = 1000e-6 // a crystal's error, and what ntpd may add to it
	wander   = 20e-6   // how far the drift may differ from its mean over the samples
	keep     = 128
	spacing  = 100 * time.Millisecond // of samples closer than this, only the best is kept
)

// A sample bounds the offset at some time within a round trip.
type sample struct{ left, stamp, back int64 }

// An Estimator turns round trips into estimates. It is not safe for concurrent use.
type Estimator struct {
	samples []sample
	began   int64 // when the first round trip that was merged into the newest sample left
}

// Add takes a round trip, and returns the new estimate, or nil if the times make no sense.
func (e *Estimator) Add(left, stamp, back int64) *Estimate {
	if back < left || uint64(back-left) > uint64(time.Minute) { // a peer echoes left, so the difference may overflow
		return nil
	}
	if len(e.samples) == keep {
		e.samples = append(e.samples[:0], e.samples[1:]...)
	}
	e.samples = append(e.samples, sample{left, stamp, back})
	estimate := fit(e.samples)
	for estimate == nil { // a clock has been stepped, or has changed its rate: forget the older half
		e.samples = append(e.samples[:0], e.samples[(len(e.samples)+1)/2:]...)
		estimate = fit(e.samples)
	}
	if n := len(e.samples); n > 1 && left >= e.began && left-e.began < int64(spacing) {
		if old := &e.samples[n-2]; back-left < old.back-old.left {
			*old = e.samples[n-1]
		}
		e.samples = e.samples[:n-1]
	} else {
		e.began = left
	}
	return estimate
}

// fit returns the estimate at the time of the last sample, or nil if the samples contradict each other. A single
// sample always fits.
func fit(samples []sample) *Estimate {
	last := samples[len(samples)-1]
	base := last.stamp - last.back
	// Times and offsets are taken from the last sample's, so that a float holds them exactly.
	var all [keep]struct{ at, lo, hi float64 }
	intervals := all[:len(samples)]
	for i, s := range samples {
		trip, lo := float64(s.back-s.left), float64(s.stamp-s.back-base)
		intervals[i].at, intervals[i].lo, intervals[i].hi = float64(s.back-last.back), lo-trip*maxDrift, lo+trip*(1+maxDrift)
	}
	slowest, fastest := -maxDrift, maxDrift
	for i, a := range intervals {
		for _, b := range intervals[i+1:] {
			if span := b.at - a.at; span > 0 {
				slowest, fastest = max(slowest, (b.lo-a.hi)/span), min(fastest, (b.hi-a.lo)/span)
			} else if span < 0 {
				return nil
			}
		}
	}
	if slowest > fastest {
		return nil
	}
	slowest, fastest = slowest-wander, fastest+wander
	lo, hi := math.Inf(-1), math.Inf(1)
	for _, s := range intervals {
		lo, hi = max(lo, s.lo-slowest*s.at), min(hi, s.hi-fastest*s.at)
	}
	if lo > hi {
		return nil
	}
	return &Estimate{At: last.back, Offset: base + int64((lo+hi)/2), Error: (hi-lo)/2 + 1, Drift: (slowest + fastest) / 2, Growth: (fastest - slowest) / 2}
}

// The messages, which go on a link beside package flow's and begin like them: a type, a zero byte,
// and the header's length in 16 bits. A ping then has its time of leaving. A pong adds the peer's.
const (
	typePing, pingSize = 3, 12
	typePong, pongSize = 4, 20
)

var le = binary.LittleEndian

// Ping returns a ping that leaves now.
func Ping(now int64) []byte { return le.AppendUint64([]byte{typePing, 0, pingSize, 0}, uint64(now)) }

// IsPing reports whether a message is a ping.
func IsPing(message []byte) bool { return len(message) >= pingSize && message[0] == typePing }

// Pong returns the answer to a ping.
func Pong(ping []byte, now int64) []byte {
	return le.AppendUint64(append([]byte{typePong, 0, pongSize, 0}, ping[4:pingSize]...), uint64(now))
}

// ParsePong returns a pong's times. It reports false for any other message.
func ParsePong(message []byte) (left, stamp int64, ok bool) {
	if len(message) < pongSize || message[0] != typePong {
		return 0, 0, false
	}
	return int64(le.Uint64(message[4:])), int64(le.Uint64(message[12:])), true
}
