package telemetry

import (
	"context"
	"encoding/hex"
	"fmt"
	"time"

	"go.opentelemetry.io/otel/sdk/instrumentation"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	"go.opentelemetry.io/otel/sdk/resource"

	"github.com/penstock-go/penstock/internal/observe/metrics"
)

var lostSpans = metrics.Metric{Kind: metrics.Counter, Name: "penstock.lost_spans", Unit: "{span}", Description: "Spans that never reached the collector."}

func (t *Telemetry) startMetrics(e exporter, res *resource.Resource) error {
	options := []sdkmetric.Option{sdkmetric.WithResource(res)}
	if t.listen != "" {
		reader, err := t.servePrometheus()
		if err != nil {
			return err
		}
		options = append(options, sdkmetric.WithReader(reader))
	}
	if e != none {
		reader, err := e.newMetricReader(context.Background(), t)
		if err != nil {
			return fmt.Errorf("export metrics: %w", err)
		}
		options = append(options, sdkmetric.WithReader(reader))
	}
	provider := sdkmetric.NewMeterProvider(options...)
	t.meters.MeterProvider, t.stops = provider, append(t.stops, provider.Shutdown)
	return nil
}

// A producer hands the SDK finished metrics. Unlike an instrument, it can pass on whole histograms with their
// exemplars, and has no limit on the number of series.
type producer struct{ t *Telemetry }

func (p producer) Produce(context.Context) ([]metricdata.ScopeMetrics, error) {
	t := p.t
	snapshot := t.meters.Registry.Collect()
	if t.observing.Load() {
		t.hardware.addTo(snapshot)
		if t.spans != nil {
			snapshot.Add(&lostSpans, float64(t.spans.lost.Load()+t.meters.Registry.LostSpans.Load()), nil)
		}
	}
	byMetric := map[*metrics.Metric][]metrics.Series{}
	for _, s := range snapshot {
		byMetric[s.Metric] = append(byMetric[s.Metric], s)
	}
	scope, now := metricdata.ScopeMetrics{Scope: instrumentation.Scope{Name: metrics.Scope}}, time.Now()
	for m, series := range byMetric {
		scope.Metrics = append(scope.Metrics, metricdata.Metrics{
			Name: m.Name, Unit: m.Unit, Description: m.Description, Data: aggregate(m.Kind, series, t.started, now),
		})
	}
	return []metricdata.ScopeMetrics{scope}, nil
}

func aggregate(kind metrics.Kind, series []metrics.Series, start, now time.Time) metricdata.Aggregation {
	if kind == metrics.Durations {
		all := metricdata.Histogram[float64]{Temporality: metricdata.CumulativeTemporality}
		for _, s := range series {
			h := s.Histogram
			all.DataPoints = append(all.DataPoints, metricdata.HistogramDataPoint[float64]{
				Attributes: s.Labels, StartTime: start, Time: now,
				Bounds: metrics.Bounds[:], BucketCounts: h.Counts[:], Count: h.Count(), Sum: h.Sum, Exemplars: exemplarsOf(h, now),
			})
		}
		return all
	}
	points := make([]metricdata.DataPoint[float64], len(series))
	for i, s := range series {
		points[i] = metricdata.DataPoint[float64]{Attributes: s.Labels, StartTime: start, Time: now, Value: s.Value}
	}
	if kind == metrics.Gauge {
		return metricdata.Gauge[float64]{DataPoints: points}
	}
	return metricdata.Sum[float64]{DataPoints: points, Temporality: metricdata.CumulativeTemporality, IsMonotonic: true}
}

func exemplarsOf(h *metrics.Histogram, now time.Time) (exemplars []metricdata.Exemplar[float64]) {
	for _, x := range h.Exemplars {
		trace, _ := hex.DecodeString(x.Trace)
		span, _ := hex.DecodeString(x.Span)
		if len(trace) == 16 && len(span) == 8 {
			at := now.Add(-time.Duration(x.Age * float64(time.Second)))
			exemplars = append(exemplars, metricdata.Exemplar[float64]{Time: at, Value: x.Seconds, TraceID: trace, SpanID: span})
		}
	}
	return exemplars
}
