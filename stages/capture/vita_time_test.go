package capture

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/penstock-go/penstock/internal/packet"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
)

// stamped returns a context and that many packets, and their samples. Each sample is the packet's number and its own.
// stamp is given the packet's number and true time, in microseconds.
func stamped(n int, rate int64, stamp func(i int, at int64) int64) (packets [][]byte, samples []byte) {
	packets = [][]byte{contextWith(map[int][]uint32{21: inHertz(rate)})}
	for i := range n {
		body := make([]uint32, perPacket)
		for k := range body {
			body[k], samples = uint32(i<<16|k), append(samples, byte(i), byte(i>>8), byte(k), byte(k>>8))
		}
		packets = append(packets, vrt(dataWord, i, stamp(i, int64(i)*perPacket*1e6/rate), body...))
	}
	return packets, samples
}

func lateBy(microseconds int64, which func(i int) bool) func(int, int64) int64 {
	return func(i int, at int64) int64 {
		if which(i) {
			return at + microseconds
		}
		return at
	}
}

func roundedTo(microseconds int64) func(int, int64) int64 {
	return func(_ int, at int64) int64 { return at / microseconds * microseconds }
}

// inBursts stamps each n packets as they leave, that many microseconds apart.
func inBursts(n int, apart int64) func(int, int64) int64 {
	return func(i int, _ int64) int64 { return int64(i/n*n*perPacket) + int64(i%n)*apart }
}

func wantUnbroken(t *testing.T, o result, samples []byte) {
	t.Helper()
	marked := slices.ContainsFunc(o.Frames, func(f pipelinetest.Frame) bool { return f.Flags != 0 })
	if got := slices.Concat(o.Payloads()...); o.err != nil || !bytes.Equal(got, samples) || marked || o.Lost+o.Restarts+o.Discontinuities > 0 || len(o.Formats) != 1 {
		t.Errorf("%d of %d bytes in %d formats; %v; %v", len(got), len(samples), len(o.Formats), o.Report, o.err)
	}
}

func TestVITATimestampErrorsAreNoGaps(t *testing.T) {
	const n = 900
	type sender struct {
		rate  int64
		stamp func(int, int64) int64
	}
	senders := map[string]sender{
		"late at the start": {1e6, func(i int, at int64) int64 { return max(at, 900) }},
		"late at the end":   {1e6, lateBy(80, func(i int) bool { return i == n-1 })},
		"late for a while":  {1e6, lateBy(80, func(i int) bool { return i >= 300 && i < 340 })},
		"catching up": {1e6, func(i int, at int64) int64 {
			return lateBy(max(9000-340*int64(i-300), 0), func(i int) bool { return i >= 300 })(i, at)
		}},
		"jitter that grows":  {1e6, func(i int, at int64) int64 { return at + int64(i/300*(i*i%37)) }},
		"rounded from later": {1e6, func(i int, at int64) int64 { return roundedTo(1+999*int64(min(i/300, 1)))(i, at) }},
		"four alike":         {1e6, inBursts(4, 0)},
		"bursts of 8":        {1e6, inBursts(8, 20)},
		"bursts of 32":       {1e6, inBursts(32, 3)},
	}
	for _, by := range []int64{-4000, -80, 5, 80, 200, 360, 1000, 5800, 3e6} {
		senders[fmt.Sprint("some off by ", by)] = sender{1e6, lateBy(by, func(i int) bool { return i%150 == 49 })}
	}
	for _, rate := range []int64{48e3, 250e3, 300e3, 345e3, 359e3, 361e3, 1e6, 10e6} {
		for _, tick := range []int64{100, 1000, 1e6} {
			senders[fmt.Sprint(rate, " Hz, rounded to ", tick)] = sender{rate, roundedTo(tick)}
		}
	}
	for name, s := range senders {
		t.Run(name, func(t *testing.T) {
			packets, samples := stamped(n, s.rate, s.stamp)
			wantUnbroken(t, runReceiver(t, radioOf(t, packets)), samples)
			wantUnbroken(t, runReceiver(t, radioOf(t, packets, SampleRate(float64(s.rate)))), samples)
		})
	}
}

func TestVITARandomTimestampErrorsAreNoGaps(t *testing.T) {
	for seed := range uint64(*seeds) {
		rng := seeded(seed)
		usual, rare, tick := choose(rng, 0, 3.0, 30, 150), choose(rng, 0, 80.0, 1000), choose[int64](rng, 1, 1, 10, 1000)
		packets, samples := stamped(600, choose[int64](rng, 250e3, 1e6), func(i int, at int64) int64 {
			late := usual * rng.ExpFloat64()
			if rng.IntN(100) == 0 && i < 590 { // at the very end, nothing could tell it from a gap
				late += rare * rng.Float64()
			}
			return (at + int64(late)) / tick * tick
		})
		t.Run(fmt.Sprint(seed, usual, rare, tick), func(t *testing.T) { wantUnbroken(t, runReceiver(t, radioOf(t, packets)), samples) })
	}
}

func TestVITAGapsShowThroughTimestampErrors(t *testing.T) {
	const first = "0 datetime=13:20.000000000Z"
	paused := func(first int, microseconds int64, stamp func(int, int64) int64) func(int, int64) int64 {
		return func(i int, at int64) int64 { return stamp(i, at) + from(first, microseconds)(i) }
	}
	exact := roundedTo(1)
	for name, c := range map[string]struct {
		stamp      func(int, int64) int64
		lost, upTo int // packets
		want       string
	}{
		"the first after it is late": {paused(200, 5000, lateBy(80, func(i int) bool { return i == 200 })), 0, 0, "72000 global_index=77000 datetime=13:20.077000000Z"},
		"nearly 16 packets":          {paused(200, 5800, exact), 0, 0, "72000 global_index=77800 datetime=13:20.077800000Z"},
		"before the last packet":     {paused(399, 5000, exact), 0, 0, "143640 global_index=148640 datetime=13:20.148640000Z"},
		"milliseconds":               {paused(200, 5000, roundedTo(1000)), 0, 0, "72000 global_index=77000 datetime=13:20.077000000Z"},
		"milliseconds, early on":     {paused(50, 5000, roundedTo(1000)), 0, 0, "18000 global_index=23000 datetime=13:20.023000000Z"},
		"bursts":                     {paused(200, 7000, inBursts(8, 20)), 0, 0, "72000 global_index=79000 datetime=13:20.079000000Z"},
		// A frame is 45 packets.
		"a loss, then a late one": {lateBy(80, func(i int) bool { return i == 201 }), 200, 201, "64800 global_index=81000 datetime=13:20.081000000Z"},
		"a loss in bursts":        {inBursts(8, 20), 200, 201, "64800 global_index=81000 datetime=13:20.081000000Z"},
		"14 lost in bursts":       {inBursts(4, 0), 200, 214, "64800 global_index=81000 datetime=13:20.081000000Z"},
		"16 lost in bursts":       {inBursts(4, 0), 200, 216, "72000 global_index=77760 datetime=13:20.077760000Z"},
	} {
		t.Run(name, func(t *testing.T) {
			packets, _ := stamped(400, 1e6, c.stamp)
			wantSigMF(t, radioOf(t, without(packets, 1+c.lost, 1+c.upTo)), first+"; "+c.want)
		})
	}
}

func TestVITAKeepsEverySampleAtTheRateThatWasSet(t *testing.T) {
	for name, stamp := range map[string]func(int, int64) int64{
		"long bursts": inBursts(200, 20),
		"slow":        func(i int, at int64) int64 { return inBursts(4, 0)(i, at) / 2 },
		"fast":        func(i int, at int64) int64 { return inBursts(4, 0)(i, at) * 4 },
	} {
		t.Run(name, func(t *testing.T) {
			packets, samples := stamped(900, 1e6, stamp)
			wantRefusal(t, runReceiver(t, radioOf(t, packets)), 0, "--sample-rate")
			wantUnbroken(t, runReceiver(t, radioOf(t, packets, SampleRate(1e6))), samples)
			for lost := 1; lost < 16; lost++ {
				if o := runReceiver(t, radioOf(t, without(packets, 500, 500+lost), SampleRate(1e6))); o.Lost+o.Discontinuities == 0 {
					t.Errorf("a loss of %d does not show: %v", lost, o.Report)
				}
			}
		})
	}
}

func TestVITATimestampsThatChangeMakeNoGapOfEachPacket(t *testing.T) {
	for name, step := range map[string]int64{"another rate": 400, "stopped": 0} {
		packets, samples := stamped(900, 1e6, func(i int, at int64) int64 { return min(at, 300*perPacket) + step*int64(max(i-300, 0)) })
		o := runReceiver(t, radioOf(t, packets))
		if o.err != nil || !bytes.Equal(slices.Concat(o.Payloads()...), samples) || len(o.Formats) != 2 || o.Discontinuities > 1 {
			t.Errorf("%s: %d formats; %v; %v", name, len(o.Formats), o.Report, o.err)
		} else if (o.Format.Rate == pipeline.Rate{}) == (o.Format.Attrs["time_source"] == "arrival") {
			t.Errorf("%s: either the rate or the sensor's time should be given up: %+v", name, o.Format)
		}
	}
}

func TestVITADeferredPacketsAreReleasedWhenTheSenderFallsSilent(t *testing.T) {
	packets, samples := stamped(202, 1e6, lateBy(5000, func(i int) bool { return i >= 200 }))
	var batch []packet.Packet
	for _, p := range packets {
		batch = append(batch, packet.Packet{Data: p}) // in 1970, so the silence since is long
	}
	from := Packets{live: true, open: func(context.Context, *Packets) (packet.Reader, error) { return &fallsSilent{batch: batch}, nil }}
	o := runReceiver(t, VITA49(from, Frames(6), Slots(16)))
	if o.err != nil || !bytes.Equal(slices.Concat(o.Payloads()...), samples) || o.Frames[5].Flags != pipeline.Discontinuity {
		t.Errorf("%d frames; %v; %v", len(o.Frames), o.Report, o.err)
	}
}

// fallsSilent gives one batch, then some empty ones, and then fails.
type fallsSilent struct {
	script
	batch []packet.Packet
	reads int
}

func (s *fallsSilent) Read() (batch []packet.Packet, err error) {
	if s.reads++; s.reads > 3 {
		err = errors.New("the receiver is still waiting")
	}
	batch, s.batch = s.batch, nil
	return batch, err
}
