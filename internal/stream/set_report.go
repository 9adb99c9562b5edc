package stream

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/penstock-go/penstock/internal/observe/histogram"
	"github.com/penstock-go/penstock/internal/stream/control"
	"github.com/penstock-go/penstock/internal/stream/status"
)

// maxGoneStreams is how many streams that have gone keep a report of their own.
const maxGoneStreams = 1024

// A SetReport accounts for a set of streams. Its totals cover every stream that the set has had.
type SetReport struct {
	ConsumerReport
	// Streams lists, by name, the present streams and the last 1,024 that have gone.
	Streams []SetStreamReport `json:"streams"`
}

// A SetStreamReport accounts for one stream of a set, over all its producers.
type SetStreamReport struct {
	Stream string `json:"stream"`
	ConsumerReport
	// Failures counts the times that its feed has failed, even if it then recovered.
	Failures int `json:"failures"`
	// Error says how the stream has failed, if it has.
	Error string `json:"error,omitempty"`
}

// A sum adds up consumers. Its State, Policy, Path, Age and Stages are those of the last that was added.
type sum struct {
	report      ConsumerReport
	first, last time.Time
	clockError  uint32
	latency     histogram.Histogram
	phases      [status.Phases]histogram.Histogram
}

func (s *sum) addConsumer(c *Consumer) {
	s.addCounts(c.Report())
	c.released.Lock()
	s.phases[status.Hold].Merge(&c.released.hold)
	c.released.Unlock()
	t := &c.taken
	t.Lock()
	defer t.Unlock()
	var first, last time.Time
	if t.last != 0 {
		first, last = c.origin.Add(t.first), c.origin.Add(t.last)
	}
	s.addTimes(first, last, t.clockError, &t.latency, t.phases[:])
}

func (s *sum) add(other *sum) {
	s.addCounts(other.report)
	s.addTimes(other.first, other.last, other.clockError, &other.latency, other.phases[:])
}

func (s *sum) addCounts(from ConsumerReport) {
	r := &s.report
	r.Offered, r.Frames, r.Bytes = r.Offered+from.Offered, r.Frames+from.Frames, r.Bytes+from.Bytes
	r.Unconfirmed, r.Reconnects, r.PathChanges = r.Unconfirmed+from.Unconfirmed, r.Reconnects+from.Reconnects, r.PathChanges+from.PathChanges
	r.Discontinuities, r.DiscontinuitySeconds = r.Discontinuities+from.Discontinuities, r.DiscontinuitySeconds+from.DiscontinuitySeconds
	if r.Dropped == nil {
		r.Dropped, r.GroupDropped = map[string]uint64{}, map[string]uint64{}
	}
	addCauses(r.Dropped, from.Dropped)
	addCauses(r.GroupDropped, from.GroupDropped)
	r.State, r.Policy = cmp.Or(from.State, r.State), cmp.Or(from.Policy, r.Policy)
	if from.Path != nil {
		r.Path, r.Age, r.Stages = from.Path, from.Age, from.Stages
	}
}

func (s *sum) addTimes(first, last time.Time, clockError uint32, latency *histogram.Histogram, phases []histogram.Histogram) {
	if s.first.IsZero() || !first.IsZero() && first.Before(s.first) {
		s.first = first
	}
	if last.After(s.last) {
		s.last = last
	}
	s.clockError = max(s.clockError, clockError)
	s.latency.Merge(latency)
	for i := range phases {
		s.phases[i].Merge(&phases[i])
	}
}

// finish returns the report. The sum must not be used again.
func (s *sum) finish(group string) ConsumerReport {
	r := s.report
	r.Consumer, r.Group, r.Seconds = control.Self().String(), group, s.last.Sub(s.first).Seconds()
	if group == "" {
		r.GroupDropped = nil
	}
	r.Latency, r.Phases = latencyOf(&s.latency, s.clockError), map[string]Latency{}
	clockErrors := [status.Phases]uint32{status.Transfer: s.clockError}
	for i, name := range status.PhaseNames {
		r.Phases[name] = latencyOf(&s.phases[i], clockErrors[i])
	}
	return r
}

// records holds the counts of a set's streams, in bounded memory.
type records struct {
	byName    map[string]*record
	gone      []string // the oldest first
	forgotten sum
}

type record struct {
	earlier sum
	// newest is kept for a while after it has ended, because a later stage may still drop frames that it holds.
	newest   *Consumer
	err      error
	failures int
	progress progress // of a stream that has gone, in case it returns
}

func (r *record) settle() {
	if r.newest != nil {
		r.earlier.addConsumer(r.newest)
		r.newest = nil
	}
}

// begin starts to count a stream's next consumer. The one before has ended.
func (rs *records) begin(name string, c *Consumer) {
	r := rs.byName[name]
	if r == nil {
		r = &record{}
		rs.byName[name] = r
	} else if r.newest == nil {
		rs.gone = slices.DeleteFunc(rs.gone, func(other string) bool { return other == name })
	}
	r.settle()
	r.newest = c
}

func (rs *records) setError(name string, err error) {
	if r := rs.byName[name]; r != nil {
		r.err = err
	}
}

func (rs *records) countFailure(name string) {
	if r := rs.byName[name]; r != nil {
		r.failures++
	}
}

func (rs *records) progress(name string) progress {
	if r := rs.byName[name]; r != nil {
		return r.progress
	}
	return progress{}
}

// retire notes that a stream has gone.
func (rs *records) retire(name string, p progress) {
	r := rs.byName[name]
	if r == nil || r.newest == nil {
		return
	}
	r.settle()
	r.progress = p
	if rs.gone = append(rs.gone, name); len(rs.gone) > maxGoneStreams {
		rs.forgotten.add(&rs.byName[rs.gone[0]].earlier)
		delete(rs.byName, rs.gone[0])
		rs.gone = slices.Delete(rs.gone, 0, 1)
	}
}

// Report returns the counts so far. It may be called at any time, from any goroutine.
func (s *Set) Report() SetReport {
	s.mu.Lock()
	defer s.mu.Unlock()
	var total sum
	total.add(&s.records.forgotten)
	report := SetReport{Streams: []SetStreamReport{}}
	for _, name := range slices.Sorted(maps.Keys(s.records.byName)) {
		r := s.records.byName[name]
		var one sum
		one.add(&r.earlier)
		if r.newest != nil {
			one.addConsumer(r.newest)
		}
		total.add(&one)
		stream := SetStreamReport{Stream: name, ConsumerReport: one.finish(s.config.Group), Failures: r.failures}
		if r.err != nil {
			stream.Error = r.err.Error()
		}
		report.Streams = append(report.Streams, stream)
	}
	report.ConsumerReport = total.finish(s.config.Group)
	report.State, report.Policy, report.Path, report.Age, report.Stages = s.state, string(s.config.Policy), nil, nil, nil
	report.summarize()
	return report
}

// summarize fills in what cannot be added up: the policy and the path if all the streams agree, and the highest age.
func (r *SetReport) summarize() {
	joined := slices.DeleteFunc(slices.Clone(r.Streams), func(s SetStreamReport) bool { return s.Path == nil })
	if len(joined) == 0 {
		return
	}
	r.Policy, r.Path = joined[0].Policy, new(*joined[0].Path)
	for _, s := range joined {
		if s.Policy != r.Policy {
			r.Policy = "mixed"
		}
		r.Path = commonPath(r.Path, *s.Path)
		if s.Age != nil && (r.Age == nil || s.Age.P50 > r.Age.P50) {
			r.Age = s.Age
		}
	}
}

// commonPath returns nil if a is nil, or if the paths differ in more than their NICs.
func commonPath(a *status.Path, b status.Path) *status.Path {
	switch {
	case a == nil || *a == b:
		return a
	case b.ProducerNIC == "" || a.String() != b.String():
		return nil
	}
	b.ProducerNIC, b.ConsumerNIC, b.Why = "", "", "the streams use several NICs: see the path of each"
	return &b
}
