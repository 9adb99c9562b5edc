package pipeline_test

import (
	"context"
	"math"
	"math/rand/v2"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/penstock-go/penstock/internal/observe/clock"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
)

// A clockedSensor sends 200 frames at 50 a second. Each truly arrives from 5 to 6 ms after its capture.
type clockedSensor struct {
	clock    pipeline.Clock
	recorded bool
	ahead    time.Duration // its clock, of this host's
	// It is on a host whose clock is hostAhead, which is measured to within hostError.
	hostAhead, hostError time.Duration
	// From frame 100 it is in a new epoch, with its clock this much further ahead.
	restart time.Duration
}

const sensorPeriod, sensorLatency = 20 * time.Millisecond, 5 * time.Millisecond

func (s clockedSensor) produce(ctx context.Context, env *pipeline.Env, start time.Time) error {
	out, err := env.NewOutput(pipeline.OutputConfig{Format: pipeline.Format{Size: 1, Clock: s.clock}, Live: !s.recorded})
	random := rand.New(rand.NewPCG(1, 2))
	for n := 0; n < 200 && err == nil; n++ {
		captured := start.Add(time.Duration(n) * sensorPeriod)
		time.Sleep(time.Until(captured.Add(sensorLatency + time.Duration(random.Int64N(1e6)))))
		d := testenv.Must(out.Claim(ctx))
		d.SetID(pipeline.ID{Epoch: 1, Sequence: uint64(n)})
		if n >= 100 && s.restart != 0 {
			captured = captured.Add(s.restart)
			d.SetID(pipeline.ID{Epoch: 2, Sequence: uint64(n)})
		}
		d.SetCaptured(captured.Add(s.ahead))
		if s.hostAhead != 0 {
			wrong := time.Duration((2*random.Float64() - 1) * float64(s.hostError))
			d.SetIngested(time.Now().Add(-wrong))
			d.SetArrival(time.Now().UnixNano(), pipeline.ClockSkew{Offset: int64(s.hostAhead + wrong), Error: uint32(s.hostError), Host: 7}, nil)
		}
		err = d.Send(1)
	}
	return err
}

func TestCaptureTimesAreConvertedWithinTheirBounds(t *testing.T) {
	const ms, s = time.Millisecond, time.Second
	stated, synchronized := pipeline.ClockConfig{Latency: sensorLatency}, clock.Kernel{Synchronized: true, Error: 2 * ms}
	for name, c := range map[string]struct {
		sensor clockedSensor
		config pipeline.ClockConfig
		kernel clock.Kernel
		// The result should be late by this much, with a last bound from least to most, and so many frames should have no bound.
		late, least, most time.Duration
		unbounded         int
	}{
		"this host":               {},
		"another host":            {sensor: clockedSensor{ahead: 100 * ms, hostAhead: 100 * ms, hostError: ms}, least: ms, most: 2 * ms},
		"a host a day behind":     {sensor: clockedSensor{ahead: -86400 * s, hostAhead: -86400 * s, hostError: ms}, least: ms, most: 2 * ms},
		"an unmeasured host":      {sensor: clockedSensor{ahead: s, hostAhead: s, hostError: math.MaxUint32}, most: pipeline.NoBound, unbounded: 200},
		"hosts that use PTP":      {sensor: clockedSensor{hostAhead: 1, hostError: ms}, config: pipeline.ClockConfig{Synchronized: true}},
		"a remote recording":      {sensor: clockedSensor{recorded: true, ahead: -3600 * s, hostAhead: s, hostError: ms}, late: -3600 * s},
		"a recording in TAI":      {sensor: clockedSensor{recorded: true, clock: pipeline.TAI, ahead: -3563 * s}, kernel: clock.Kernel{TAI: 38 * s}, late: -3600 * s},
		"TAI by the table":        {sensor: clockedSensor{clock: pipeline.TAI, ahead: 37 * s}, kernel: synchronized, least: 2 * ms, most: 2 * ms},
		"TAI by the kernel":       {sensor: clockedSensor{clock: pipeline.TAI, ahead: 38 * s}, kernel: clock.Kernel{TAI: 38 * s, Synchronized: true}},
		"TAI on trust":            {sensor: clockedSensor{clock: pipeline.TAI, ahead: 37 * s}, config: pipeline.ClockConfig{Synchronized: true}},
		"TAI on a wrong host":     {sensor: clockedSensor{clock: pipeline.TAI, ahead: 36 * s}, config: stated, most: ms, unbounded: 13},
		"UTC that is called TAI":  {sensor: clockedSensor{clock: pipeline.TAI}, kernel: synchronized, config: stated, most: ms, unbounded: 13},
		"TAI from the future":     {sensor: clockedSensor{clock: pipeline.TAI, ahead: 38 * s}, kernel: synchronized, config: stated, most: ms, unbounded: 13},
		"a device":                {sensor: clockedSensor{clock: pipeline.DeviceClock, ahead: -1e18}, config: stated, most: ms, unbounded: 13},
		"an unstated latency":     {sensor: clockedSensor{clock: pipeline.DeviceClock}, late: sensorLatency, most: ms, unbounded: 13},
		"a recording played live": {sensor: clockedSensor{ahead: -3600 * s}, late: sensorLatency, most: ms, unbounded: 13},
		"a device that restarts":  {sensor: clockedSensor{clock: pipeline.DeviceClock, restart: -10 * ms}, config: stated, most: 2 * ms, unbounded: 26},
		"a device on another host": {
			sensor: clockedSensor{clock: pipeline.DeviceClock, hostAhead: 5 * s, hostError: 3 * ms}, config: stated, least: 3 * ms, most: 4 * ms, unbounded: 13,
		},
	} {
		t.Run(name, func(t *testing.T) {
			defer func(read func() clock.Kernel) { clock.ReadKernel = read }(clock.ReadKernel)
			clock.ReadKernel = func() clock.Kernel { return c.kernel }
			synctest.Test(t, func(t *testing.T) {
				time.Sleep(time.Until(time.Date(2025, 1, 1, 0, 0, 0, 0, time.UTC))) // when TAI was 37 s ahead
				p, start := pipeline.New("test"), time.Now()
				converter := testenv.Must(pipeline.NewClockConverter(pipeline.Input{Format: pipeline.Format{Clock: c.sensor.clock}, Live: !c.sensor.recorded}, c.config))
				last, unbounded := time.Duration(-1), 0
				p.From(pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error { return c.sensor.produce(ctx, env, start) })).
					To(pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
						at, bound := converter.Convert(f)
						if wrong := at.Sub(start) - time.Duration(f.Sequence())*sensorPeriod - c.late; wrong.Abs() > bound {
							t.Errorf("frame %d is wrong by %s, but its bound is %s", f.Sequence(), wrong, bound)
						}
						if last = bound; bound == pipeline.NoBound {
							unbounded++
						}
						return nil
					}))
				testenv.NoError(t, p.Run(t.Context()))
				if last < c.least || last > c.most || unbounded != c.unbounded {
					t.Errorf("the last bound is %s, and %d frames have none", last, unbounded)
				}
			})
		})
	}
}

func TestAClockConverterRefusesWhatItCannotConvert(t *testing.T) {
	for want, c := range map[string]struct {
		clock   pipeline.Clock
		latency time.Duration
	}{
		"cam is timed by its device's own clock and is not live": {clock: pipeline.DeviceClock},
		`the clock "sundial"`:           {clock: "sundial"},
		"cannot be negative":            {pipeline.TAI, -1},
		"on the realtime clock already": {latency: 1},
	} {
		_, err := pipeline.NewClockConverter(pipeline.Input{From: "cam", Format: pipeline.Format{Clock: c.clock}}, pipeline.ClockConfig{Latency: c.latency})
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}
