// Camera-workers shares the frames of several cameras among a group of GPU workers. Each frame goes
// to one worker, which converts it to a tensor for a model. To use more GPUs or servers, start more workers.
//
//	penstock serve &
//	go run ./examples/camera-workers worker -gpu 0 &
//	go run ./examples/camera-workers worker -gpu 1 &
//	go run ./examples/camera-workers cameras -workers 2
//
// The cameras are test patterns. With no GPU a worker runs on the host. Set NATS_URL to choose the NATS server.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"os"
	"sync/atomic"

	"github.com/nats-io/nats.go"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
	"github.com/penstock-go/penstock/stages/video"
)

var streams = []string{"site.cam0", "site.cam1"}

func cameras(ctx context.Context, nc *nats.Conn, workers int, frames uint64) error {
	layout := video.Layout{Width: 1280, Height: 720, Pixels: video.NV12}
	p := pipeline.New("cameras")
	for _, stream := range streams {
		p.From(video.Pattern(layout, video.Frames(frames))).To(stages.Publish(nc, stream, stages.WaitFor(workers)))
	}
	return p.Run(ctx)
}

// worker processes its share of the frames until the cameras stop, and returns how many it got.
func worker(ctx context.Context, nc *nats.Conn, device int) (int64, error) {
	options := []stages.SubscribeOption{stages.Group("detectors"), stages.Slots(4)}
	if _, err := gpu.Count(); err == nil {
		options = append(options, stages.OnGPU(device))
	} else {
		log.Printf("running on the host: %v", err)
	}
	imageNet := video.Normalize([3]float64{0.485, 0.456, 0.406}, [3]float64{0.229, 0.224, 0.225})
	var frames atomic.Int64
	p := pipeline.New("worker")
	for _, stream := range streams {
		p.From(stages.Subscribe(nc, stream, options...)).
			Then(video.Tensor(pipeline.Float16, video.Resize(640, 360), imageNet)).
			To(pipeline.SinkFunc(func(context.Context, pipeline.Frame) error {
				// Run your model here. The frame's Data().Addr() points to 3 × 360 × 640 float16 values.
				frames.Add(1)
				return nil
			}))
	}
	err := p.Run(ctx)
	return frames.Load(), err
}

func main() {
	device := flag.Int("gpu", 0, "worker: the GPU to use")
	workers := flag.Int("workers", 1, "cameras: how many workers to wait for")
	frames := flag.Uint64("frames", 300, "cameras: how many frames each sends")
	if len(os.Args) < 2 || os.Args[1] != "cameras" && os.Args[1] != "worker" {
		log.Fatal("usage: camera-workers cameras|worker [flags]")
	}
	_ = flag.CommandLine.Parse(os.Args[2:]) // exits if a flag is wrong
	nc, err := stages.Connect("")           // "" means $NATS_URL, or else this host
	if err != nil {
		log.Fatal(err)
	}
	if os.Args[1] == "cameras" {
		err = cameras(context.Background(), nc, *workers, *frames)
	} else {
		var n int64
		n, err = worker(context.Background(), nc, *device)
		fmt.Println("this worker made", n, "tensors")
	}
	nc.Close()
	if err != nil {
		log.Fatal(err)
	}
}
