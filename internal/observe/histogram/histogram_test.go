package histogram

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

func TestQuantilesAreWithinOnePercent(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	var h Histogram
	all := []time.Duration{math.MinInt64, math.MaxInt64, 0}
	for range 5000 {
		all = append(all, time.Duration(random.NormFloat64()*math.Exp(30*random.Float64())))
	}
	for _, d := range all {
		h.Add(d)
	}
	slices.Sort(all)
	for q := 0.01; q < 1; q += 0.01 {
		got, want := float64(h.Quantile(q)), float64(all[int(math.Ceil(q*float64(len(all))))-1])
		if math.Abs(got-want) > math.Abs(want)/100 {
			t.Errorf("quantile %.2f = %v, want %v", q, got, want)
		}
	}
	if h.Max() != math.MaxInt64 || h.Count() != uint64(len(all)) {
		t.Errorf("max %v of %d", h.Max(), h.Count())
	}
}

func TestADifferenceHoldsOnlyWhatIsNew(t *testing.T) {
	var h, earlier, recent Histogram
	recent.Add(time.Hour) // what it held before must not stay
	for range 100 {
		h.Add(time.Microsecond)
	}
	earlier.Set(&h)
	h.Add(-time.Second)
	h.Add(time.Millisecond)
	h.Add(time.Millisecond)
	recent.SetDifference(&h, &earlier)
	if got := recent.Quantile(0.5); recent.Count() != 3 || (got-time.Millisecond).Abs() > 10*time.Microsecond || recent.Seconds() != -0.998 {
		t.Errorf("%d durations, of %g s in all, with a median of %v", recent.Count(), recent.Seconds(), got)
	}
	var counts [3]uint64
	if h.Regroup([]float64{1e-5, 1e-4}, counts[:]); counts != [3]uint64{101, 0, 2} {
		t.Errorf("regrouped as %v", counts)
	}
}
