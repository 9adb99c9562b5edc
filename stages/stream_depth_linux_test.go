package stages_test

import (
	"context"
	"maps"
	"testing"
	"time"

	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/stream/control"
	"github.com/penstock-go/penstock/internal/stream/status"
	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
)

// Frames of 1 MiB usually get 16 slots. The depths are read as `penstock ls` reads them, and checked against the memory that
// the consumer's stage is given.
func TestOnlyALosslessLocalStreamAtFullSpeedGetsDeeperRings(t *testing.T) {
	const size = 1 << 20
	type options = []stages.SubscribeOption
	memory, s := cudatest.Install(t).Device(t).Memory(), newSite(t)
	for _, c := range []struct {
		name               string
		pace               float64
		slots              int
		publish            []stages.PublishOption
		subscribe          options
		producer, consumer int
	}{
		{name: "default", producer: 32, consumer: 32},
		{name: "paced", pace: 30, producer: 16, consumer: 16},
		{name: "paced-and-deep", pace: 30, slots: 40, producer: 40, consumer: 16},
		{name: "shallow", slots: 20, producer: 20, consumer: 20},
		{name: "lossy", subscribe: options{stages.Drop()}, producer: 32, consumer: 16},
		{name: "group", subscribe: options{stages.Group("g")}, producer: 32, consumer: 16},
		{name: "tcp-consumer", subscribe: options{stages.OverLink("tcp")}, producer: 32, consumer: 16},
		{name: "tcp-producer", publish: []stages.PublishOption{stages.OverLink("tcp")}, producer: 16, consumer: 16},
	} {
		publisher := proctest.Publish(t, s.nc, c.name, c.publish...)
		producer := s.start(func(p *pipeline.Pipeline) {
			source := p.From(pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
				_, err := env.NewOutput(pipeline.OutputConfig{Format: pipeline.Format{Size: size}, Memory: memory, Slots: c.slots})
				<-ctx.Done()
				return err
			}))
			if c.pace > 0 {
				source.Pace(c.pace)
			}
			source.To(publisher)
		})
		_, consumer := s.subscribe(c.name, append(c.subscribe, stages.OnGPU(0)), ringOf(func(in pipeline.Input) {
			if got := in.Buffer.Len() / size; got != c.consumer {
				t.Errorf("%s: the consumer's ring takes %d MiB, want %d", c.name, got, c.consumer)
			}
		}))
		got := map[string]int{}
		proctest.Eventually(t, "both ends", func() bool {
			ends, _ := status.Ask(t.Context(), control.Stream{Conn: s.nc, Name: c.name}, status.Query{}, 20*time.Millisecond)
			for _, e := range ends {
				if e.State == "streaming" {
					got[e.Role] = e.Slots
				}
			}
			return len(got) == 2
		})
		if want := map[string]int{"producer": c.producer, "consumer": c.consumer}; !maps.Equal(got, want) {
			t.Errorf("%s: the depths are %v, want %v", c.name, got, want)
		}
		producer.Drain()
		producer.succeeds()
		consumer.succeeds()
	}
}

// ringOf is a sink that shows its input to a function.
type ringOf func(pipeline.Input)

func (f ringOf) OpenSink(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	f(env.Inputs()[0])
	return func(context.Context, pipeline.Frame) error { return nil }, nil
}
