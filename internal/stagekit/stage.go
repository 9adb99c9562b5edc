package stagekit

import (
	"context"
	"fmt"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/pipeline"
)

// Source returns a source that consists of a name and a Produce function.
func Source(name string, produce pipeline.SourceFunc) pipeline.Source { return source{produce, name} }

type source struct {
	pipeline.SourceFunc
	name string
}

func (s source) Name() string { return s.name }

// Processor returns a processor that consists of a name and a function that opens it.
func Processor(name string, open opener) pipeline.Processor { return stage{name, open} }

// Sink is like [Processor], for a sink.
func Sink(name string, open opener) pipeline.Sink { return stage{name, open} }

type opener = func(*pipeline.Env) (pipeline.Handler, error)

type stage struct {
	name string
	open opener
}

func (s stage) Name() string { return s.name }

func (s stage) OpenProcessor(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	return s.open(env)
}

func (s stage) OpenSink(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	return s.open(env)
}

// Send claims a slot, calls fill, and sends as many bytes as that returns. If fill fails, the slot is discarded.
func Send(ctx context.Context, out *pipeline.Output, fill func(pipeline.Draft) (int, error)) error {
	d, err := out.Claim(ctx)
	if err != nil {
		return err
	}
	n, err := fill(d)
	if err != nil {
		d.Discard()
		return err
	}
	return d.Send(n)
}

// PassOn opens a processor that has nothing to do for this input. It forwards each frame at once, on its sender's goroutine.
func PassOn(env *pipeline.Env, in pipeline.Input) (pipeline.Handler, error) {
	env.Inline()
	env.TakesUnfinished()
	out, err := env.Passthrough(in)
	return func(_ context.Context, f pipeline.Frame) error { return out.Forward(f) }, err
}

// A Step computes an output frame from an input frame, or enqueues that work on the stage's CUDA stream.
type Step func(dst, src gpu.Span) error

// Transform opens a processor's output, and returns a handler that sends one full-size frame for each input frame.
// An input frame of fewer than inputBytes is an error. The output keeps the input's items.
func Transform(env *pipeline.Env, output pipeline.OutputConfig, inputBytes int, step Step) (pipeline.Handler, error) {
	if output.Memory.OnDevice() { // step only enqueues
		env.Inline()
	}
	output.Format.Items = env.Inputs()[0].Format.Items
	out, err := env.NewOutput(output)
	return func(ctx context.Context, f pipeline.Frame) error {
		if err := CheckLength(f, inputBytes); err != nil {
			return err
		}
		return Send(ctx, out, func(d pipeline.Draft) (int, error) {
			if err := step(d.Data(), f.Data()); err != nil {
				return 0, fmt.Errorf("frame %d: %w", f.Sequence(), err)
			}
			return output.Format.Size, nil
		})
	}, err
}
