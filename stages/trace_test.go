package stages_test

import (
	"context"
	"runtime"
	"testing"
	"time"

	sdktrace "go.opentelemetry.io/otel/sdk/trace"

	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
)

// Tracing is on, but no frame is sampled. The copy is still timed by CUDA events.
func TestUntracedFramesDoNotAllocate(t *testing.T) {
	if testenv.Race {
		t.Skip("the race detector makes pools drop what they hold")
	}
	defer func(rate int) { runtime.MemProfileRate = rate }(runtime.MemProfileRate)
	runtime.MemProfileRate = 1
	checkProfileWorks(t)
	cudatest.Install(t)
	s := newSite(t)
	start := func(build func(*pipeline.Pipeline)) {
		s.start(build, pipeline.WithTracerProvider(sdktrace.NewTracerProvider(sdktrace.WithSampler(sdktrace.NeverSample()))), pipeline.WithTraceRate(1e-6))
	}
	subscriber := proctest.Subscribe(t, s.nc, "s", stages.Slots(64))
	start(func(p *pipeline.Pipeline) {
		p.From(subscriber).Then(stages.ToGPU(0)).To(pipeline.SinkFunc(func(context.Context, pipeline.Frame) error { return nil }))
	})
	start(func(p *pipeline.Pipeline) {
		p.From(stages.Pattern(stages.PatternConfig{FrameBytes: 256, Slots: 64})).To(proctest.Publish(t, s.nc, "s"))
	})
	after := func(n uint64) (map[string]int64, uint64) {
		proctest.Eventually(t, "frames", func() bool { time.Sleep(50 * time.Millisecond); return subscriber.Report().Frames >= n })
		return ownAllocations(), subscriber.Report().Frames
	}
	before, first := after(10_000)
	began := time.Now()
	now, last := after(first + 100_000)
	seconds := time.Since(began).Seconds() + 1
	for function, n := range now {
		// One frame in 128 is timed, so even those must not allocate. The slowest frames of each second are
		// offered to the sampler, which allocates.
		allowed := float64(last-first)/500 + 100*seconds
		if n -= before[function]; float64(n) > allowed {
			t.Errorf("%s allocated %d times in %d frames", function, n, last-first)
		}
	}
}
