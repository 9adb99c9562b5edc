package stream

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/penstock-go/penstock/internal/observe/histogram"
	"github.com/penstock-go/penstock/internal/observe/metrics"
	"github.com/penstock-go/penstock/internal/stream/control"
	"github.com/penstock-go/penstock/internal/stream/status"
	"github.com/penstock-go/penstock/pipeline"
)

const (
	// maxSideStages limits how many stages that are not on its own path an end lists.
	maxSideStages = 16
	// maxStageError limits the text of a stage's error, which may hold a stack trace.
	maxStageError = 300
)

// A stageView is the stages that one end reports. Those are the stages on its path, and as side stages the branches
// that leave that path and the stages that are on no end's path. So each stage is in some end's status, but a slow
// stage of one stream is not blamed on the pipeline's other streams.
type stageView struct {
	shared *stageMonitor
	own    *pipeline.Node
	path   []*pipeline.Node // before Publish, or after Subscribe
	near   map[*pipeline.Node]relation
}

type relation int

const (
	unrelated relation = iota
	onPath             // or the end itself
	onBranch           // it takes frames from the path, so it can hold the end's stream up
)

// A stageMonitor keeps the recent times of a pipeline's stages. The pipeline's ends share it, so a stage costs the same
// however many streams pass through it.
type stageMonitor struct {
	pipeline *pipeline.Pipeline
	ends     int // under the lock of stageMonitors

	mu      sync.Mutex             // taken before the pipeline's own
	paths   map[*pipeline.Node]int // how many running ends have the stage on their path
	windows map[*pipeline.Node]*stageWindow
	ticked  time.Time
	now     stageReading
	scratch histogram.Histogram
}

// A stageWindow holds two readings that were taken windowSeconds apart. Recent figures are measured from the older.
type stageWindow struct{ older, newer stageReading }

type stageReading struct {
	at    time.Time
	times pipeline.Times
	stats pipeline.Stats
}

func (r *stageReading) read(n *pipeline.Node) {
	r.at, r.stats = time.Now(), n.Stats()
	n.ReadTimes(&r.times)
}

// stageMonitors holds the monitor of each pipeline that has a running end.
var stageMonitors = struct {
	sync.Mutex
	of map[*pipeline.Pipeline]*stageMonitor
}{of: map[*pipeline.Pipeline]*stageMonitor{}}

// viewStages returns the view of the end at a node. The view can still be read after its close.
func viewStages(own *pipeline.Node) *stageView {
	v := &stageView{own: own, path: slices.Concat(own.Upstream(), own.Downstream()), near: map[*pipeline.Node]relation{}}
	for _, n := range own.Upstream() {
		if n.IsSource() {
			for _, branch := range n.Downstream() {
				v.near[branch] = onBranch
			}
		}
	}
	for _, n := range append(slices.Clip(v.path), own) {
		v.near[n] = onPath
	}

	stageMonitors.Lock()
	p := own.Pipeline()
	if stageMonitors.of[p] == nil {
		stageMonitors.of[p] = &stageMonitor{pipeline: p, paths: map[*pipeline.Node]int{}}
	}
	v.shared = stageMonitors.of[p]
	v.shared.ends++
	stageMonitors.Unlock()
	v.countPath(1)
	v.shared.tick()
	return v
}

func (v *stageView) close() {
	v.countPath(-1)
	stageMonitors.Lock()
	defer stageMonitors.Unlock()
	if v.shared.ends--; v.shared.ends == 0 {
		delete(stageMonitors.of, v.shared.pipeline)
	}
}

func (v *stageView) countPath(change int) {
	m := v.shared
	m.mu.Lock()
	defer m.mu.Unlock()
	for n, r := range v.near {
		if r == onPath {
			m.paths[n] += change
		}
	}
	if change < 0 {
		maps.DeleteFunc(m.paths, func(_ *pipeline.Node, ends int) bool { return ends == 0 })
	}
}

// tick moves the windows on. Every end calls it each second, and only the first call of that second does anything.
func (m *stageMonitor) tick() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if time.Since(m.ticked) < 900*time.Millisecond {
		return
	}
	m.ticked = time.Now()
	windows := make(map[*pipeline.Node]*stageWindow, len(m.windows))
	for _, n := range m.pipeline.Nodes() {
		w := m.window(n)
		windows[n] = w
		switch m.now.read(n); {
		case m.now.times.PerFrame.Count() == 0: // the wait for the first frame must not lower the stage's load
			w.older.at, w.newer.at = m.now.at, m.now.at
		case m.now.at.Sub(w.newer.at) >= windowSeconds*time.Second:
			w.older, w.newer, m.now = w.newer, m.now, w.older
		}
	}
	m.windows = windows
}

// window returns a stage's window, which starts now if it has none yet. The caller holds the lock.
func (m *stageMonitor) window(n *pipeline.Node) *stageWindow {
	if w := m.windows[n]; w != nil {
		return w
	}
	w := &stageWindow{}
	w.older.read(n)
	w.newer.read(n)
	return w
}

// sideStages returns the stages that the end reports besides its path.
func (v *stageView) sideStages() []*pipeline.Node {
	m := v.shared
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.DeleteFunc(m.pipeline.Nodes(), func(n *pipeline.Node) bool {
		return v.near[n] == onPath || v.near[n] == unrelated && m.paths[n] > 0
	})
}

// listStages describes the path, and then the side stages. If there are too many, it keeps the most urgent.
func listStages[T any](v *stageView, describe func(n *pipeline.Node, side bool) T, urgency func(*T) float64) (stages []T) {
	if v == nil {
		return nil
	}
	for _, n := range v.path {
		stages = append(stages, describe(n, false))
	}
	for _, n := range v.sideStages() {
		stages = append(stages, describe(n, true))
	}
	if side := stages[len(v.path):]; len(side) > maxSideStages {
		slices.SortStableFunc(side, func(a, b T) int { return cmp.Compare(urgency(&b), urgency(&a)) })
		return stages[:len(v.path)+maxSideStages]
	}
	return stages
}

// urgency puts a failed stage first, then the busiest. A source is busy while it waits for its sensor, so it comes last.
func urgency(failure string, source bool, busy float64) float64 {
	switch {
	case failure != "":
		return 2
	case source:
		return -1
	}
	return busy
}

func errorText(err error) string {
	if err == nil {
		return ""
	}
	return control.Printable(err.Error(), maxStageError)
}

// status gives the stages' recent figures. The view may be nil.
func (v *stageView) status(q status.Query) []status.Stage {
	describe := func(n *pipeline.Node, side bool) status.Stage { return v.shared.status(n, side, q) }
	return listStages(v, describe, func(s *status.Stage) float64 { return urgency(s.Error, s.Source, s.Busy) })
}

func (m *stageMonitor) status(n *pipeline.Node, side bool, q status.Query) status.Stage {
	m.mu.Lock()
	defer m.mu.Unlock()
	older := &m.window(n).older
	m.now.read(n)
	now, then := &m.now.times, &older.times
	elapsed := max(m.now.at.Sub(older.at).Seconds(), 1e-3)
	load := func(d time.Duration) float64 { return min(d.Seconds()/elapsed/float64(max(now.Workers, 1)), 1) }
	s := status.Stage{
		Name: n.Name(), Source: n.IsSource(), Sink: n.IsSink(), Side: side, GPU: now.GPU, Workers: now.Workers,
		Quantiles: quantilesSince(&m.scratch, &now.PerFrame, &then.PerFrame),
		Busy:      load(now.Busy - then.Busy), Blocked: load(now.Blocked - then.Blocked),
		BusySeconds: now.Busy.Seconds(), BlockedSeconds: now.Blocked.Seconds(),
		Dropped: m.now.stats.Dropped, Error: errorText(m.now.stats.Err),
	}
	if now.Age.Count() > then.Age.Count() {
		s.Age = new(quantilesSince(&m.scratch, &now.Age, &then.Age))
	}
	for cause, count := range s.Dropped {
		if status.IsLoss(cause) {
			s.Lost += float64(count-older.stats.Dropped[cause]) / elapsed
		}
	}
	if q.Histograms {
		s.Histograms = map[string]metrics.Histogram{"duration": metrics.HistogramOf(&now.PerFrame), "age": metrics.HistogramOf(&now.Age)}
	}
	return s
}

// report gives the stages' figures for the whole run. The view may be nil.
func (v *stageView) report() []StageReport {
	return listStages(v, stageReport, func(s *StageReport) float64 { return urgency(s.Error, s.Source, s.Busy) })
}

func stageReport(n *pipeline.Node, side bool) StageReport {
	s := n.Summary()
	times := func(q pipeline.Quantiles) Times { return Times{micros(q.P50), micros(q.P99), micros(q.Max)} }
	r := StageReport{
		Name: s.Name, Source: n.IsSource(), Sink: n.IsSink(), Side: side, Workers: s.Workers,
		Time: times(s.PerFrame), Busy: s.Busy, Blocked: s.Blocked, Dropped: s.Dropped, Error: errorText(s.Err),
	}
	if s.Age.Max > 0 {
		r.Age = new(times(s.Age))
	}
	return r
}
