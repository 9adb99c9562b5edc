// Radar sends raw radar frames from an edge server to a core server, which turns them into detections.
//
//	penstock serve &
//	go run ./examples/radar edge &    # or: edge -cfg awr1843.cfg -adc adc_data.bin
//	go run ./examples/radar core
//
// With no recording the edge simulates three targets. The chirp profile travels with the stream, so the
// core needs no settings. With no GPU the core runs on the host. Set NATS_URL to choose the NATS server.
package main

import (
	"context"
	"flag"
	"fmt"
	"io"
	"log"
	"os"

	"github.com/nats-io/nats.go"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
	"github.com/penstock-go/penstock/stages/radar"
)

const stream = "site.radar0"

func edge(ctx context.Context, nc *nats.Conn, cfg, adc string) error {
	source := radar.Pattern(radar.NewScene(radar.DefaultProfile()), radar.Frames(20))
	if cfg != "" || adc != "" {
		profile, err := radar.LoadProfile(cfg)
		if err != nil {
			return fmt.Errorf("-cfg: %w", err)
		}
		file, err := os.Open(adc)
		if err != nil {
			return fmt.Errorf("-adc: %w", err)
		}
		defer file.Close()
		source = radar.ReadADC(file, profile)
	}
	p := pipeline.New("edge")
	p.From(source).To(stages.Publish(nc, stream, stages.WaitFor(1)))
	return p.Run(ctx)
}

func core(ctx context.Context, nc *nats.Conn, w io.Writer) error {
	var options []stages.SubscribeOption
	if _, err := gpu.Count(); err == nil {
		options = append(options, stages.OnGPU(0))
	} else {
		log.Printf("running on the host: %v", err)
	}
	var found []radar.Detection
	p := pipeline.New("core")
	p.From(stages.Subscribe(nc, stream, options...)).
		Then(radar.RangeDoppler(radar.RemoveClutter())).
		Then(radar.CFAR(1e-9)).
		To(pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
			found = radar.AppendDetections(found[:0], f.Data().Bytes())
			for _, d := range found {
				fmt.Fprintf(w, "frame %3d: %6.2f m %+6.2f m/s %3.0f dB\n", f.Sequence(), d.Range, d.Speed, d.SNR)
			}
			return nil
		}))
	return p.Run(ctx)
}

func main() {
	cfg := flag.String("cfg", "", "edge: the radar's .cfg file")
	adc := flag.String("adc", "", "edge: its recording")
	if len(os.Args) < 2 || os.Args[1] != "edge" && os.Args[1] != "core" {
		log.Fatal("usage: radar edge|core [flags]")
	}
	_ = flag.CommandLine.Parse(os.Args[2:]) // exits if a flag is wrong
	nc, err := stages.Connect("")           // "" means $NATS_URL, or else this host
	if err != nil {
		log.Fatal(err)
	}
	if os.Args[1] == "edge" {
		err = edge(context.Background(), nc, *cfg, *adc)
	} else {
		err = core(context.Background(), nc, os.Stdout)
	}
	nc.Close()
	if err != nil {
		log.Fatal(err)
	}
}
