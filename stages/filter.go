package stages

import (
	"context"
	"errors"

	"github.com/penstock-go/penstock/internal/stagekit"
	"github.com/penstock-go/penstock/pipeline"
)

// Filter returns a processor that passes on, with no copy, the frames for which keep returns true, and
// counts the others as "filtered". keep sees finished frames, one at a time.
func Filter(keep func(pipeline.Frame) bool) pipeline.Processor { return filterStage(keep) }

type filterStage func(pipeline.Frame) bool

func (filterStage) Name() string { return "filter" }

func (keep filterStage) OpenProcessor(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	in, err := stagekit.SoleInput(env)
	if err != nil {
		return nil, err
	}
	if keep == nil {
		return nil, errors.New("its function is nil")
	}
	out, err := env.Passthrough(in)
	return func(_ context.Context, f pipeline.Frame) error {
		if keep(f) {
			return out.Forward(f)
		}
		env.DropFrame(f, "filtered")
		return nil
	}, err
}
