package stages

import (
	"context"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/stagekit"
	"github.com/penstock-go/penstock/pipeline"
)

// ToGPU returns a processor that copies frames into a ring on a GPU. Frames that are already there
// pass through untouched. The copy is fastest, and overlaps other work, from pinned memory.
func ToGPU(index int) pipeline.Processor { return mover{index: index} }

// ToHost returns a processor that copies frames from a GPU into a ring in pinned memory. Frames that
// are already on the host pass through untouched.
func ToHost() pipeline.Processor { return mover{toHost: true} }

type mover struct {
	toHost bool
	index  int
}

func (m mover) Name() string {
	if m.toHost {
		return "to-host"
	}
	return "to-gpu"
}

func (m mover) target(from gpu.Memory) (gpu.Memory, error) {
	if !m.toHost {
		device, err := gpu.Open(m.index)
		return device.Memory(), err
	}
	if from.OnDevice() {
		return from.Device().Pinned(), nil
	}
	return from, nil
}

func (m mover) OpenProcessor(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	in, err := stagekit.SoleInput(env)
	if err != nil {
		return nil, err
	}
	to, err := m.target(in.Memory)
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
