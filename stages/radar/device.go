package radar

import (
	_ "embed"
	"encoding/binary"
	"math"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/cufft"
	"github.com/penstock-go/penstock/pipeline"
)

//go:embed kernels.ptx
var kernelsPTX string

// newPlan is a variable so that tests can replace cuFFT with a mock.
var newPlan = newCuFFTPlan

func newCuFFTPlan(stream *gpu.Stream, data gpu.Span, shape cufft.Shape) (cufft.Plan, error) {
	d := stream.Device()
	return cufft.NewPlan(cufft.Target{Driver: d.Info().Driver, Context: d.Handle(), Stream: stream.Handle(), Data: data.Addr()}, shape)
}

// A gpuSetup acquires a stage's GPU resources, and frees them when the stage closes. After a failure its methods do
// nothing, so the caller checks err once, at the end.
type gpuSetup struct {
	env    *pipeline.Env
	device *gpu.Device
	stream *gpu.Stream
	module *gpu.Module
	err    error
}

func newGPUSetup(env *pipeline.Env, device *gpu.Device) *gpuSetup {
	r := &gpuSetup{env: env, device: device}
	if r.stream, r.err = env.Stream(device); r.err != nil {
		return r
	}
	if r.module, r.err = device.LoadPTX(kernelsPTX); r.err == nil {
		env.Defer(r.module.Close)
	}
	return r
}

func (r *gpuSetup) kernel(name string) (k *gpu.Kernel) {
	if r.err == nil {
		k, r.err = r.module.Kernel(name)
	}
	return k
}

func (r *gpuSetup) alloc(m gpu.Memory, n int) gpu.Span {
	var b *gpu.Buffer
	if r.err == nil {
		b, r.err = m.Alloc(n)
	}
	if r.err != nil {
		return gpu.Span{}
	}
	r.env.Defer(b.Free)
	return b.Span()
}

// table copies values to a new buffer in GPU memory.
func (r *gpuSetup) table(values []float32) gpu.Span {
	data, _ := binary.Append(nil, binary.LittleEndian, values) // cannot fail for float32
	s := r.alloc(r.device.Memory(), len(data))
	if r.err == nil {
		r.err = gpu.Copy(s, gpu.WrapBytes(data).Span())
	}
	return s
}

// transform allocates a GPU buffer of the given shape, and makes an in-place FFT plan for it.
func (r *gpuSetup) transform(shape cufft.Shape) (data gpu.Span, plan cufft.Plan) {
	if data = r.alloc(r.device.Memory(), shape.Bytes()); r.err != nil {
		return data, nil
	}
	if plan, r.err = newPlan(r.stream, data, shape); r.err == nil {
		r.env.Defer(plan.Close)
	}
	return data, plan
}

func arg(v int) gpu.Arg { return gpu.Int32(int32(v)) }

func boolArg(b bool) gpu.Arg {
	if b {
		return arg(1)
	}
	return arg(0)
}

func getFloat(data []byte, i int) float32 {
	return math.Float32frombits(binary.LittleEndian.Uint32(data[4*i:]))
}

func putFloat(data []byte, i int, v float32) {
	binary.LittleEndian.PutUint32(data[4*i:], math.Float32bits(v))
}
