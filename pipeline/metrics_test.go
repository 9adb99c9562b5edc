package pipeline_test

import (
	"context"
	"math"
	"testing"
	"testing/synctest"
	"time"

	"go.opentelemetry.io/otel/attribute"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
)

// twentyFrames builds a pipeline with no stream. Its frames come 100 ms apart and spend 30 ms in "odd", which drops every
// other one. The rest spend 150 ms in "slow".
func twentyFrames(options ...pipeline.Option) *pipeline.Pipeline {
	p := pipeline.New("offline", options...)
	source := pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
		out, err := env.NewOutput(pipeline.OutputConfig{Format: pipeline.Format{Size: 8}, Slots: 8})
		for i := 0; i < 20 && err == nil; i++ {
			var d pipeline.Draft
			if d, err = out.Claim(ctx); err == nil {
				err = d.Send(8)
			}
			time.Sleep(100 * time.Millisecond)
		}
		return err
	})
	p.From(source).Then(stages.Filter(func(f pipeline.Frame) bool {
		time.Sleep(30 * time.Millisecond)
		return f.Sequence()%2 == 0
	})).Named("odd").To(pipeline.SinkFunc(func(context.Context, pipeline.Frame) error {
		time.Sleep(150 * time.Millisecond)
		return nil
	})).Named("slow")
	return p
}

func within1Percent[T time.Duration | float64](got, want T) bool {
	return math.Abs(float64(got-want)) <= 0.01*float64(want)
}

func TestStatsTimeEveryStageOfAPipelineWithNoStream(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := twentyFrames()
		if s := p.Stats()[2]; s.Name != "slow" || s.Busy != 0 {
			t.Errorf("before the run: %+v", s)
		}
		testenv.NoError(t, p.Run(t.Context())) // it takes 2 s
		time.Sleep(time.Hour)
		source, odd, slow := p.Stats()[0], p.Stats()[1], p.Stats()[2]
		if source.Frames != 10 || odd.Dropped["filtered"] != 10 || !within1Percent(odd.Busy, 0.3) || !within1Percent(odd.PerFrame.P99, 30*time.Millisecond) {
			t.Errorf("got %+v and %+v", source, odd)
		}
		if !within1Percent(slow.Busy, 0.75) || !within1Percent(slow.PerFrame.P50, 150*time.Millisecond) || !within1Percent(slow.Age.P50, 30*time.Millisecond) {
			t.Errorf("got %+v", slow)
		}
	})
}

// stageMetrics returns a stage's values by metric. A histogram gives NAME.count and NAME.sum.
func stageMetrics(t *testing.T, reader sdkmetric.Reader, stage string) map[string]float64 {
	var all metricdata.ResourceMetrics
	testenv.NoError(t, reader.Collect(t.Context(), &all))
	values := map[string]float64{}
	add := func(name string, labels attribute.Set, value float64) {
		if got, _ := labels.Value("stage"); got.AsString() == stage {
			values[name] += value
		}
	}
	for _, m := range all.ScopeMetrics[0].Metrics {
		switch data := m.Data.(type) {
		case metricdata.Sum[float64]:
			for _, p := range data.DataPoints {
				add(m.Name, p.Attributes, p.Value)
			}
		case metricdata.Gauge[float64]:
			for _, p := range data.DataPoints {
				add(m.Name, p.Attributes, p.Value)
			}
		case metricdata.Histogram[float64]:
			for _, p := range data.DataPoints {
				add(m.Name+".count", p.Attributes, float64(p.Count))
				add(m.Name+".sum", p.Attributes, p.Sum)
			}
		}
	}
	return values
}

func TestAProgramsOwnSDKGetsTheTotalsOfEveryRun(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		reader := sdkmetric.NewManualReader()
		provider := sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))
		for runs := 1.0; runs <= 2; runs++ {
			testenv.NoError(t, twentyFrames(pipeline.WithMeterProvider(provider)).Run(t.Context()))
			for stage, want := range map[string]map[string]float64{
				"odd": {"penstock.stage.busy": 0.6 * runs, "penstock.stage.dropped_frames": 10 * runs, "penstock.stage.workers": 1, "penstock.sink.age.count": 0},
				"slow": {"penstock.stage.busy": 1.5 * runs, "penstock.stage.duration.count": 10 * runs, "penstock.stage.duration.sum": 1.5 * runs,
					"penstock.sink.age.count": 10 * runs, "penstock.sink.age.sum": 0.3 * runs},
			} {
				got := stageMetrics(t, reader, stage)
				for name, value := range want {
					if !within1Percent(got[name], value) {
						t.Errorf("after %v runs, %s of %s is %v, not %v", runs, name, stage, got[name], value)
					}
				}
			}
			time.Sleep(time.Minute)
		}
	})
}
