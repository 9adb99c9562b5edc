package stages_test

import (
	"cmp"
	"context"
	"log/slog"
	"math"
	"math/rand/v2"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
	"github.com/penstock-go/penstock/stages"
)

// A farSensor stands in for a subscription, in a synctest bubble. It captures 500 frames at 25 a second, so frames of
// two such sensors truly match if their sequence numbers are equal.
type farSensor struct {
	format    pipeline.Format
	ahead     time.Duration // its clock, of the true time
	latency   time.Duration // and up to 1 ms more
	host      uint32        // 0 is this one
	hostAhead time.Duration
	// bound is that of the measured offset to its host, and the frames from loose[0] up to loose[1] have looseBound.
	bound, looseBound time.Duration
	loose             [2]int
	frames            int // if not 500
	every             int // if not 0, it sends only each so many frames
	newFormatAt       int
}

func (s farSensor) Produce(ctx context.Context, env *pipeline.Env) error {
	s.format.Size = 1
	out, err := env.NewOutput(pipeline.OutputConfig{Format: s.format, Live: true})
	if err != nil {
		return err
	}
	start, random := time.Now(), rand.New(rand.NewPCG(uint64(s.host), uint64(s.bound)))
	for n := 0; n < cmp.Or(s.frames, 500); n++ {
		if n > 0 && n == s.newFormatAt {
			s.format.Kind = "new"
			if err := out.SetFormat(s.format); err != nil {
				return err
			}
		}
		if n%cmp.Or(s.every, 1) != 0 {
			continue
		}
		captured := start.Add(time.Duration(n) * 40 * time.Millisecond)
		time.Sleep(time.Until(captured.Add(s.latency + time.Duration(random.Int64N(1e6)))))
		d, err := out.Claim(ctx)
		if err != nil {
			return err
		}
		d.SetSequence(uint64(n))
		d.SetCaptured(captured.Add(s.ahead))
		if s.host != 0 {
			bound := s.bound
			if n >= s.loose[0] && n < s.loose[1] {
				bound = s.looseBound
			}
			wrong := time.Duration((2*random.Float64() - 1) * float64(bound))
			if bound == math.MaxUint32 {
				wrong = -s.hostAhead
			}
			d.SetIngested(time.Now().Add(-wrong))
			d.SetArrival(time.Now().UnixNano(), pipeline.ClockSkew{Offset: int64(s.hostAhead + wrong), Error: uint32(bound), Host: s.host}, nil)
		}
		if err := d.Send(1); err != nil {
			return err
		}
	}
	return nil
}

func TestAlignAcrossClocks(t *testing.T) {
	const ms, unknown = time.Millisecond, math.MaxUint32
	on := func(host uint32, ahead, bound time.Duration) farSensor {
		return farSensor{host: host, ahead: ahead, hostAhead: ahead, bound: bound}
	}
	loosely := func(s farSensor, bound time.Duration, from, to int) farSensor {
		s.looseBound, s.loose = bound, [2]int{from, to}
		return s
	}
	device, tai := pipeline.Format{Clock: pipeline.DeviceClock}, pipeline.Format{Clock: pipeline.TAI}
	utc := pipeline.Format{Attrs: map[string]string{"time_source": "sensor"}}
	usual := stages.AlignConfig{Tolerance: 10 * ms}
	for name, c := range map[string]struct {
		lead, other  farSensor
		config       stages.AlignConfig
		missed       int // frames of the leader, at most
		refusal, log string
	}{
		"hosts 100 ms apart":       {lead: on(1, 0, ms), other: on(2, 100*ms, ms), config: usual},
		"this host and another":    {other: on(2, -100*ms, ms), config: usual},
		"one host, measured badly": {lead: on(1, time.Hour, 50*ms), other: on(1, time.Hour, unknown)},
		"hosts that use PTP":       {lead: on(1, 0, 50*ms), other: on(2, 0, 50*ms), config: stages.AlignConfig{Synchronized: true}},
		"sensors that keep UTC":    {lead: farSensor{format: utc, host: 1, hostAhead: 80 * ms}, other: farSensor{format: utc}},
		"both on TAI":              {lead: farSensor{format: tai, host: 1, hostAhead: 80 * ms}, other: farSensor{format: tai, latency: 30 * ms}},
		"TAI and realtime":         {other: farSensor{format: tai, ahead: 32 * time.Second}, config: stages.AlignConfig{Synchronized: true}}, // in 2000
		"a shared device clock":    {lead: farSensor{format: device}, other: farSensor{format: device, latency: 30 * ms}, config: stages.AlignConfig{SharedDeviceClock: true}},

		"a device follows":       {other: farSensor{format: device, ahead: -1e17, host: 2, hostAhead: time.Second, bound: ms}, config: usual, missed: 15},
		"a device leads":         {lead: farSensor{format: device, ahead: 1e17}, config: usual, missed: 15},
		"a file played live":     {other: farSensor{ahead: -time.Hour}, config: usual, missed: 15},
		"two files played live":  {lead: farSensor{ahead: -time.Hour}, other: farSensor{ahead: -time.Hour, latency: 30 * ms}},
		"a slow device leads":    {lead: farSensor{format: device, every: 25}, config: usual, missed: 10},
		"a device ends too soon": {other: farSensor{format: device, frames: 3}, config: usual, missed: 500, log: "could not be measured"},
		"two devices":            {lead: farSensor{format: device, ahead: 1e17}, other: farSensor{format: device}, config: usual, missed: 25},
		"a change of format":     {lead: farSensor{newFormatAt: 250}, other: farSensor{format: device}, config: usual, missed: 15},
		"a stated latency": {
			other: farSensor{format: device, latency: 45 * ms}, missed: 15,
			config: stages.AlignConfig{Tolerance: 10 * ms, Latency: map[string]time.Duration{"other": 45 * ms}},
		},

		"an offset that is unknown at first":   {other: loosely(on(2, 120*ms, ms), unknown, 0, 25), config: usual, missed: 25},
		"a leader's that is unknown at first":  {lead: loosely(on(1, -120*ms, ms), unknown, 0, 25), config: usual, missed: 25},
		"a bound that is loose for 12 seconds": {other: loosely(on(2, 100*ms, ms), 60*ms, 100, 400), config: usual, missed: 300, log: "only to within 60"},
		"a leader's bound that is loose":       {lead: loosely(on(1, 100*ms, ms), 60*ms, 100, 110), config: usual, missed: 10},

		"a bound over the tolerance": {
			lead: on(1, 0, 6*ms), other: on(2, 100*ms, 6*ms), config: usual, missed: 130,
			refusal: "align: the clocks of lead and other can be compared only to within 12",
		},
		"the same in a short run":      {lead: farSensor{frames: 3}, other: farSensor{host: 2, bound: 11 * ms, frames: 3}, config: usual, missed: 3, refusal: "tolerance of 10ms"},
		"an offset that stays unknown": {other: on(2, 120*ms, unknown), config: usual, missed: 130, refusal: "could not be measured"},
		"a clock that is mislabelled":  {other: farSensor{ahead: -30 * time.Second}, config: usual, missed: 500, log: "no frame of an input has matched"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var log strings.Builder
				p, sent, missed := pipeline.New("test", pipeline.WithLogger(slog.New(slog.NewTextHandler(&log, nil)))), 0, 0
				c.config.Deadline = 100 * ms
				p.Join(stages.Align(c.config), p.From(c.lead).Named("lead"), p.From(c.other).Named("other")).To(pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
					if sent++; !f.Part("other").Present {
						missed++
					} else if other := f.Items()[1]; other.Sequence != f.Sequence() || other.Offset.Abs() > c.config.Tolerance {
						t.Errorf("frame %d is paired with frame %d, at %s", f.Sequence(), other.Sequence, other.Offset)
					}
					return nil
				}))
				if err := p.Run(t.Context()); c.refusal != "" {
					if refused(t, err, c.refusal); missed != sent {
						t.Errorf("%d frames were paired", sent-missed)
					}
				} else if err != nil || sent != 500/cmp.Or(c.lead.every, 1) {
					t.Errorf("%d frames: %v", sent, err)
				}
				if dropped := p.Dropped(); missed > c.missed || c.other.looseBound != 0 && dropped["clock_uncertain"] != uint64(c.missed) {
					t.Errorf("%d frames have no match, and the drops are %v", missed, dropped)
				}
				if got := log.String(); !strings.Contains(got, c.log) || c.log == "" && got != "" {
					t.Errorf("the log is %q", got)
				}
			})
		})
	}
}

func TestAlignRefusesWhatItCannotCompare(t *testing.T) {
	join := func(c stages.AlignConfig, clocks ...pipeline.Clock) error {
		var sources []pipeline.Source
		for _, clock := range clocks {
			sources = append(sources, pipelinetest.Feed(pipeline.Format{Clock: clock}, []byte{1}))
		}
		_, err := pipelinetest.Join(t.Context(), stages.Align(c), sources...)
		return err
	}
	refused(t, join(stages.AlignConfig{}, pipeline.Realtime, pipeline.DeviceClock), "feed#2 is timed by its device's own clock and is not live")
	refused(t, join(stages.AlignConfig{}, pipeline.DeviceClock, pipeline.TAI), "feed is timed by its device's own clock and is not live")
	refused(t, join(stages.AlignConfig{}, pipeline.DeviceClock, pipeline.DeviceClock), "SharedDeviceClock")
	refused(t, join(stages.AlignConfig{}, pipeline.TAI), "from 2 to 8 inputs")
	refused(t, join(stages.AlignConfig{Tolerance: -1}, pipeline.TAI, pipeline.TAI), "negative")
	refused(t, join(stages.AlignConfig{Latency: map[string]time.Duration{"cam": 1}}, pipeline.TAI, pipeline.TAI), `"cam", which is not the name of an input`)
	testenv.NoError(t, join(stages.AlignConfig{SharedDeviceClock: true}, pipeline.DeviceClock, pipeline.DeviceClock))
}

func TestRecordingsInUTCAndTAIAlignByDate(t *testing.T) {
	const in2020 = 1_600_000_000_000
	utc, tai := recordingAt(in2020, in2020+37_000), recordingAt(in2020, in2020+37_000)
	tai.Format.Clock = pipeline.TAI
	if got, _ := alignAll(t, stages.AlignConfig{}, nil, utc, tai); got != "0+1 1+-" {
		t.Errorf("got %s", got)
	}
}
