package video_test

import (
	"context"
	"fmt"
	"log"

	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages/video"
)

// Colour bars become a model's input. After stages.ToGPU, the conversion would be one kernel.
func ExampleTensor() {
	layout, err := video.ParseLayout("640x360:nv12")
	if err != nil {
		log.Fatal(err)
	}
	p := pipeline.New("example")
	p.From(video.Pattern(layout, video.Frames(1))).
		Then(video.Tensor(pipeline.Float16, video.Resize(224, 224))).
		To(pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
			fmt.Println(f.Data().Len() == 3*224*224*2)
			return nil
		}))
	if err := p.Run(context.Background()); err != nil {
		log.Fatal(err)
	}
	// Output: true
}
