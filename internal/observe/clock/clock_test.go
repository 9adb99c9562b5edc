package clock

import (
	"math"
	"math/rand/v2"
	"testing"
	"time"
)

const start = int64(1.8e18)

// A peer's clock is ahead by an offset that drifts.
type peer struct {
	offset int64
	drift  float64
}

func (p peer) ahead(now int64) int64 { return p.offset + int64(p.drift*float64(now-start)) }

// trip makes a round trip whose two directions take the given times.
func (p peer) trip(e *Estimator, now, out, back int64) *Estimate {
	return e.Add(now, now+out+p.ahead(now+out), now+out+back)
}

func TestTheTruthIsWithinTheBound(t *testing.T) {
	for seed := range uint64(40) {
		r := rand.New(rand.NewPCG(seed, 0))
		p := peer{r.Int64N(2e13) - 1e13, (r.Float64() - 0.5) * 1000e-6}
		out, back := r.Int64N(200e3), r.Int64N(5e3) // very unequal
		var e Estimator
		var last *Estimate
		now := start
		for range 200 {
			queued := int64(r.ExpFloat64() * math.Pow(10, 3+4*r.Float64()))
			last = p.trip(&e, now, out+queued*r.Int64N(2), back+queued*r.Int64N(2))
			now = last.At + 1 + 250e6*r.Int64N(2)
			if s := last.Skew(now); math.Abs(float64(s.Offset-p.ahead(now))) > float64(s.Error) {
				t.Fatalf("seed %d: %+v, but the clock is %d ahead", seed, s, p.ahead(now))
			}
		}
		if limit := float64(out+back)/2 + 50e3; last.Error > limit || math.Abs(last.Drift-p.drift) > 20e-6 {
			t.Errorf("seed %d: %+v, for a drift of %g and an error of at most %g", seed, last, p.drift, limit)
		}
	}
}

func TestAStepOfEitherClockIsFollowedAtOnce(t *testing.T) {
	for _, step := range [][2]time.Duration{{5 * time.Second, 0}, {-time.Millisecond, 0}, {time.Hour, -time.Hour}} {
		var e Estimator
		p, now := peer{}, start
		for range 50 {
			now = p.trip(&e, now, 20e3, 20e3).At + 250e6
		}
		p.offset, now = int64(step[0]), now+int64(step[1])
		if s := p.trip(&e, now, 20e3, 20e3).Skew(now + 40e3); math.Abs(float64(s.Offset-p.offset)) > float64(s.Error) || s.Error > 21e3 {
			t.Errorf("after %v: %+v", step, s)
		}
	}
}

func TestWhatIsUnknownStaysSo(t *testing.T) {
	var e Estimator
	unknown := e.Add(start, start, start-1).Skew(start)
	if unknown.Error != Unknown || unknown.Then(Skew{1, 2, 0}).Error != Unknown || (Skew{1, 2, 7}).Then(Skew{3, 4, 8}) != (Skew{4, 6, 8}) {
		t.Errorf("got %+v", unknown)
	}
}

func FuzzPongs(f *testing.F) {
	f.Add(Pong(Ping(start), math.MinInt64), Pong(Ping(start), math.MaxInt64))
	f.Fuzz(func(t *testing.T, a, b []byte) {
		var e Estimator
		for i, message := range [][]byte{a, b, a} {
			if left, stamp, ok := ParsePong(message); ok {
				if got := e.Add(left, stamp, start+int64(i)*1e9); got != nil && !(got.Error > 0 && math.Abs(got.Drift) <= maxDrift) {
					t.Errorf("got %+v", got)
				}
			}
		}
	})
}
