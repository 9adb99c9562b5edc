package clock

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

const ms = int64(time.Millisecond)

// A sensor simulates a device and the way from it. Its least latency is 0, so Add should return the true capture time.
type sensor struct {
	*rand.Rand
	Device
	period       int64
	offset       int64   // of its clock
	drift, swing float64 // swing is how far the drift wanders each way, in ten minutes
	jitter       func(*rand.Rand) float64
	burst        int64 // it sends this many frames at a time

	n, now, stalledUntil, arrived int64
}

var jitters = map[string]func(*rand.Rand) float64{
	"none":        func(*rand.Rand) float64 { return 0 },
	"exponential": func(r *rand.Rand) float64 { return r.ExpFloat64() * 1e6 },
	"uniform":     func(r *rand.Rand) float64 { return r.Float64() * 10e6 },
	"two queues":  func(r *rand.Rand) float64 { return (r.ExpFloat64() + r.ExpFloat64()) * 0.3e6 },
	"heavy tail":  func(r *rand.Rand) float64 { return min(50e3*(math.Pow(1-r.Float64(), -1.2)-1), 500e6) },
}

func newSensor(seed uint64, jitter string) *sensor {
	r := rand.New(rand.NewPCG(seed, 2))
	return &sensor{
		Rand: r, period: []int64{5, 20, 33, 100}[r.IntN(4)] * ms, offset: r.Int64N(2e18) - start, jitter: jitters[jitter],
		drift: (r.Float64() - 0.5) * 1000e-6, swing: r.Float64() * 5e-6, burst: []int64{1, 1, 4}[r.IntN(3)], now: start,
	}
}

// frame returns the true error of the next frame's time, and its bound, which is math.MaxInt64 if there is none.
func (s *sensor) frame() (wrong, bound time.Duration) {
	s.n, s.now = s.n+1, s.now+s.period
	elapsed := float64(s.now - start)
	stamp := s.now + s.offset + int64(s.drift*elapsed+s.swing*600e9/(2*math.Pi)*math.Sin(2*math.Pi*elapsed/600e9))
	if s.arrived += 10e3; (s.n-1)%s.burst == 0 {
		s.arrived = max(s.now+(s.burst-1)*s.period+int64(s.jitter(s.Rand)), s.stalledUntil, s.arrived)
	}
	at, bound, bounded := s.Add(stamp-stamp%11111, s.arrived) // RTP's clock ticks every 11 µs
	if !bounded {
		bound = math.MaxInt64
	}
	return time.Duration(at - s.now).Abs(), bound
}

// run checks each frame for that long, and returns the median bound.
func (s *sensor) run(t *testing.T, seed uint64, d time.Duration) time.Duration {
	t.Helper()
	var bounds []time.Duration
	for end := s.now + int64(d); s.now < end; {
		wrong, bound := s.frame()
		if wrong > bound {
			t.Fatalf("seed %d: frame %d is wrong by %s, but its bound is %s", seed, s.n, wrong, bound)
		}
		bounds = append(bounds, bound)
	}
	slices.Sort(bounds)
	return bounds[len(bounds)/2]
}

func TestADevicesTrueTimeIsWithinTheBound(t *testing.T) {
	for jitter, limit := range map[string]int64{"none": 500, "exponential": 6000, "uniform": 30000, "two queues": 4000, "heavy tail": 1500} {
		t.Run(jitter, func(t *testing.T) {
			for seed := range uint64(30) {
				s := newSensor(seed, jitter)
				s.stalledUntil = start + s.Int64N(2)*s.Int64N(2000*ms) // it may begin with a backlog
				for range 6 {
					s.run(t, seed, 5*time.Second)
					s.stalledUntil = s.now + s.Int64N(3000*ms)
				}
				if median := s.run(t, seed, 30*time.Second); median.Microseconds() > limit {
					t.Errorf("seed %d: the median bound is %s", seed, median)
				}
			}
		})
	}
}

func TestFramesThatWereHeldUpKeepTheirTimes(t *testing.T) {
	for seed := range uint64(20) {
		s := newSensor(seed, "heavy tail")
		s.run(t, seed, 20*time.Second)
		s.stalledUntil = s.now + 900*ms
		if median := s.run(t, seed, 900*time.Millisecond); median > 3*time.Millisecond {
			t.Errorf("seed %d: the median bound is %s", seed, median)
		}
	}
}

func TestADevicesClockIsFollowedThroughSteps(t *testing.T) {
	for name, c := range map[string]struct {
		step   func(*sensor)
		unseen int64 // bursts that may be wrong, as they look like frames that were held up
	}{
		"a 32-bit counter wraps": {step: func(s *sensor) { s.offset -= 1 << 32 * 11111 }},
		"set forward":            {step: func(s *sensor) { s.offset += 1000 * ms }},
		"set back":               {step: func(s *sensor) { s.offset -= s.period + 1 + ms }},
		"paused for long":        {step: func(s *sensor) { s.now, s.offset = s.now+2000*ms, s.offset-2000*ms }},
		"paused briefly":         {step: func(s *sensor) { s.now, s.offset = s.now+50*ms, s.offset-50*ms }, unseen: lowest},
		"paused, and says so":    {step: func(s *sensor) { s.now, s.offset = s.now+50*ms, s.offset-50*ms; s.Doubt() }},
		"silent for an hour":     {step: func(s *sensor) { s.now += 3600_000 * ms }},
		"NTP begins to slew": {step: func(s *sensor) {
			change := math.Copysign(500e-6, -s.drift)
			s.drift, s.offset = s.drift+change, s.offset-int64(change*float64(s.now-start))
		}, unseen: 4 * lowest},
	} {
		t.Run(name, func(t *testing.T) {
			for seed := range uint64(12) {
				s := newSensor(seed, "two queues")
				s.run(t, seed, 20*time.Second)
				for s.n%s.burst != 0 {
					s.frame()
				}
				c.step(s)
				for range c.unseen * s.burst {
					s.frame()
				}
				s.run(t, seed, 10*time.Second)
				if median := s.run(t, seed, 20*time.Second); median > 8*time.Millisecond {
					t.Errorf("seed %d: the median bound is still %s", seed, median)
				}
			}
		})
	}
}

func TestAFileThatIsReadFastGetsNoBound(t *testing.T) {
	for _, speed := range []float64{1.1, 2, 1000} {
		var d Device
		for n := range int64(1000) {
			if _, bound, bounded := d.Add(n*33*ms, start+int64(float64(n*33*ms)/speed)); bounded {
				t.Fatalf("at %v times its pace, frame %d has the bound %s", speed, n, bound)
			}
		}
	}
}
