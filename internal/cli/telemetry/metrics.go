package telemetry

import (
	"context"
	"encoding/hex"
	"fmt"
	"maps"
	"slices"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/sdk/instrumentation"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

	"github.com/penstock-go/penstock/internal/stream/control"
	"github.com/penstock-go/penstock/internal/stream/status"
	"github.com/penstock-go/penstock/pipeline"
)

type metric struct{ name, unit, description string }

var (
	frames     = metric{"penstock.frames", "{frame}", "Frames that reached Publish, or that a consumer received and did not drop."}
	payload    = metric{"penstock.payload", "By", "The bytes in those frames."}
	dropped    = metric{"penstock.dropped_frames", "{frame}", "Frames dropped, by cause. A consumer counts those that its producer skipped for it, and a group those that no member could take."}
	slots      = metric{"penstock.ring.slots", "{slot}", "The number of slots in the ring."}
	usedSlots  = metric{"penstock.ring.used_slots", "{slot}", "Slots whose frames wait to be sent, or that the consumer's stages hold."}
	consumers  = metric{"penstock.consumers", "{consumer}", "The number of consumers that the producer has."}
	starved    = metric{"penstock.starved", "s", "Time for which the consumer had no free slot to grant."}
	reconnects = metric{"penstock.reconnects", "{connection}", "Reconnections after a link broke."}
	zeroCopy   = metric{"penstock.zero_copy", "", "1 if the consumer's path is zero-copy, else 0."}
	latency    = metric{"penstock.latency", "s", "Time from capture until the stage after Subscribe starts on the frame."}
	phase      = metric{"penstock.phase", "s", "The time that frames spend in each phase."}
	busy       = metric{"penstock.stage.busy", "s", "Time that a stage spent working, excluding waits for a free slot."}
	offset     = metric{"penstock.clock.offset", "s", "How far the producer's clock is ahead of the consumer's."}
	clockError = metric{"penstock.clock.error", "s", "The error bound of the clock offset."}
	lostSpans  = metric{"penstock.lost_spans", "{span}", "Spans that never reached the collector."}
)

// initialCauses are exported even while they are zero. Otherwise a rate query would miss their first drops.
var initialCauses = map[string][]string{
	status.Producer: {"no_consumer", pipeline.SourceOverrun, "incomplete"},
	status.Consumer: {"no_credit", "link_busy", "link_down", "superseded", pipeline.SourceOverrun, "incomplete"},
}

var initialGroupCauses = []string{"no_credit", "link_busy", "link_down"}

// Produce implements the SDK's Producer. It computes the metrics from running totals at each collection, so they cost
// nothing on the hot path.
func (t *Telemetry) Produce(context.Context) ([]metricdata.ScopeMetrics, error) {
	b := &builder{start: t.started, now: time.Now(), index: map[metric]int{}}
	var lost uint64
	for _, e := range t.Ends() {
		labels := []attribute.KeyValue{
			attribute.String("stream", e.Stream), attribute.String("role", control.Printable(e.Role, 16)),
			attribute.String("host", control.Printable(e.Process.Host, 64)),
		}
		lost += e.SpansLost
		if t.Remote {
			labels = append(labels, attribute.Int("pid", e.Process.PID), attribute.String("end", fmt.Sprintf("%016x", uint64(e.ID))))
		}
		b.addEnd(&e, slices.Clip(labels))
	}
	if t.spans != nil {
		b.count(lostSpans, float64(lost+t.spans.lost.Load()))
	}
	if !t.Remote {
		t.hardware.addTo(b)
	}
	return []metricdata.ScopeMetrics{{Scope: instrumentation.Scope{Name: "github.com/penstock-go/penstock"}, Metrics: b.metrics}}, nil
}

func (b *builder) countDrops(byCause map[string]uint64, initial []string, labels []attribute.KeyValue) {
	causes := append(slices.Collect(maps.Keys(byCause)), initial...)
	slices.Sort(causes)
	for _, cause := range slices.Compact(causes) {
		b.count(dropped, float64(byCause[cause]), append(slices.Clip(labels), attribute.String("cause", control.Printable(cause, 100)))...)
	}
}

func (b *builder) addEnd(e *status.End, labels []attribute.KeyValue) {
	with := func(key, value string) []attribute.KeyValue {
		return append(labels, attribute.String(key, control.Printable(value, 100)))
	}
	b.count(frames, float64(e.Frames), labels...)
	b.count(payload, float64(e.Bytes), labels...)
	b.countDrops(e.Dropped, initialCauses[e.Role], labels)
	b.gauge(slots, float64(e.Slots), labels...)
	b.gauge(usedSlots, float64(e.SlotsUsed), labels...)
	for _, s := range e.Stages {
		b.count(busy, s.BusySeconds, with("stage", s.Name)...)
	}
	if e.Role == status.Producer {
		b.gauge(consumers, float64(len(e.Peers)), labels...)
		for _, g := range e.Groups {
			b.countDrops(g.Dropped, initialGroupCauses, append(labels, attribute.String("group", control.Printable(g.Name, 200))))
		}
		return
	}
	b.count(starved, e.Starved, labels...)
	b.count(reconnects, float64(e.Reconnects), labels...)
	if e.Path != nil {
		b.gauge(zeroCopy, map[bool]float64{true: 1}[e.Path.ZeroCopy], with("link", e.Path.Link)...)
	}
	if e.Clock != nil {
		b.gauge(offset, e.Clock.Offset/1e6, labels...)
		b.gauge(clockError, e.Clock.Error/1e6, labels...)
	}
	b.histogram(latency, e.Histograms["latency"], labels...)
	for _, name := range status.PhaseNames {
		b.histogram(phase, e.Histograms[name], with("phase", name)...)
	}
}

// A builder groups data points by metric.
type builder struct {
	start, now time.Time
	metrics    []metricdata.Metrics
	index      map[metric]int
}

// updateData calls f to modify a metric's data, which starts as the zero T.
func updateData[T metricdata.Aggregation](b *builder, m metric, f func(*T)) {
	i, ok := b.index[m]
	if !ok {
		i, b.index[m] = len(b.metrics), len(b.metrics)
		b.metrics = append(b.metrics, metricdata.Metrics{Name: m.name, Unit: m.unit, Description: m.description})
	}
	data, _ := b.metrics[i].Data.(T)
	f(&data)
	b.metrics[i].Data = data
}

func (b *builder) point(value float64, labels []attribute.KeyValue) metricdata.DataPoint[float64] {
	return metricdata.DataPoint[float64]{Attributes: attribute.NewSet(slices.Clone(labels)...), StartTime: b.start, Time: b.now, Value: value}
}

func (b *builder) count(m metric, value float64, labels ...attribute.KeyValue) {
	updateData(b, m, func(s *metricdata.Sum[float64]) {
		s.Temporality, s.IsMonotonic = metricdata.CumulativeTemporality, true
		s.DataPoints = append(s.DataPoints, b.point(max(value, 0), labels))
	})
}

func (b *builder) gauge(m metric, value float64, labels ...attribute.KeyValue) {
	updateData(b, m, func(g *metricdata.Gauge[float64]) { g.DataPoints = append(g.DataPoints, b.point(value, labels)) })
}

func (b *builder) histogram(m metric, h status.Histogram, labels ...attribute.KeyValue) {
	p := metricdata.HistogramDataPoint[float64]{
		Attributes: b.point(0, labels).Attributes, StartTime: b.start, Time: b.now, Bounds: status.Bounds[:], BucketCounts: h.Counts[:], Sum: h.Sum,
	}
	for _, n := range h.Counts {
		p.Count += n
	}
	for _, x := range h.Exemplars {
		trace, _ := hex.DecodeString(x.Trace)
		span, _ := hex.DecodeString(x.Span)
		if len(trace) == 16 && len(span) == 8 {
			at := b.now.Add(-time.Duration(x.Age * float64(time.Second)))
			p.Exemplars = append(p.Exemplars, metricdata.Exemplar[float64]{Time: at, Value: x.Seconds, TraceID: trace, SpanID: span})
		}
	}
	updateData(b, m, func(all *metricdata.Histogram[float64]) {
		all.Temporality, all.DataPoints = metricdata.CumulativeTemporality, append(all.DataPoints, p)
	})
}
