// Producer publishes a Y4M clip from a GPU ring, or from host memory if there is no GPU.
//
//	go run ./examples/producer site.cam0 clip.y4m
//
// It needs a NATS server, such as `penstock serve`, at $NATS_URL or on this host.
package main

import (
	"context"
	"log"
	"os"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
	"github.com/penstock-go/penstock/stages/video"
)

func main() {
	if len(os.Args) != 3 {
		log.Fatal("usage: producer STREAM CLIP.y4m")
	}
	if err := run(os.Args[1], os.Args[2]); err != nil {
		log.Fatal(err)
	}
}

func run(stream, path string) error {
	clip, err := os.Open(path)
	if err != nil {
		return err
	}
	defer clip.Close()
	nc, err := stages.Connect("") // "" means $NATS_URL, or else this host
	if err != nil {
		return err
	}
	defer nc.Close()

	p := pipeline.New("edge")
	frames := p.From(video.ReadY4M(clip))
	if _, err := gpu.Count(); err == nil {
		frames = frames.Then(stages.ToGPU(0))
	}
	frames.To(stages.Publish(nc, stream))
	return p.Run(context.Background())
}
