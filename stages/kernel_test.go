package stages_test

import (
	"bytes"
	_ "embed"
	"encoding/binary"
	"errors"
	"fmt"
	"reflect"
	"testing"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/driver/nvrtc"
	"github.com/penstock-go/penstock/internal/test/stagetest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
	"github.com/penstock-go/penstock/stages"
)

var (
	//go:embed testdata/gain.cu
	gainCUDA string
	//go:embed testdata/gain.ptx
	gainPTX string
)

func applyGain(out, in []byte, gain uint16) {
	for i := range len(out) / 2 {
		binary.LittleEndian.PutUint16(out[2*i:], uint16(in[i])*gain)
	}
}

func init() {
	cudatest.Register("test_gain", func(c *cudatest.Call) {
		out, in, n := c.Uint64(), c.Uint64(), int(c.Uint32())
		applyGain(c.Bytes(out, 2*n), c.Bytes(in, n), uint16(c.Uint32()))
	})
}

func gainPlan(in pipeline.Format) (stages.KernelPlan, error) {
	return stages.KernelPlan{
		Output: pipeline.Format{Type: pipeline.Int16, Shape: in.Shape},
		Args:   []gpu.Arg{gpu.Int32(3)},
		Host:   func(out, in []byte) error { applyGain(out, in, 3); return nil },
	}, nil
}

func runGain(t *testing.T, memory gpu.Memory, c stages.KernelConfig) error {
	t.Helper()
	long := make([]byte, 1000)
	long[999] = 100
	in := pipelinetest.Feed(pipeline.Format{Clock: pipeline.TAI}, long, []byte{1, 2}, nil)
	in.Memory = memory
	out, err := pipelinetest.Run(t.Context(), in, stages.Kernel(c))
	if errors.Is(err, nvrtc.ErrUnavailable) {
		testenv.Missing(t, testenv.Tools, err)
	}
	if err != nil {
		return err
	}
	got := out.Payloads()
	if fmt.Sprintf("%v %v %v", out.Format, got[0][1996:], got[1:]) != "int16[1000] [0 0 44 1] [[3 0 6 0] []]" || out.Format.Clock != pipeline.TAI {
		t.Errorf("got %#v, ending in %v, then %v", out.Format, got[0][1996:], got[1:])
	}
	return nil
}

func TestKernelFromPTXAndFromSource(t *testing.T) {
	for name, c := range map[string]stages.KernelConfig{"PTX": {PTX: gainPTX}, "source": {CUDA: gainCUDA}} {
		c.Name, c.Plan = "test_gain", gainPlan
		t.Run(name, func(t *testing.T) {
			inEachMemory(t, func(t *testing.T, memory gpu.Memory) {
				if err := runGain(t, memory, c); err != nil {
					t.Error(err)
				}
			})
		})
	}
}

func TestKernelMistakesAreNamed(t *testing.T) {
	refused(t, runGain(t, gpu.Host, stages.KernelConfig{Name: "k"}), "either PTX or CUDA")
	refused(t, runGain(t, gpu.Host, stages.KernelConfig{Name: "k", PTX: gainPTX}), "k: needs frames on a GPU")
	refused(t, runGain(t, gpu.Host, stages.KernelConfig{Name: "k", PTX: gainPTX, Plan: func(pipeline.Format) (stages.KernelPlan, error) {
		return stages.KernelPlan{}, errors.New("it needs floats")
	}}), "k: feed sends uint8[1000]: it needs floats")
	refused(t, runGain(t, gpu.Host, stages.KernelConfig{Name: "k", PTX: gainPTX, Plan: func(pipeline.Format) (stages.KernelPlan, error) {
		return gainPlan(pipeline.Format{Shape: []int{4}})
	}}), "frame 1 has 2 bytes")
	cudatest.Both(t, func(t *testing.T, d *gpu.Device) {
		refused(t, runGain(t, d.Memory(), stages.KernelConfig{Name: "other", PTX: gainPTX}), `find kernel "other"`)
		refused(t, runGain(t, d.Memory(), stages.KernelConfig{Name: "k", PTX: "nonsense"}), "load PTX")
		t.Run("source", func(t *testing.T) {
			refused(t, runGain(t, d.Memory(), stages.KernelConfig{Name: "k", CUDA: "\nnonsense"}), "k.cu(2): error")
		})
	})
}

func TestAKernelsPointersMustSuitItsFrames(t *testing.T) {
	cudatest.Register("typed", func(*cudatest.Call) {})
	d := cudatest.Install(t).Device(t)
	for _, c := range []struct {
		element       pipeline.Type
		params, error string
	}{
		{pipeline.Uint8, "unsigned char *out, const unsigned char *__restrict__ in, int n", ""},
		{pipeline.Uint8, "void *out, const uchar4 *in, int n", ""},
		{pipeline.Complex64, "float2 *out, const float *in, unsigned n", ""},
		{pipeline.Uint8, "float *out, const unsigned char *in, int n", "takes its output as float *, but that holds uint8: declare it as unsigned char *"},
		{pipeline.Float32, "float *out, const int *in, int n", "takes its input as int *, but that holds float32: declare it as float *"},
		{pipeline.Uint8, "void *out, void *in, size_t n", "parameter 3 is of the PTX type"},
		{pipeline.Uint8, "void *out, void *in, int n, float gain", "parameter 4 needs gpu.Float32"},
	} {
		in := pipelinetest.Feed(pipeline.Format{Type: c.element, Size: 16}, make([]byte, 16))
		in.Memory = d.Memory()
		source := `extern "C" __global__ void typed(` + c.params + ") {} // with no newline"
		_, err := pipelinetest.Run(t.Context(), in, stages.Kernel(stages.KernelConfig{Name: "typed", CUDA: source}))
		switch {
		case errors.Is(err, nvrtc.ErrUnavailable):
			testenv.Missing(t, testenv.Tools, err)
		case c.error != "":
			refused(t, err, c.error)
		case err != nil:
			t.Errorf("%s: %v", c.params, err)
		}
	}
}

func TestAKernelGetsOnlyTheRowsThatAreThere(t *testing.T) {
	kernel := func(output pipeline.Format) pipeline.Processor {
		return stages.Kernel(stages.KernelConfig{Name: "test_gain", PTX: gainPTX, Plan: func(in pipeline.Format) (stages.KernelPlan, error) {
			plan, err := gainPlan(in)
			plan.Output = output
			return plan, err
		}})
	}
	inEachMemory(t, func(t *testing.T, memory gpu.Memory) {
		rows := pipelinetest.Feed(pipeline.Format{Shape: []int{3, 2}, VariableRows: true}, []byte{1, 2, 3, 4}, nil)
		rows.Memory = memory
		out, err := pipelinetest.Run(t.Context(), rows, kernel(pipeline.Format{Type: pipeline.Int16, Shape: []int{3}, VariableRows: true}))
		if got := fmt.Sprint(out.Payloads()); err != nil || got != "[[3 0 6 0] []]" {
			t.Errorf("one element for each row: %s, %v", got, err)
		}
		_, err = pipelinetest.Run(t.Context(), rows, kernel(pipeline.Format{Type: pipeline.Int16, Shape: []int{3}}))
		refused(t, err, "set VariableRows")

		parts := results() // its first frame runs to the end of its slot, but lacks a box
		parts.Memory = memory
		_, err = pipelinetest.Run(t.Context(), parts, kernel(pipeline.Format{Type: pipeline.Int16, Shape: []int{4}}))
		refused(t, err, `frame 4 lacks rows of the part "boxes"`)
	})
}

func TestCopiesAndKernelsKeepPartsMetadataAndItems(t *testing.T) {
	same := stages.Kernel(stages.KernelConfig{Name: "same", PTX: gainPTX, Plan: func(pipeline.Format) (stages.KernelPlan, error) {
		return stages.KernelPlan{Host: func(out, in []byte) error { copy(out, in); return nil }}, nil
	}})
	cudatest.Both(t, func(t *testing.T, d *gpu.Device) {
		in := results()
		in.Frames = append(in.Frames, pipelinetest.Frame{Parts: map[string][]byte{}})
		out, err := pipelinetest.Run(t.Context(), in, same, stages.ToGPU(d.Info().Index), stages.ToHost())
		testenv.NoError(t, err)
		for i, want := range in.Frames {
			if got := out.Frames[i]; !reflect.DeepEqual(got.Parts, want.Parts) || !reflect.DeepEqual(got.NamedMetadata, want.NamedMetadata) {
				t.Errorf("sent %v, got %v", want, got)
			}
		}
		gain := stages.Kernel(stages.KernelConfig{Name: "test_gain", PTX: gainPTX, Plan: gainPlan})
		out, err = pipelinetest.Run(t.Context(), results(), asItem, stages.ToGPU(d.Info().Index), gain, stages.ToHost())
		testenv.NoError(t, err)
		if items := out.Frames[0].Items; len(items) != 1 || string(items[0].NamedMetadata("model")) != "v8" {
			t.Errorf("got the items %v", items)
		}
	})
}

func TestWorkersCopyAndRunKernelsAsOneWould(t *testing.T) {
	in := pipelinetest.Feed(pipeline.Format{Size: 100, VariableRows: true})
	for i := range 12 {
		in.Frames = append(in.Frames, pipelinetest.Frame{Sequence: uint64(i), Data: bytes.Repeat([]byte{byte(i)}, 9*i), Metadata: []byte{byte(i)}})
	}
	gain := stages.Kernel(stages.KernelConfig{Name: "test_gain", PTX: gainPTX, Plan: gainPlan})
	stagetest.SameWithWorkers(t, in, gain, stages.ToHost())
	cudatest.Both(t, func(t *testing.T, d *gpu.Device) {
		toGPU := stages.ToGPU(d.Info().Index)
		stagetest.SameWithWorkers(t, in, toGPU, toGPU, gain, stages.ToHost())
	})
}
