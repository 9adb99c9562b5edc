package stages

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/nvrtc"
	"github.com/penstock-go/penstock/internal/stagekit"
	"github.com/penstock-go/penstock/pipeline"
)

// KernelConfig describes a kernel of your own, which is launched once for each frame as
//
//	extern "C" __global__ void name(Out *out, const In *in, int n, ...)
//
// where n is the number of elements to write, and the rest are [KernelPlan.Args]. In CUDA source, an
// Out or In that is a number must be the type of its frames' elements.
type KernelConfig struct {
	// Name is the entry point, and the stage's name.
	Name string
	// Give either PTX, which needs only the driver, or CUDA C++ source, which needs libnvrtc: on the
	// loader's path, or under $CUDA_HOME or /usr/local/cuda.
	PTX, CUDA string
	// Options go to NVRTC, such as "-DTAPS=5".
	Options []string
	// Plan, if set, fits the kernel to the input's format each time that the stage opens, or refuses it.
	Plan func(in pipeline.Format) (KernelPlan, error)
}

// A KernelPlan says how a kernel is launched for one format. The zero KernelPlan maps each element to
// one of the same type.
type KernelPlan struct {
	// Output defaults to the input's format, and its clock is always the input's. If it has as many
	// elements as the input, a short frame gives a short frame. If not, a short frame is an error.
	Output pipeline.Format
	// Grid defaults to at least n threads, in one dimension.
	Grid gpu.Grid
	// Args follow n.
	Args []gpu.Arg
	// Host, if set, does the kernel's work on frames that are not on a GPU. Else those are refused.
	Host func(out, in []byte) error
}

// Kernel returns a processor that runs a kernel of your own on the GPU where its frames are, into a
// ring in the same memory. Source is compiled when the stage opens, so a mistake in it stops the
// pipeline before the first frame, with the compiler's messages.
func Kernel(c KernelConfig) pipeline.Processor { return &kernelStage{config: c} }

type kernelStage struct{ config KernelConfig }

func (k *kernelStage) Name() string { return cmp.Or(k.config.Name, "kernel") }

func (k *kernelStage) OpenProcessor(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	in, err := stagekit.SoleInput(env)
	if err != nil {
		return nil, err
	}
	plan, err := k.plan(in)
	if err != nil {
		return nil, err
	}
	run := func(dst, src gpu.Span, _ int) error { return plan.Host(dst.Bytes(), src.Bytes()) }
	if in.Memory.OnDevice() {
		run, err = k.load(env, in, plan)
	} else if plan.Host == nil {
		err = in.Mismatch("frames on a GPU (put stages.ToGPU before it, or give its plan a Host function)")
	}
	if err != nil {
		return nil, err
	}
	out, err := env.NewOutput(pipeline.OutputConfig{Format: plan.Output, Memory: in.Memory})
	inElement, outElement := max(in.Format.Type.Size(), 1), max(plan.Output.Type.Size(), 1)
	elements := plan.Output.Size / outElement
	return func(ctx context.Context, f pipeline.Frame) error {
		src, n := f.Data(), elements
		if src.Len() < in.Format.Size {
			if elements != in.Format.Size/inElement {
				return fmt.Errorf("frame %d has %d bytes, but a kernel that changes the shape needs all %d", f.Sequence(), src.Len(), in.Format.Size)
			}
			n = src.Len() / inElement
		}
		d, err := out.Claim(ctx)
		if err != nil {
			return err
		}
		if n > 0 {
			if err := run(d.Data().Slice(0, n*outElement), src, n); err != nil {
				d.Discard()
				return err
			}
		}
		return d.Send(n * outElement)
	}, err
}

func (k *kernelStage) plan(in pipeline.Input) (plan KernelPlan, err error) {
	c := k.config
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
	plan.Output.Clock = in.Format.Clock
	if plan.Output, err = plan.Output.Complete(); err != nil {
		err = fmt.Errorf("the plan's output: %w", err)
	}
	return plan, err
}

// load returns the function that launches the kernel on the stage's stream.
func (k *kernelStage) load(env *pipeline.Env, in pipeline.Input, plan KernelPlan) (func(dst, src gpu.Span, n int) error, error) {
	c, device := k.config, in.Memory.Device()
	if c.CUDA != "" {
		var err error
		target := nvrtc.Target{Compute: device.Info().Compute, Driver: device.Info().Driver}
		if c.PTX, err = compileKernel(c, target, plan.Output.Type, in.Format.Type); err != nil {
			return nil, err
		}
	}
	module, err := device.LoadPTX(c.PTX)
	if err != nil {
		return nil, err
	}
	env.Defer(module.Close)
	entry, err := module.Kernel(c.Name)
	if err != nil {
		return nil, err
	}
	stream, err := env.Stream(device)
	if err != nil {
		return nil, err
	}
	args := append(make([]gpu.Arg, 3), plan.Args...)
	element := uintptr(max(in.Format.Type.Size(), 1))
	return func(dst, src gpu.Span, n int) error {
		if src.Addr()%element != 0 { // the kernel would fault
			return fmt.Errorf("the frame is at %#x, and a GPU needs it on a %d-byte boundary: change the ring's stride", src.Addr(), element)
		}
		args[0], args[1], args[2] = gpu.Pointer(dst), gpu.Pointer(src), gpu.Int32(int32(n))
		if plan.Grid == (gpu.Grid{}) {
			return stream.Launch(entry, gpu.Cover(n), args...)
		}
		return stream.Launch(entry, plan.Grid, args...)
	}, nil
}
