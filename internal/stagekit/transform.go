package stagekit

import (
	"context"
	"fmt"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/pipeline"
)

// A Step computes an output frame from an input frame, or enqueues that work on the stage's CUDA stream.
type Step func(dst, src gpu.Span) error

// Transform opens a processor's output, and returns a handler that sends one full-size frame for each input frame.
// An input frame of fewer than inputBytes is an error.
func Transform(env *pipeline.Env, output pipeline.OutputConfig, inputBytes int, step Step) (pipeline.Handler, error) {
	out, err := env.NewOutput(output)
	return func(ctx context.Context, f pipeline.Frame) error {
		if err := CheckLength(f, inputBytes); err != nil {
			return err
		}
		d, err := out.Claim(ctx)
		if err != nil {
			return err
		}
		if err := step(d.Data(), f.Data()); err != nil {
			d.Discard()
			return fmt.Errorf("frame %d: %w", f.Sequence(), err)
		}
		return d.Send(output.Format.Size)
	}, err
}
