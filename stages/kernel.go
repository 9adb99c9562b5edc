package stages

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/nvrtc"
	"github.com/penstock-go/penstock/internal/stagekit"
	"github.com/penstock-go/penstock/pipeline"
)

// KernelConfig describes your own CUDA kernel, which is launched once for each frame. It must have the signature
//
//	extern "C" __global__ void name(Out *out, const In *in, int n, ...)
//
// where n is the number of output elements, and the remaining parameters are [KernelPlan.Args]. If you give CUDA source,
// and Out or In is a numeric type, it must match the element type of the output or input frames.
type KernelConfig struct {
	// Name is the kernel's entry point, and also the stage's name.
	Name string
	// Set exactly one of PTX and CUDA. PTX needs only the driver. CUDA is C++ source and needs libnvrtc, which is found on
	// the dynamic loader's path, in a CUDA toolkit, or in the active conda or Python environment.
	PTX, CUDA string
	// Options are passed to NVRTC, such as "-DTAPS=5".
	Options []string
	// Plan is optional. It is called with the input's format each time that the stage opens, and may reject that format.
	Plan func(in pipeline.Format) (KernelPlan, error)
}

// A KernelPlan says how to launch a kernel for one input format. With the zero KernelPlan, the output has the input's format.
type KernelPlan struct {
	// Output is the output's format, and defaults to the input's. It always has the input's clock, metadata and items.
	//
	// A short input frame gives a short output frame, with a smaller n, if the two formats have as many elements, or if
	// Output has VariableRows and as many rows as the input. Otherwise a short frame is an error.
	//
	// A frame with parts is one array of bytes to the kernel: see [pipeline.Format.PartOffset]. If Output has the same
	// parts, each keeps its rows. Otherwise a part that is short or absent is an error.
	Output pipeline.Format
	// Grid defaults to at least n threads, in one dimension.
	Grid gpu.Grid
	// Args are the kernel's arguments after n.
	Args []gpu.Arg
	// Host is an optional CPU version of the kernel. Without it, an input that is not on a GPU is an error. With
	// several workers, each calls Plan, and their Host functions run at the same time.
	Host func(out, in []byte) error
}

// Kernel returns a processor that runs your own kernel on the GPU that holds the input frames. The output is in the same
// memory. CUDA source is compiled when the stage opens, so a compile error stops the pipeline before the first frame.
func Kernel(c KernelConfig) pipeline.Processor {
	return stagekit.Processor(cmp.Or(c.Name, "kernel"), c.open)
}

func (c KernelConfig) open(env *pipeline.Env) (pipeline.Handler, error) {
	in, err := stagekit.SoleInput(env)
	if err = cmp.Or(err, stagekit.Uncompressed(in)); err != nil {
		return nil, err
	}
	plan, err := c.plan(in)
	if err != nil {
		return nil, err
	}
	run := func(dst, src gpu.Span, _ int) error { return plan.Host(dst.Bytes(), src.Bytes()) }
	if in.Memory.OnDevice() {
		env.Inline()
		run, err = c.load(env, in, plan)
	} else if plan.Host == nil {
		err = in.Mismatch("frames on a GPU (put stages.ToGPU before it, or give its plan a Host function)")
	}
	if err != nil {
		return nil, err
	}
	out, err := env.NewOutput(pipeline.OutputConfig{Format: plan.Output, Memory: in.Memory})
	outElement, count := max(plan.Output.Type.Size(), 1), elementCounter(in.Format, plan.Output)
	return func(ctx context.Context, f pipeline.Frame) error {
		n, err := count(f)
		if err != nil {
			return err
		}
		return stagekit.Send(ctx, out, func(d pipeline.Draft) (int, error) {
			if n == 0 {
				return 0, nil
			}
			return n * outElement, run(d.Data().Slice(0, n*outElement), f.Data(), n)
		})
	}, err
}

func elements(f pipeline.Format) int { return f.Size / max(f.Type.Size(), 1) }

// elementCounter returns a function that gives the number of output elements for an input frame, so that a kernel never
// takes what is left in a slot for data.
func elementCounter(in, out pipeline.Format) func(pipeline.Frame) (int, error) {
	sameParts := slices.EqualFunc(in.Parts, out.Parts, func(a, b pipeline.Format) bool { return a.Name == b.Name && a.Size == b.Size })
	return func(f pipeline.Frame) (int, error) {
		for i := 0; i < len(in.Parts) && !sameParts; i++ {
			if part := &in.Parts[i]; f.Part(part.Name).Rows < part.Shape[0] {
				return 0, fmt.Errorf("frame %d lacks rows of the part %q, but a kernel that changes the parts needs them all", f.Sequence(), part.Name)
			}
		}
		switch length := f.Data().Len(); {
		case length == in.Size:
		case sameParts && elements(out) == elements(in):
			return length / max(in.Type.Size(), 1), nil
		case f.Rows() == in.Shape[0] || len(in.Parts) > 0: // it lacks only padding
		case out.VariableRows && out.Shape[0] == in.Shape[0]:
			bytes, err := out.RowBytes(f.Rows())
			return bytes / max(out.Type.Size(), 1), err
		default:
			return 0, fmt.Errorf("frame %d has %d bytes, but a kernel that changes the shape needs all %d: "+
				"if it makes one row from each row, set VariableRows in its plan's Output", f.Sequence(), length, in.Size)
		}
		return elements(out), nil
	}
}

func (c KernelConfig) plan(in pipeline.Input) (plan KernelPlan, err error) {
	if c.Name == "" || (c.PTX == "") == (c.CUDA == "") {
		return plan, errors.New("a kernel needs a Name, and either PTX or CUDA")
	}
	if c.Plan != nil {
		if plan, err = c.Plan(in.Format); err != nil {
			return plan, fmt.Errorf("%s sends %s: %w", in.From, in.Format, err)
		}
	}
	if plan.Output.Equal(pipeline.Format{}) {
		plan.Output = in.Format
	}
	plan.Output.Clock, plan.Output.Items = in.Format.Clock, max(plan.Output.Items, in.Format.Items)
	if plan.Output, err = plan.Output.Complete(); err != nil {
		err = fmt.Errorf("the plan's output: %w", err)
	}
	return plan, err
}

// load returns the function that launches the kernel on the stage's stream.
func (c KernelConfig) load(env *pipeline.Env, in pipeline.Input, plan KernelPlan) (func(dst, src gpu.Span, n int) error, error) {
	device := in.Memory.Device()
	if c.CUDA != "" {
		var err error
		target := nvrtc.Target{Compute: device.Info().Compute, Driver: device.Info().Driver}
		if c.PTX, err = compileKernel(c, target, plan.Output.Type, in.Format.Type); err != nil {
			return nil, err
		}
	}
	g := stagekit.NewGPU(env, device, c.PTX)
	entry := g.Kernel(c.Name)
	args := append(make([]gpu.Arg, 3), plan.Args...)
	return func(dst, src gpu.Span, n int) error {
		if err := stagekit.CheckAligned(src, max(in.Format.Type.Size(), 1)); err != nil {
			return err
		}
		args[0], args[1], args[2] = gpu.Pointer(dst), gpu.Pointer(src), gpu.Int32(int32(n))
		return g.Stream.Launch(entry, cmp.Or(plan.Grid, gpu.Cover(n)), args...)
	}, g.Err
}
