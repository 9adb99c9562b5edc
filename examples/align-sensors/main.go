// Align-sensors pairs each radar frame's detections with the camera frame that was captured nearest
// to it. Both sensors are simulated. Use stages.Subscribe to receive real ones from other servers.
//
//	go run ./examples/align-sensors
//
// With no GPU, the radar's stages run on the host.
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"os"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
	"github.com/penstock-go/penstock/stages/radar"
	"github.com/penstock-go/penstock/stages/video"
)

// sensor makes a test pattern behave like a live sensor. It delays frame n until start + n×period, and sets that as its capture time.
func sensor(start time.Time, period time.Duration) pipeline.ProcessorFunc {
	return func(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
		out, err := env.NewOutput(pipeline.OutputConfig{Format: env.Inputs()[0].Format})
		return func(ctx context.Context, f pipeline.Frame) error {
			captured := start.Add(time.Duration(f.Sequence()) * period)
			time.Sleep(time.Until(captured))
			d, err := out.Claim(ctx)
			if err != nil {
				return err
			}
			d.SetCaptured(captured)
			return d.Send(copy(d.Data().Bytes(), f.Data().Bytes()))
		}, err
	}
}

func run(ctx context.Context, w io.Writer, deadline time.Duration) error {
	p, start := pipeline.New("align-sensors"), time.Now()

	// The camera stops before the radar does, so the last frames have no picture.
	pictures := p.From(video.Pattern(video.Layout{Width: 640, Height: 360, Pixels: video.NV12}, video.Frames(25))).
		Then(sensor(start, time.Second/30)).Named("camera")

	chirps := p.From(radar.Pattern(radar.NewScene(radar.DefaultProfile()), radar.Frames(20))).
		Then(sensor(start, time.Second/20)).Named("radar")
	if _, err := gpu.Open(0); err == nil {
		chirps = chirps.Then(stages.ToGPU(0))
	}
	detections := chirps.Then(radar.RangeDoppler()).Then(radar.CFAR(1e-9)).Then(stages.ToHost())

	align := stages.Align(stages.AlignConfig{Tolerance: 20 * time.Millisecond, Deadline: deadline})
	p.Join(align, detections, pictures).To(pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
		found, _, _ := stages.Part(f, 0) // Align always includes the first input
		fmt.Fprintf(w, "radar frame %2d: %d detections, ", f.Sequence(), len(radar.AppendDetections(nil, found.Bytes())))
		if picture, captured, ok := stages.Part(f, 1); ok {
			fmt.Fprintf(w, "a picture of %d bytes at %+d ms\n", picture.Len(), captured.Sub(f.Captured()).Milliseconds())
		} else {
			fmt.Fprintln(w, "no picture")
		}
		return nil
	}))
	err := p.Run(ctx)
	fmt.Fprintln(w, "pictures that matched nothing:", p.Dropped()["unmatched"])
	return err
}

func main() {
	if err := run(context.Background(), os.Stdout, 200*time.Millisecond); err != nil {
		log.Fatal(err)
	}
}
