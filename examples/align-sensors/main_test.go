package main

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
	"github.com/penstock-go/penstock/stages/radar"
)

// sensor appears after a delay, and sends the same data n times. Its clock is ahead of the host's.
func sensor(format pipeline.Format, data []byte, delay, period, ahead time.Duration, n int) pipeline.SourceFunc {
	return func(ctx context.Context, env *pipeline.Env) error {
		time.Sleep(delay)
		out, err := env.NewOutput(pipeline.OutputConfig{Format: format, Live: true})
		for ; n > 0 && err == nil; n-- {
			d := testenv.Must(out.Claim(ctx))
			d.SetCaptured(time.Now().Add(ahead))
			err = d.Send(copy(d.Data().Bytes(), data))
			time.Sleep(period)
		}
		return err
	}
}

// The camera has its own clock, and appears a second late. Its pictures are 5 ms after every radar frame, and between them.
func TestEachRadarFrameGetsItsPicture(t *testing.T) {
	const ms = time.Millisecond
	scene := testenv.Must(pipelinetest.Run(t.Context(), radar.Pattern(radar.NewScene(radar.DefaultProfile()), radar.Frames(1))))
	var out strings.Builder
	synctest.Test(t, func(t *testing.T) {
		p := pipeline.New("test")
		chirps := sensor(scene.Format, scene.Frames[0].Data, 0, 100*ms, 0, 20)
		pictures := sensor(pipeline.Format{Size: 4, Clock: pipeline.DeviceClock}, []byte("wxyz"), 1005*ms, 50*ms, -1e17, 20)
		fuse(p, p.From(chirps), p.From(pictures), &out)
		testenv.NoError(t, p.Run(t.Context()))
	})
	want := ""
	for n := range 20 {
		if want += fmt.Sprintf("radar frame %2d: 3 detections, ", n); n < 14 { // the camera's clock takes eight frames to measure
			want += "no picture\n"
		} else {
			want += fmt.Sprintf("picture %d of 4 bytes at +5 ms\n", 2*(n-10))
		}
	}
	if out.String() != want {
		t.Errorf("got\n%swant\n%s", &out, want)
	}
}
