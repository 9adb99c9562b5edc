package pipeline_test

import (
	"context"
	"fmt"
	"log"

	"github.com/penstock-go/penstock/pipeline"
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
