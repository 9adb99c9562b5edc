package pipeline_test

import (
	"context"
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
)

func TestAJoinHearsOfEachEndedInputInEachOpening(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		twoFormats := pipeline.SourceFunc(func(_ context.Context, env *pipeline.Env) error {
			_, err := env.NewOutput(pipeline.OutputConfig{Format: pipeline.Format{Size: 1}})
			time.Sleep(time.Second)
			_, again := env.NewOutput(pipeline.OutputConfig{Format: pipeline.Format{Size: 2}})
			return errors.Join(err, again)
		})
		var heard []int
		failure := errors.New("the last one")
		join := pipeline.ProcessorFunc(func(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
			env.OnInputEnd(func(_ context.Context, input int) error {
				if heard = append(heard, input); input == 0 {
					return failure
				}
				return nil
			})
			return func(context.Context, pipeline.Frame) error { return nil }, nil
		})
		_, err := pipelinetest.Join(t.Context(), join, twoFormats, pipelinetest.Feed(pipeline.Format{}))
		if !errors.Is(err, failure) || !slices.Equal(heard, []int{1, 1, 0}) {
			t.Errorf("heard of %v, then %v", heard, err)
		}
	})
}

func TestAnInputThatEndsWithNoFormatStallsNobody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		busy := pipelinetest.Feed(pipeline.Format{}, []byte{1}, []byte{2}, []byte{3})
		busy.Slots = 1
		silent := pipeline.SourceFunc(func(context.Context, *pipeline.Env) error { time.Sleep(time.Second); return nil })
		join := pipeline.ProcessorFunc(func(context.Context, *pipeline.Env) (pipeline.Handler, error) {
			return nil, errors.New("it was opened")
		})
		if out, err := pipelinetest.Join(t.Context(), join, busy, silent); err != nil || out.Dropped["not_joined"] != 3 {
			t.Errorf("dropped %v, %v", out.Dropped, err)
		}
	})
}
