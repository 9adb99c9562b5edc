package radar

import (
	"context"
	"encoding/binary"
	"math"
	"math/cmplx"
	"os"
	"runtime"
	"strings"
	"testing"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
)

func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Fatalf("got the error %v, want one with %q", err, part)
		}
	}
}

// everywhere runs a test in host memory, on the mock GPU and on the real one.
func everywhere(t *testing.T, test func(*testing.T, gpu.Memory)) {
	t.Run("host", func(t *testing.T) { test(t, gpu.Host) })
	t.Run("mock", func(t *testing.T) { test(t, installMock(t).Memory()) })
	t.Run("GPU", func(t *testing.T) { test(t, cudatest.Real(t).Memory()) })
}

func feed(m gpu.Memory, format pipeline.Format, payloads ...[]byte) *pipelinetest.Source {
	in := pipelinetest.Feed(format, payloads...)
	in.Memory, in.Slots = m, 2
	return in
}

func run(t *testing.T, source pipeline.Source, processors ...pipeline.Processor) *pipelinetest.Recording {
	t.Helper()
	out, err := pipelinetest.Run(t.Context(), source, processors...)
	testenv.NoError(t, err)
	return out
}

func into(t *testing.T, source pipeline.Source, sink pipeline.Sink) {
	t.Helper()
	testenv.NoError(t, pipelinetest.Into(t.Context(), source, sink))
}

// chain is one source after another, so that later stages are opened again.
func chain(sources ...pipeline.Source) pipeline.Source {
	return pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
		for _, s := range sources {
			if err := s.Produce(ctx, env); err != nil {
				return err
			}
		}
		return nil
	})
}

func floats(data []byte) []float64 {
	values := make([]float64, len(data)/4)
	for i := range values {
		values[i] = float64(math.Float32frombits(binary.LittleEndian.Uint32(data[4*i:])))
	}
	return values
}

func pack(values any) []byte { return testenv.Must(binary.Append(nil, binary.LittleEndian, values)) }

// wantClose compares to within 1e-5 of the peak, which is the stated tolerance.
func wantClose(t *testing.T, got, want []float64) {
	t.Helper()
	if len(got) != len(want) {
		t.Fatalf("got %d values, want %d", len(got), len(want))
	}
	var peak float64
	for _, v := range want {
		peak = max(peak, v)
	}
	for i := range want {
		if !(math.Abs(got[i]-want[i]) <= 1e-5*peak) {
			t.Fatalf("value %d is %g, want %g (the peak is %g)", i, got[i], want[i], peak)
		}
	}
}

// dft is the definition.
func dft(x []complex128) []complex128 {
	out := make([]complex128, len(x))
	for k := range out {
		for n, v := range x {
			out[k] += v * cmplx.Rect(1, -2*math.Pi*float64(k*n%len(x))/float64(len(x)))
		}
	}
	return out
}

func hann(i, n int) complex128 {
	if n <= 2 {
		return 1
	}
	return complex(math.Pow(math.Sin(math.Pi*float64(i)/float64(n-1)), 2), 0)
}

func realFrame(t *testing.T) (Profile, []byte) {
	return testenv.Must(LoadProfile(testenv.Sample(t, "radar/openradar-frame.cfg"))), testenv.Must(os.ReadFile(testenv.Sample(t, "radar/openradar-frame.bin")))
}

func sized(loops, chirps, receivers, samples int) Profile {
	p := DefaultProfile()
	p.Loops, p.Chirps, p.Receivers, p.Samples = loops, chirps, receivers, samples
	return p
}

// wantNoAllocation counts the heap's allocations while a warm pipeline passes frames to a sink, if there is one.
func wantNoAllocation(t *testing.T, source pipeline.Source, sink pipeline.Sink, processors ...pipeline.Processor) {
	t.Helper()
	if testenv.Race {
		t.Skip("the race detector allocates")
	}
	const warm, counted = 300, 1000
	p := pipeline.New("test")
	node := p.From(source)
	for _, processor := range processors {
		node = node.Then(processor)
	}
	if sink != nil {
		node.To(sink)
	}
	var before, after runtime.MemStats
	frames := 0
	node.To(pipeline.SinkFunc(func(context.Context, pipeline.Frame) error {
		switch frames++; frames {
		case warm:
			runtime.ReadMemStats(&before)
		case warm + counted:
			runtime.ReadMemStats(&after)
			p.Drain()
		}
		return nil
	}))
	if err := p.Run(t.Context()); err != nil || frames < warm+counted {
		t.Fatalf("after %d frames: %v", frames, err)
	}
	if n := after.Mallocs - before.Mallocs; n > counted/4 { // the runtime's own queues may still grow
		t.Errorf("%d allocations in %d frames", n, counted)
	}
}

// repeat sends one payload without end, from slots that are filled once. With a depth of 0 the default is used.
func repeat(m gpu.Memory, format pipeline.Format, payload []byte, depth int) pipeline.Source {
	return pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
		out, err := env.NewOutput(pipeline.OutputConfig{Format: format, Memory: m, Slots: depth})
		if err != nil {
			return err
		}
		for filled := make([]bool, out.Slots()); ; {
			d, err := out.Claim(ctx)
			if err != nil {
				return err
			}
			if !filled[d.Slot()] {
				filled[d.Slot()] = true
				if err := gpu.Copy(d.Data(), gpu.WrapBytes(payload).Span()); err != nil {
					d.Discard()
					return err
				}
			}
			if err := d.Send(len(payload)); err != nil {
				return err
			}
		}
	})
}
