package capture

import (
	"cmp"
	"math"
	"slices"

	"github.com/penstock-go/penstock/pipeline"
)

// elapsed returns the time from a to b: in samples where the stamps count those, and else in seconds.
func (v *vita) elapsed(a, b *stamp) (float64, bool) {
	seconds, fraction := float64(b.seconds-a.seconds), float64(b.fraction-a.fraction)
	switch {
	case a.fractionIn != b.fractionIn || a.secondsIn != b.secondsIn || a.fractionIn == 0:
		return 0, false
	case a.fractionIn == fractionPicoseconds:
		return seconds + fraction/1e12, true
	case a.fractionIn == fractionSamples && seconds != 0: // the count starts again each second
		return seconds*v.rate + fraction, v.rate != 0
	}
	return fraction, true
}

func (v *vita) step(ref, h *header) (packets, bytes int64, ok bool) {
	if h.bits != ref.bits {
		return 0, 0, false
	}
	turns := (h.count - ref.count) & 15
	elapsed, timed := v.elapsed(&ref.stamp, &h.stamp)
	if !timed || v.period == 0 { // the count alone must do: up to 12 ahead, or 3 behind
		if packets = turns; turns > 12 {
			packets -= 16
		}
		return packets, stride(ref, h, packets), true
	}
	size := float64(sampleBytes(h.bits))
	exact := elapsed / v.period * size
	if !(math.Abs(exact) < 1<<50) {
		return 0, 0, false
	}
	// Timestamps jitter, so a packet is put a whole number of packets away.
	estimate := exact / float64(max(ref.length, h.length))
	packets = turns + 16*int64(math.Round((estimate-float64(turns))/16))
	if math.Abs(exact-float64(ref.length)) <= float64(ref.length)/4 && (!v.varied || packets == 1) {
		return 1, ref.length, true // whatever the count: some senders share it with their context packets
	}
	bytes = stride(ref, h, packets)
	slack := float64(max(ref.length, h.length))/2 + math.Abs(exact)/1000
	if (v.varied || ref.length != h.length) && max(packets, -packets) > 1 {
		bytes = int64(math.Round(exact/size) * size)
		return packets, bytes, (packets > 0) == (bytes > 0)
	}
	return packets, bytes, math.Abs(exact-float64(bytes)) <= slack
}

// stride returns the bytes from ref to h, if the packets between them are as long as the earlier one.
func stride(ref, h *header, packets int64) int64 {
	if packets < 0 {
		return packets * h.length
	}
	return packets * ref.length
}

// learn takes the sample period from the context if the timestamps bear it out, and else from them.
func (v *vita) learn(packets []held) {
	last := &packets[len(packets)-1].header
	v.rate = cmp.Or(v.sampleRate, v.signals[last.sender].sampleRate)
	// Packets with successive counts are one packet apart, or 17, or more.
	var periods []float64
	frozen := len(packets) > 1
	for i := range packets {
		a := &packets[i].header
		for j := max(i-16, 0); j < min(i+16, len(packets)); j++ {
			b := &packets[j].header
			if elapsed, ok := v.elapsed(&a.stamp, &b.stamp); ok && a.sender == last.sender && b.sender == last.sender {
				if frozen = frozen && elapsed == 0; elapsed > 0 && (b.count-a.count)&15 == 1 {
					periods = append(periods, elapsed/float64(a.length/sampleBytes(a.bits)))
				}
			}
		}
	}
	stated := 1.0
	if last.stamp.fractionIn == fractionPicoseconds {
		stated = 0
		if v.rate != 0 {
			stated = 1 / v.rate
		}
	}
	if v.period = stated; frozen {
		v.period = 0
	}
	if len(periods) == 0 {
		return
	}
	slices.Sort(periods)
	measured := periods[len(periods)/4]
	if ratio := measured / stated; math.Abs(ratio-1) > 0.2 && (stated == 0 || len(periods) >= 8) {
		if v.period = measured; stated != 0 {
			v.warnOnce("the timestamps do not fit the sample rate: check the depth and the rate", "rate", v.rate, "by_timestamps", v.rate/ratio)
		}
	}
}

// clock says what the capture times of a run with such stamps count.
func (v *vita) clock(s *stamp) pipeline.Clock {
	switch {
	case !v.timed:
		return pipeline.Realtime
	case s.fractionIn == fractionCount || s.secondsIn == 0:
		return pipeline.DeviceClock
	case s.secondsIn == secondsGPS:
		return pipeline.TAI
	case s.secondsIn == secondsOther && !v.difi: // which is POSIX time in DIFI
		return pipeline.DeviceClock
	}
	return pipeline.Realtime
}

// gpsEpoch is 6 January 1980 in seconds of TAI, as PTP counts them.
const gpsEpoch = 315964800 + 19

// captured returns the time of the sample that many after a packet's first.
func (v *vita) captured(h *header, samples int64) int64 {
	s := &h.stamp
	if !v.timed {
		return h.arrived
	}
	seconds := s.seconds
	if s.secondsIn == secondsGPS {
		seconds += gpsEpoch
	}
	period := v.period
	if v.rate != 0 {
		period = 1 / v.rate
	}
	switch s.fractionIn {
	case fractionPicoseconds:
		return seconds*1e9 + s.fraction/1000 + int64(math.Round(float64(samples)*period*1e9))
	case fractionCount:
		seconds = 0
	}
	return seconds*1e9 + int64(math.Round(float64(s.fraction+samples)*period*1e9))
}
