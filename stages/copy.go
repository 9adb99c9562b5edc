package stages

import (
	"context"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/stagekit"
	"github.com/penstock-go/penstock/pipeline"
)

// ToGPU returns a processor that copies frames into a ring on the GPU with that index. Frames that are already there
// pass through without a copy. Copies from pinned memory are the fastest, and can overlap other work.
func ToGPU(index int) pipeline.Processor { return copyStage{index: index} }

// ToHost returns a processor that copies frames from a GPU into a ring in pinned memory. Frames that
// are already on the host pass through without a copy.
func ToHost() pipeline.Processor { return copyStage{toHost: true} }

type copyStage struct {
	toHost bool
	index  int
}

func (s copyStage) Name() string {
	if s.toHost {
		return "to-host"
	}
	return "to-gpu"
}

func (s copyStage) target(from gpu.Memory) (gpu.Memory, error) {
	if !s.toHost {
		device, err := gpu.Open(s.index)
		return device.Memory(), err
	}
	if from.OnDevice() {
		return from.Device().Pinned(), nil
	}
	return from, nil
}

func (s copyStage) OpenProcessor(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	in, err := stagekit.SoleInput(env)
	if err != nil {
		return nil, err
	}
	to, err := s.target(in.Memory)
	if err != nil {
		return nil, err
	}
	if to == in.Memory {
		out, err := env.Passthrough(in)
		return func(_ context.Context, f pipeline.Frame) error { return out.Forward(f) }, err
	}
	stream, err := env.Stream(to.Device())
	if err != nil {
		return nil, err
	}
	out, err := env.NewOutput(pipeline.OutputConfig{Format: in.Format, Memory: to, Slots: in.Slots})
	return func(ctx context.Context, f pipeline.Frame) error {
		draft, err := out.Claim(ctx)
		if err != nil {
			return err
		}
		data := f.Data()
		if err := stream.Copy(draft.Data(), data); err != nil {
			draft.Discard()
			return err
		}
		return draft.Send(data.Len())
	}, err
}
