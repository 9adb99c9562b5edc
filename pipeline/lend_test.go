//go:build linux

package pipeline_test

import (
	"context"
	"errors"
	"slices"
	"testing"

	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
)

// A lender is a sink that opens by calling itself.
type lender func(pipeline.Input) pipeline.Handler

func (lender) Lends() bool { return true }

func (l lender) OpenSink(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	return l(env.Inputs()[0]), nil
}

func TestDraftsFromBeforeARetirementMayBeSentInAnyOrder(t *testing.T) {
	var ring *pipeline.SharedRing
	var got []byte
	p := pipeline.New("test")
	p.From(pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
		out := testenv.Must(env.NewOutput(pipeline.OutputConfig{Format: pipeline.Format{Size: 1}, Slots: 2}))
		send := func(d pipeline.Draft, b byte) error {
			d.Data().Bytes()[0] = b
			return errors.Join(d.Send(1), out.Flush(ctx))
		}
		early, late := testenv.Must(out.Claim(ctx)), testenv.Must(out.Claim(ctx))
		ring.Retire()
		fresh := testenv.Must(out.Claim(ctx)) // the old ring had no slot left
		return errors.Join(send(early, 'a'), send(fresh, 'b'), send(late, 'c'), send(testenv.Must(out.Claim(ctx)), 'd'))
	})).To(lender(func(in pipeline.Input) pipeline.Handler {
		ring, got = in.SharedRing(), append(got, '|')
		return func(_ context.Context, f pipeline.Frame) error {
			got = append(got, in.Buffer.Span().Bytes()[f.Data().Offset()])
			return nil
		}
	}))
	testenv.NoError(t, p.Run(t.Context()))
	if want := "|a|b|c|d"; string(got) != want {
		t.Errorf("the sink's openings and frames are %q, want %q", got, want)
	}
}

func TestARingsReplacementMustFitTheBudget(t *testing.T) {
	const ringBytes = 2 << 12
	var refused []bool
	for _, budget := range []int{2*ringBytes - 1, 2 * ringBytes} {
		p := pipeline.New("test", pipeline.WithMemoryBudget(budget))
		p.From(pipeline.SourceFunc(func(_ context.Context, env *pipeline.Env) error {
			_, err := env.NewOutput(pipeline.OutputConfig{Format: pipeline.Format{Size: ringBytes / 2}, Slots: 2})
			return err
		})).To(lender(func(in pipeline.Input) pipeline.Handler {
			ring := in.SharedRing()
			err := errors.Join(ring.Reserve(), ring.Reserve(), ring.Prepare())
			refused = append(refused, errors.Is(err, pipeline.ErrOverBudget))
			return func(context.Context, pipeline.Frame) error { return nil }
		}))
		testenv.NoError(t, p.Run(t.Context()))
	}
	if !slices.Equal(refused, []bool{true, false}) {
		t.Errorf("with just under and just enough room for two rings, refused: %v", refused)
	}
}
