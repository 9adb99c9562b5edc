package radar_test

import (
	"context"
	"fmt"
	"log"

	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages/radar"
)

// A simulated target is found again, at its range and speed.
func Example() {
	scene := radar.NewScene(radar.DefaultProfile())
	scene.Targets = []radar.Target{{Range: 6, Speed: -2, Amplitude: 200}}

	p := pipeline.New("example")
	p.From(radar.Pattern(scene, radar.Frames(1))).
		Then(radar.RangeDoppler()).
		Then(radar.CFAR(1e-9)).
		To(pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
			for _, d := range radar.AppendDetections(nil, f.Data().Bytes()) {
				fmt.Printf("%.0f m, %.0f m/s\n", d.Range, d.Speed)
			}
			return nil
		}))
	if err := p.Run(context.Background()); err != nil {
		log.Fatal(err)
	}
	// Output: 6 m, -2 m/s
}
