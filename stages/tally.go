package stages

import (
	"cmp"
	"slices"
	"sync"
	"time"

	"github.com/penstock-go/penstock/internal/clock"
	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/histogram"
	"github.com/penstock-go/penstock/internal/status"
	"github.com/penstock-go/penstock/pipeline"
)

// A tally times the frames that the next stage has taken up.
type tally struct {
	sync.Mutex
	bytes       uint64
	first, last time.Time
	clockError  uint32 // the largest of any frame
	latency     histogram.Histogram
	phases      [status.Hold]histogram.Histogram
}

// taken times a frame as the next stage takes it up.
func (in *inlet) taken(f pipeline.Frame) {
	s, at := in.sub, time.Now()
	j := &in.slots[f.Data().Offset()/in.Layout.Stride].journey
	j.at[status.Hold], j.taken = at.UnixNano(), max(at.Sub(s.started), 1)
	t := &s.taken
	t.Lock()
	if t.latency.Count() == 0 {
		t.first = at
	}
	t.bytes, t.last, t.clockError = t.bytes+uint64(j.size), at, max(t.clockError, j.skew.Error)
	t.latency.Add(time.Duration(j.at[status.Hold] - j.at[0]))
	for i := range t.phases {
		t.phases[i].Add(j.phase(i))
	}
	t.Unlock()
}

// summarize refreshes, now and then, the times that credits tell the producer. The caller holds the lock.
func (in *inlet) summarize(now time.Duration) {
	if now-in.summarized < flow.Heartbeat {
		return
	}
	in.summarized = now
	t, summary := &in.sub.taken, &in.sub.flow.Summary
	t.Lock()
	defer t.Unlock()
	summary.Elapsed, summary.ClockError = t.last.Sub(t.first), t.clockError
	summary.P50, summary.P99, summary.Max = t.latency.Quantile(0.5), t.latency.Quantile(0.99), t.latency.Max()
}

// addTimes completes a report with what has been timed.
func (s *Subscriber) addTimes(r *ConsumerReport) {
	r.Phases = map[string]Latency{}
	s.mu.Lock()
	r.Phases[status.PhaseNames[status.Hold]] = latencyOf(&s.released.hold, 0)
	s.mu.Unlock()
	t := &s.taken
	t.Lock()
	defer t.Unlock()
	r.Frames, r.Bytes, r.Seconds = t.latency.Count(), t.bytes, t.last.Sub(t.first).Seconds()
	r.Latency = latencyOf(&t.latency, t.clockError)
	for i := range t.phases {
		r.Phases[status.PhaseNames[i]] = latencyOf(&t.phases[i], 0)
	}
	r.Phases[status.PhaseNames[status.Transfer]] = latencyOf(&t.phases[status.Transfer], t.clockError)
}

const (
	slowASecond = 8  // frames that may get a trace for being slow
	slowListed  = 10 // the slowest of the last slowFor
	slowFor     = time.Minute
)

// releases times the frames whose slots have come back. It is under the Subscriber's lock.
type releases struct {
	hold      histogram.Histogram
	slow      []journey     // the slowest of this second
	floor     time.Duration // the quickest of those, once there are enough
	slowest   []journey
	exemplars [status.Phases + 1][len(status.Bounds) + 1]exemplar // the last is latency's

	starved      time.Duration
	starvedSince time.Duration // 0 unless there is no slot to grant
}

type exemplar struct {
	time  time.Duration
	at    int64
	trace [16]byte
	span  [8]byte
}

// freed is told of each slot that comes free, and so of the end of the journey that was in it.
func (r *releases) freed(now time.Duration, j *journey) {
	if r.starvedSince != 0 {
		r.starved, r.starvedSince = r.starved+max(now-r.starvedSince, 0), 0
	}
	if j.taken == 0 {
		return
	}
	held := max(now-j.taken, 0)
	j.at[status.Phases], j.taken = j.at[status.Hold]+int64(held), 0
	if r.hold.Add(held); j.trace.IsValid() {
		r.exemplify(j)
	}
	if len(r.slow) < slowASecond || j.total() > r.floor {
		r.slow = keepSlowest(r.slow, j, slowASecond)
		r.floor = r.slow[len(r.slow)-1].total()
	}
}

// keepSlowest puts a journey into a list of at most n, which has the slowest first.
func keepSlowest(list []journey, j *journey, n int) []journey {
	i := len(list)
	for i > 0 && list[i-1].total() < j.total() {
		i--
	}
	if i >= n {
		return list
	}
	return slices.Insert(list[:min(len(list), n-1)], i, *j)
}

func (r *releases) exemplify(j *journey) {
	for i := range r.exemplars {
		d := time.Duration(j.at[status.Hold] - j.at[0])
		if i < status.Phases {
			d = j.phase(i)
		}
		bucket, _ := slices.BinarySearch(status.Bounds[:], d.Seconds())
		r.exemplars[i][bucket] = exemplar{d, j.at[status.Phases], j.trace, j.span}
	}
}

// reviewSlow ends a second. Its slowest frame gets a trace if it has none, and so do the next few if
// they took more than twice the usual time.
func (s *Subscriber) reviewSlow(now int64, usual time.Duration) {
	var space [slowASecond]journey
	r, recorder := &s.released, s.monitor.stage.Recorder
	s.mu.Lock()
	slow := append(space[:0], r.slow...)
	r.slow = r.slow[:0]
	s.mu.Unlock()
	for i := range slow {
		j := &slow[i]
		if i > 0 && j.total() <= 2*usual {
			slow = slow[:i]
			break
		}
		if !j.trace.IsValid() && recorder.Rebuilds() {
			if t := j.rebuild(recorder, "slow", status.Phases); t != nil {
				t.ReleaseAt(j.at[status.Phases])
			}
		}
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	r.slowest = slices.DeleteFunc(r.slowest, func(j journey) bool { return time.Duration(now-j.at[status.Phases]).Abs() > slowFor })
	for i := range slow {
		if slow[i].trace.IsValid() {
			r.exemplify(&slow[i])
		}
	}
	if len(slow) > 0 { // one a second, or one stall would fill the list
		r.slowest = append(r.slowest, slow[0])
	}
}

// listSlowest is called with the lock held.
func (r *releases) listSlowest(now int64) (frames []status.Frame) {
	for _, j := range r.slowest {
		f := status.Frame{Sequence: j.sequence, Age: time.Duration(now - j.at[status.Phases]).Seconds(), Total: micros(j.total())}
		for i := range f.Phases {
			f.Phases[i] = micros(j.phase(i))
		}
		if j.trace.IsValid() {
			f.Trace = j.trace.String()
		}
		frames = append(frames, f)
	}
	slices.SortFunc(frames, func(a, b status.Frame) int { return cmp.Compare(b.Total, a.Total) })
	return frames[:min(len(frames), slowListed)]
}

// status returns nil while the skew has no bound.
func (p *producerClock) status(now int64) *status.Clock {
	skew := p.skew(now)
	if skew.Error == clock.Unknown {
		return nil
	}
	c := &status.Clock{Offset: micros(time.Duration(skew.Offset)), Error: micros(time.Duration(skew.Error))}
	if e := p.estimate.Load(); e != nil {
		c.Drift = e.Drift * 1e6
	}
	return c
}
