// Detector runs a model on four workers, and has two outputs. Each picture's boxes, however many there are, go to
// standard output as a line of JSON. The pictures that have any go to a preview, which may drop frames or fail without
// disturbing the boxes.
//
//	go run ./examples/detector hits.png < clip.y4m > boxes.jsonl
package main

import (
	"context"
	"errors"
	"io"
	"log"
	"os"

	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
	"github.com/penstock-go/penstock/stages/video"
)

var boxFormat = pipeline.Format{Type: pipeline.Int32, Shape: []int{100, 4}, VariableRows: true}

func openDetector(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	in := env.Inputs()[0]
	boxes, err1 := env.NewPort("boxes", pipeline.OutputConfig{Format: boxFormat})
	hits, err2 := env.PassthroughPort("hits", in)
	return func(ctx context.Context, f pipeline.Frame) error {
		d, err := boxes.Claim(ctx)
		if err != nil {
			return err
		}
		n := findBoxes(pipeline.Elements[int32](d.Data()), f.Data().Bytes(), in.Format.Shape[1])
		if err := d.SendRows(n); err != nil || n == 0 {
			return err
		}
		return hits.Forward(f)
	}, errors.Join(err1, err2)
}

func run(ctx context.Context, clip io.Reader, boxes io.Writer, preview string) error {
	p := pipeline.New("detector")
	detector := p.From(video.ReadY4M(clip)).Then(video.RGB()).Then(pipeline.ProcessorFunc(openDetector)).Workers(4)
	detector.Port("boxes").To(stages.WriteJSONL(boxes))
	detector.Port("hits").To(video.WritePNG(preview)).Lossy(1).MayFail()
	return p.Run(ctx)
}

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: detector PREVIEW.png < CLIP.y4m")
	}
	if err := run(context.Background(), os.Stdin, os.Stdout, os.Args[1]); err != nil {
		log.Fatal(err)
	}
}
