package video

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
)

// rotation is how much memory a benchmark's frames go round, so that no cache holds them.
const rotation = 1 << 30

func allocate(b *testing.B, d *gpu.Device) gpu.Span {
	buffer := testenv.Must(d.Memory().Alloc(rotation))
	b.Cleanup(func() { _ = buffer.Free() })
	return buffer.Span()
}

// slot returns the i-th frame of a rotation.
func slot(all gpu.Span, size, i int) gpu.Span {
	l := testenv.Must(gpuring.NewLayout(1, size))
	at := i % (all.Len() / l.Stride) * l.Stride
	return all.Slice(at, at+size)
}

// seconds times n pieces of work on a stream, after a warm-up, and returns the time of one.
func seconds(b *testing.B, stream *gpu.Stream, n int, enqueue func(i int) error) float64 {
	var start time.Time
	for _, count := range []int{8, n} {
		start = time.Now()
		for i := range count {
			testenv.NoError(b, enqueue(i))
		}
		testenv.NoError(b, stream.Sync(context.Background()))
	}
	return time.Since(start).Seconds() / float64(n)
}

// A benchOwner is a stagekit.Owner that frees its resources at the end of a benchmark.
type benchOwner struct {
	b      *testing.B
	stream *gpu.Stream
}

func (o benchOwner) Stream(*gpu.Device) (*gpu.Stream, error) { return o.stream, nil }
func (o benchOwner) Defer(free func() error)                 { o.b.Cleanup(func() { testenv.NoError(o.b, free()) }) }

// BenchmarkGPUConvert sets the bytes that the kernel reads and writes against those of a GPU-to-GPU
// copy of 1 GiB, the fastest that the memory goes. 4K to a float16 tensor of the same size must reach 60%.
func BenchmarkGPUConvert(b *testing.B) {
	device := cudatest.Real(b)
	stream := testenv.Must(device.NewStream())
	defer stream.Close()
	src, dst := allocate(b, device), allocate(b, device)
	random := gpu.WrapBytes(noise(rotation/64, 1)).Span()
	for i := range 64 {
		testenv.NoError(b, gpu.Copy(slot(src, random.Len(), i), random))
	}
	copyRate := 2 * rotation / seconds(b, stream, 20, func(int) error { return stream.Copy(dst, src) })

	run := func(name string, element pipeline.Type, w, h int) {
		b.Run(fmt.Sprintf("%s/%s/%dx%d", name, element, w, h), func(b *testing.B) {
			s := rgbStage{element: element, width: w, height: h}
			if element == pipeline.Uint8 {
				s.element = "" // packed RGB
			}
			p, format, err := s.plan(testenv.Must(ParseLayout("3840x2160:" + name)))
			testenv.NoError(b, err)
			launch := testenv.Must(p.loadKernel(benchOwner{b, stream}, device))
			each := seconds(b, stream, b.N, func(i int) error { return launch(slot(dst, format.Size, i), slot(src, p.size, i)) })
			rate := float64(p.size+format.Size) / each
			b.ReportMetric(each*1e9, "ns/op")
			b.ReportMetric(rate/1e9, "GB/s")
			b.ReportMetric(copyRate/1e9, "copy-GB/s")
			b.ReportMetric(100*rate/copyRate, "%-of-copy")
			if b.N >= 100 && element == pipeline.Float16 && w == 3840 && rate < 0.6*copyRate {
				b.Errorf("%.0f GB/s is under 60%% of the copy rate, %.0f GB/s", rate/1e9, copyRate/1e9)
			}
		})
	}
	for _, name := range []string{"yuv420p", "nv12", "p010", "uyvy", "v210", "uyvp", "yuv422p10", "rgb24"} {
		run(name, pipeline.Float16, 3840, 2160)
		run(name, pipeline.Float16, 1920, 1080)
		run(name, pipeline.Float16, 640, 360)
	}
	run("nv12", pipeline.Float32, 3840, 2160)
	run("nv12", pipeline.Uint8, 3840, 2160)
}

// BenchmarkGPUStage is the whole stage in a pipeline, with its ring, events and sink.
func BenchmarkGPUStage(b *testing.B) {
	memory := cudatest.Real(b).Memory()
	format := testenv.Must(testenv.Must(ParseLayout("3840x2160:nv12")).Format())
	p := pipeline.New("bench")
	p.From(pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
		out, err := env.NewOutput(pipeline.OutputConfig{Format: format, Memory: memory, Slots: 32})
		b.ResetTimer()
		for i := 0; i < b.N && err == nil; i++ {
			var d pipeline.Draft
			if d, err = out.Claim(ctx); err == nil {
				err = d.Send(format.Size)
			}
		}
		if err == nil {
			err = out.Flush(ctx)
		}
		b.StopTimer()
		return err
	})).Then(Tensor(pipeline.Float16)).To(discard)
	b.SetBytes(int64(format.Size + 3840*2160*3*2))
	b.ReportAllocs()
	testenv.NoError(b, p.Run(context.Background()))
}

func BenchmarkHostConvert(b *testing.B) {
	l := testenv.Must(ParseLayout("1920x1080:nv12"))
	for name, p := range map[string]*plan{"rgb24": newPlan(l, 1920, 1080, toPacked), "float16/640x360": newPlan(l, 640, 360, toHalf)} {
		b.Run(name, func(b *testing.B) {
			c, src, dst := newConverter(p), noise(p.size, 1), make([]byte, 1920*1080*3)
			b.ReportAllocs()
			for b.Loop() {
				c.convert(dst, src)
			}
		})
	}
}
