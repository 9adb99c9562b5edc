package stages

import (
	"context"
	"errors"

	"github.com/penstock-go/penstock/internal/stagekit"
	"github.com/penstock-go/penstock/pipeline"
)

// Filter returns a processor that forwards, without copying, the frames for which keep returns true. It drops the others
// as "filtered". keep is called for one frame at a time, after any GPU work on that frame has finished.
//
// With [pipeline.Node.Workers], keep is called for several frames at once, and in any order, so it must keep no state.
// The frames still leave in order. If keep is quick and never blocks, [pipeline.Node.Inline] saves waking a goroutine for it.
func Filter(keep func(pipeline.Frame) bool) pipeline.Processor {
	return stagekit.Processor("filter", func(env *pipeline.Env) (pipeline.Handler, error) {
		in, err := stagekit.SoleInput(env)
		if err != nil {
			return nil, err
		}
		if keep == nil {
			return nil, errors.New("the keep function is nil")
		}
		out, err := env.Passthrough(in)
		return func(_ context.Context, f pipeline.Frame) error {
			if keep(f) {
				return out.Forward(f)
			}
			env.DropFrame(f, "filtered")
			return nil
		}, err
	})
}
