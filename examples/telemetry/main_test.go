package main

import (
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/penstock-go/penstock/internal/test/otlptest"
	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
	"github.com/penstock-go/penstock/stages/video"
)

func TestTheCollectorGetsSpansAndMetrics(t *testing.T) {
	const frames = 5
	url, collector := proctest.NATS(t), otlptest.Start(t, "http/protobuf")
	for _, v := range append(collector.Variables, "NATS_URL="+url) {
		name, value, _ := strings.Cut(v, "=")
		t.Setenv(name, value)
	}
	camera := pipeline.New("camera")
	camera.From(video.Pattern(video.Layout{Width: 64, Height: 48, Pixels: video.NV12}, video.Frames(frames))).To(stages.Publish(proctest.Connect(t, url), "cam"))
	group, ctx := errgroup.WithContext(t.Context())
	group.Go(func() error { return camera.Run(ctx) })
	group.Go(func() error { return run(ctx, "cam") })
	testenv.NoError(t, group.Wait())

	spans := map[string]int{}
	for _, s := range collector.Spans() {
		spans[s.Service+" "+s.Name]++
	}
	if spans["detector transfer"] != frames || spans["detector tensor"] != frames || spans["detector model"] != frames {
		t.Errorf("the spans are %v", spans)
	}
	if got := collector.Metric("detector", "penstock.frames").GetSum().GetDataPoints(); len(got) != 1 || got[0].GetAsDouble() != frames {
		t.Errorf("the frames are %v", got)
	}
	for _, name := range []string{"penstock.latency", "penstock.sink.age"} {
		if got := collector.Metric("detector", name).GetHistogram().GetDataPoints(); len(got) != 1 || got[0].Count != frames {
			t.Errorf("%s is %v", name, got)
		}
	}
	if got := collector.Metric("detector", "penstock.stage.busy").GetSum().GetDataPoints(); len(got) != 3 {
		t.Errorf("the stages' times are %v", got)
	}
}
