package stages

import (
	"context"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/stagekit"
	"github.com/penstock-go/penstock/pipeline"
)

// ToGPU returns a processor that copies frames into a ring on the GPU with that index. Frames that are already there
// pass through without a copy. Copies from pinned memory are the fastest, and can overlap other work.
//
// Compressed video stays in host memory, where a decoder reads it. video.Decode then puts its pictures on that GPU.
func ToGPU(index int) pipeline.Processor {
	return copyTo("to-gpu", func(gpu.Memory) (gpu.Memory, error) {
		device, err := gpu.Open(index)
		return device.Memory(), err
	})
}

// ToHost returns a processor that copies frames from a GPU into a ring in pinned memory. Frames that
// are already on the host pass through without a copy.
func ToHost() pipeline.Processor {
	return copyTo("to-host", func(from gpu.Memory) (gpu.Memory, error) {
		if from.OnDevice() {
			return from.Device().Pinned(), nil
		}
		return from, nil
	})
}

// copyTo returns a processor that copies frames to the memory that target chooses, given the input's.
func copyTo(name string, target func(from gpu.Memory) (gpu.Memory, error)) pipeline.Processor {
	return stagekit.Processor(name, func(env *pipeline.Env) (pipeline.Handler, error) {
		in, err := stagekit.SoleInput(env)
		if err != nil {
			return nil, err
		}
		to, err := target(in.Memory)
		if err != nil {
			return nil, err
		}
		if in.Format.Kind == stagekit.CompressedVideoKind && !in.Memory.OnDevice() {
			if in.Device = nil; to.OnDevice() {
				in.Device = to.Device()
			}
			to = in.Memory
		}
		if to == in.Memory {
			return stagekit.PassOn(env, in)
		}
		newStream := env.Stream
		if in.Memory == gpu.Host { // no kernel can be writing it, so the copies wait for nothing
			newStream = env.SharedStream
		} else { // only a copy from unpinned memory blocks
			env.Inline()
		}
		stream, err := newStream(to.Device())
		if err != nil {
			return nil, err
		}
		out, err := env.NewOutput(pipeline.OutputConfig{Format: in.Format, Memory: to, Slots: in.Slots})
		return func(ctx context.Context, f pipeline.Frame) error {
			data := f.Data()
			return stagekit.Send(ctx, out, func(d pipeline.Draft) (int, error) { return data.Len(), stream.Copy(d.Data(), data) })
		}, err
	})
}
