package radar

import (
	"context"
	"fmt"
	"testing"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
)

// benchmarkSizes are those that lab/bench-radar gives to CuPy.
func benchmarkSizes() []Profile {
	return []Profile{sized(128, 3, 4, 256), sized(256, 4, 4, 1024), sized(512, 4, 4, 2048)}
}

// benchmark times finished frames at the end of a whole pipeline, whose source has that many slots.
func benchmark(b *testing.B, m gpu.Memory, format pipeline.Format, frame []byte, depth int, processors ...pipeline.Processor) {
	const warm = 20
	p := pipeline.New("bench")
	node := p.From(repeat(m, format, frame, depth))
	for _, processor := range processors {
		node = node.Then(processor)
	}
	frames := 0
	node.To(pipeline.SinkFunc(func(context.Context, pipeline.Frame) error {
		if frames++; frames == warm {
			b.ResetTimer()
		} else if frames == warm+b.N {
			b.StopTimer()
			p.Drain()
		}
		return nil
	}))
	b.SetBytes(int64(len(frame)))
	b.ReportAllocs()
	testenv.NoError(b, p.Run(b.Context()))
}

func benchmarkRadar(b *testing.B, m gpu.Memory, sizes []Profile, depth int, processors ...pipeline.Processor) {
	for _, p := range sizes {
		raw := testenv.Must(pipelinetest.Run(b.Context(), Pattern(NewScene(p), Frames(1), Slots(1))))
		b.Run(fmt.Sprintf("%dx%dx%d", p.Loops, p.antennas(), p.Samples), func(b *testing.B) {
			benchmark(b, m, raw.Format, raw.Frames[0].Data, depth, processors...)
		})
	}
}

func BenchmarkGPURangeDoppler(b *testing.B) {
	benchmarkRadar(b, cudatest.Real(b).Memory(), benchmarkSizes(), 8, RangeDoppler())
}

// With one slot, no frame starts until the one before has finished.
func BenchmarkGPURangeDopplerSingly(b *testing.B) {
	benchmarkRadar(b, cudatest.Real(b).Memory(), benchmarkSizes(), 1, RangeDoppler())
}

func BenchmarkGPUDetections(b *testing.B) {
	benchmarkRadar(b, cudatest.Real(b).Memory(), benchmarkSizes(), 8, RangeDoppler(RemoveClutter()), CFAR(1e-6))
}

func BenchmarkGPUSpectrum(b *testing.B) {
	format := testenv.Must(IQ{Type: pipeline.ComplexInt16, Samples: 1 << 18}.Format())
	benchmark(b, cudatest.Real(b).Memory(), format, make([]byte, format.Size), 8, Spectrum(0))
}

func BenchmarkHostDetections(b *testing.B) {
	benchmarkRadar(b, gpu.Host, []Profile{DefaultProfile(), benchmarkSizes()[0]}, 8, RangeDoppler(), CFAR(1e-6))
}
