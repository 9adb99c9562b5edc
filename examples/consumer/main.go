// Consumer receives a stream into a GPU ring, or into host memory if there is no GPU, and prints
// each frame's address.
//
//	go run ./examples/consumer site.cam0
//
// It needs a NATS server, such as `penstock serve`, at $NATS_URL or on this host.
package main

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
)

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: consumer STREAM")
	}
	if err := run(os.Args[1]); err != nil {
		log.Fatal(err)
	}
}

func run(stream string) error {
	nc, err := stages.Connect("") // "" means $NATS_URL, or else this host
	if err != nil {
		return err
	}
	defer nc.Close()

	var options []stages.SubscribeOption
	if _, err := gpu.Count(); err == nil {
		options = append(options, stages.OnGPU(0))
	}
	subscriber := stages.Subscribe(nc, stream, options...)
	p := pipeline.New("core")
	p.From(subscriber).To(pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
		// The data is the ring slot that the frame arrived in, not a copy. It is valid until this function returns.
		data := f.Data()
		fmt.Printf("frame %d: %d bytes at %#x in %v memory\n", f.Sequence(), data.Len(), data.Addr(), data.Memory())
		return nil
	}))
	if err := p.Run(context.Background()); err != nil {
		return err
	}
	report := subscriber.Report()
	fmt.Printf("%d frames by %v\n", report.Frames, report.Path)
	return nil
}
