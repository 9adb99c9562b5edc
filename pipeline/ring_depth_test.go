//go:build linux

package pipeline_test

import (
	"context"
	"sync"
	"testing"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
)

func TestOnlyASourceAtFullSpeedGetsADeeperRing(t *testing.T) {
	device := cudatest.Install(t).Device(t).Memory() // it has 4 GiB
	type setup struct {
		pipeline.OutputConfig
		budget int
		pace   float64
		sink   pipeline.Sink
	}
	for _, c := range []struct {
		name   string
		change func(*setup)
		want   int
	}{
		{"1 MiB", func(*setup) {}, 32},
		{"4K, within 128 MiB", func(s *setup) { s.Format.Size = 3840 * 2160 * 3 / 2 }, 10},
		{"small frames", func(s *setup) { s.Format.Size = 64 << 10 }, 256},
		{"host memory", func(s *setup) { s.Memory = gpu.Host }, 16},
		{"live", func(s *setup) { s.Live = true }, 16},
		{"slow", func(s *setup) { s.Slow = true }, 16},
		{"with a rate", func(s *setup) { s.Format.Rate = pipeline.Rate{Num: 30, Den: 1} }, 16},
		{"paced", func(s *setup) { s.pace = 30 }, 16},
		{"with a budget", func(s *setup) { s.budget = 1 << 30 }, 16},
		{"not published", func(s *setup) {
			s.sink = pipeline.SinkFunc(func(context.Context, pipeline.Frame) error { return nil })
		}, 16},
	} {
		s := setup{OutputConfig: pipeline.OutputConfig{Format: pipeline.Format{Size: 1 << 20}, Memory: device}}
		s.sink = lender(func(pipeline.Input) pipeline.Handler {
			return func(context.Context, pipeline.Frame) error { return nil }
		})
		c.change(&s)
		p := pipeline.New("test", pipeline.WithMemoryBudget(s.budget))
		source := p.From(pipeline.SourceFunc(func(_ context.Context, env *pipeline.Env) error {
			out, err := env.NewOutput(s.OutputConfig)
			if err == nil && out.Slots() != c.want {
				t.Errorf("%s: %d slots, want %d", c.name, out.Slots(), c.want)
			}
			return err
		}))
		if s.pace > 0 {
			source.Pace(s.pace)
		}
		source.To(s.sink)
		testenv.NoError(t, p.Run(t.Context()))
	}
}

// The usual ring of 32 MiB fits beside the model, but one of 128 MiB would not.
func TestAGPUThatIsNearlyFullGetsNoDeeperRing(t *testing.T) {
	mock := cudatest.Install(t)
	device := mock.Device(t).Memory()
	mock.Model.Bytes = 100 << 20 // what another process has left
	p := pipeline.New("test")
	p.From(pipeline.SourceFunc(func(_ context.Context, env *pipeline.Env) error {
		out, err := env.NewOutput(pipeline.OutputConfig{Format: pipeline.Format{Size: 4 << 20}, Memory: device})
		if err == nil && out.Slots() != 8 {
			t.Errorf("%d slots, want 8", out.Slots())
		}
		return err
	})).To(lender(func(pipeline.Input) pipeline.Handler {
		return func(context.Context, pipeline.Frame) error { return nil }
	}))
	testenv.NoError(t, p.Run(t.Context()))
}

func TestOnlyFourStagesOfAProcessGetDeeperRings(t *testing.T) {
	device := cudatest.Install(t).Device(t).Memory()
	for range 2 { // the second round finds that the first has given its share back
		const sources = 6
		p, depths := pipeline.New("test"), make(chan int, sources)
		var opened sync.WaitGroup
		opened.Add(sources)
		for range sources {
			p.From(pipeline.SourceFunc(func(_ context.Context, env *pipeline.Env) error {
				out, err := env.NewOutput(pipeline.OutputConfig{Format: pipeline.Format{Size: 1 << 20}, Memory: device})
				if err == nil {
					depths <- out.Slots()
				}
				opened.Done()
				opened.Wait()
				return err
			})).To(lender(func(pipeline.Input) pipeline.Handler {
				return func(context.Context, pipeline.Frame) error { return nil }
			}))
		}
		testenv.NoError(t, p.Run(t.Context()))
		got := map[int]int{}
		for range sources {
			got[<-depths]++
		}
		if got[32] != 4 || got[16] != 2 {
			t.Errorf("the rings by depth are %v", got)
		}
	}
}
