package stages

import (
	"context"
	"errors"
	"fmt"

	"github.com/penstock-go/penstock/pipeline"
)

// Filter returns a processor that passes on, with no copy, the frames for which keep returns true, and
// counts the others as "filtered". keep sees finished frames, one at a time.
func Filter(keep func(pipeline.Frame) bool) pipeline.Processor { return filterStage(keep) }

type filterStage func(pipeline.Frame) bool

func (filterStage) Name() string { return "filter" }

func (keep filterStage) OpenProcessor(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	in, err := soleInput(env)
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

func soleInput(env *pipeline.Env) (pipeline.Input, error) {
	if n := len(env.Inputs()); n != 1 {
		return pipeline.Input{}, fmt.Errorf("it takes one input, not %d: add it with Then", n)
	}
	return env.Inputs()[0], nil
}
