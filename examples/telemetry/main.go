// Telemetry exports the traces and metrics of a Go program, and prints its stages' figures at the end.
//
//	penstock produce site.cam0 pattern:video --fps 30 --frames 300 &
//	OTEL_EXPORTER_OTLP_ENDPOINT=http://localhost:4318 go run ./examples/telemetry site.cam0
//
// With OTEL_METRICS_EXPORTER=prometheus, it serves its metrics on localhost:9464. With no OTEL_ variable, it exports nothing.
package main

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
	"github.com/penstock-go/penstock/stages/video"
	"github.com/penstock-go/penstock/telemetry"
)

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: telemetry STREAM")
	}
	if err := run(context.Background(), os.Args[1]); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, stream string) error {
	t, err := telemetry.Start("detector")
	if err != nil {
		return err
	}
	defer t.Stop()
	nc, err := stages.Connect("") // "" means $NATS_URL, or else this host
	if err != nil {
		return err
	}
	defer nc.Close()

	p := pipeline.New("yard", t.Option())
	p.From(stages.Subscribe(nc, stream)).
		Then(video.Tensor(pipeline.Float16, video.Resize(224, 224))).Named("tensor").
		To(pipeline.SinkFunc(func(context.Context, pipeline.Frame) error {
			return nil // run your model here
		})).Named("model")
	err = p.Run(ctx)
	for _, s := range p.Stats()[1:] {
		fmt.Printf("%s: %v a frame, %.0f%% busy, frames %v old\n", s.Name, s.PerFrame.P50, 100*s.Busy, s.Age.P50)
	}
	return err
}
