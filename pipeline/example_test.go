package pipeline_test

import (
	"bytes"
	"context"
	"fmt"
	"log"

	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
	"github.com/penstock-go/penstock/stages"
)

func Example() {
	words := pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
		out, err := env.NewOutput(pipeline.OutputConfig{Format: pipeline.Format{Size: 16}})
		if err != nil {
			return err
		}
		for _, word := range []string{"sensor", "to", "GPU"} {
			draft, err := out.Claim(ctx)
			if err != nil {
				return err
			}
			if err := draft.Send(copy(draft.Data().Bytes(), word)); err != nil {
				return err
			}
		}
		return nil
	})
	p := pipeline.New("example")
	p.From(words).To(pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
		fmt.Printf("%d %s\n", f.Sequence(), f.Data().Bytes())
		return nil
	}))
	if err := p.Run(context.Background()); err != nil {
		log.Fatal(err)
	}
	// Output:
	// 0 sensor
	// 1 to
	// 2 GPU
}

// A processor opens an output for its input's format, and returns the handler that fills it.
func ExampleProcessor() {
	upper := pipeline.ProcessorFunc(func(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
		out, err := env.NewOutput(pipeline.OutputConfig{Format: env.Inputs()[0].Format})
		return func(ctx context.Context, f pipeline.Frame) error {
			draft, err := out.Claim(ctx) // inherits f's sequence number, times and trace
			if err != nil {
				return err
			}
			return draft.Send(copy(draft.Data().Bytes(), bytes.ToUpper(f.Data().Bytes())))
		}, err
	})
	got, err := pipelinetest.Run(context.Background(), pipelinetest.Feed(pipeline.Format{}, []byte("video"), []byte("radar")), upper)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%s\n", got.Payloads())
	// Output: [VIDEO RADAR]
}

// A handler's frame is released when it returns. To compare it with the next frame, retain it.
func ExampleFrame_Retain() {
	var previous *pipeline.Frame
	p := pipeline.New("example")
	p.From(pipelinetest.Feed(pipeline.Format{}, []byte{10}, []byte{12}, []byte{17})).
		To(pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
			if previous != nil {
				fmt.Println("changed by", f.Data().Bytes()[0]-previous.Data().Bytes()[0])
				previous.Release(nil)
			}
			previous = new(f.Retain())
			return nil
		}))
	if err := p.Run(context.Background()); err != nil {
		log.Fatal(err)
	}
	previous.Release(nil)
	// Output:
	// changed by 2
	// changed by 5
}

func ExampleFormat_Complete() {
	format, err := pipeline.Format{Kind: "depth", Type: pipeline.Float32, Shape: []int{480, 640}}.Complete()
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(format, format.Size)
	// Output: depth float32[480×640] 1228800
}

// A source's counts say what became of each frame that it sent.
func ExampleNode_Stats() {
	p := pipeline.New("example")
	source := p.From(stages.Pattern(stages.PatternConfig{FrameBytes: 64, Frames: 10}))
	source.Then(stages.Filter(func(f pipeline.Frame) bool { return f.Sequence() < 7 })).To(&pipelinetest.Recording{})
	if err := p.Run(context.Background()); err != nil {
		log.Fatal(err)
	}
	stats := source.Stats()
	fmt.Println(stats.Frames, stats.Bytes, stats.DroppedLater)
	// Output: 7 448 map[filtered:3]
}
