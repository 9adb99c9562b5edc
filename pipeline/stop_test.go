package pipeline_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"

	"github.com/penstock-go/penstock/pipeline"
)

func TestAFailedGoroutineWakesTheHandlerThatWaitsForIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		broken, p := errors.New("broken"), pipeline.New("p")
		p.From(&counter{slots: 2}).Then(pipeline.ProcessorFunc(func(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
			work := make(chan struct{})
			env.Go(func(context.Context) error { <-work; return broken })
			_, err := env.Passthrough(env.Inputs()[0])
			return func(ctx context.Context, _ pipeline.Frame) error {
				work <- struct{}{}
				<-ctx.Done()
				return ctx.Err()
			}, err
		})).To(ignore)
		if err := p.Run(t.Context()); !errors.Is(err, broken) {
			t.Errorf("Run returned %v", err)
		}
	})
}

type openFunc func(context.Context) error

func (f openFunc) OpenSink(ctx context.Context, _ *pipeline.Env) (pipeline.Handler, error) {
	return pipeline.Handler(ignore), f(ctx)
}

func TestADrainDuringAChangeOfFormatIsNoFailure(t *testing.T) {
	p := pipeline.New("p")
	p.From(&counter{slots: 2}).Then(pipeline.ProcessorFunc(func(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
		return func(context.Context, pipeline.Frame) error {
			p.Drain()
			_, err := env.Passthrough(env.Inputs()[0])
			return err
		}, nil
	})).To(openFunc(context.Context.Err))
	if err := p.Run(t.Context()); err != nil {
		t.Errorf("Run returned %v", err)
	}
}
