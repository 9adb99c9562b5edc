package stages_test

import (
	"context"
	"io"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
	"github.com/penstock-go/penstock/stages/radar"
	"github.com/penstock-go/penstock/stages/video"
)

func TestOnlyRecordersKeepStaleFrames(t *testing.T) {
	dir := t.TempDir()
	create := func(name string) *os.File {
		file := testenv.Must(os.Create(filepath.Join(dir, name)))
		t.Cleanup(func() { file.Close() })
		return file
	}
	reader, pipe, err := os.Pipe() // its buffer holds all that is written here
	testenv.NoError(t, err)
	defer reader.Close()
	defer pipe.Close()
	picture := testenv.Must(testenv.Must(video.ParseLayout("2x2:mono")).Format())
	iq := testenv.Must(radar.IQ{Type: pipeline.Int16, Samples: 2}.Format())
	for name, c := range map[string]struct {
		sink    pipeline.Sink
		format  pipeline.Format
		records bool
	}{
		"raw":        {stages.WriteRaw(create("raw")), picture, true},
		"npy":        {stages.WriteNPY(create("npy")), picture, true},
		"npz":        {stages.WriteNPZ(filepath.Join(dir, "npz")), picture, true},
		"jsonl":      {stages.WriteJSONL(io.Discard), picture, true},
		"y4m":        {video.WriteY4M(create("y4m")), picture, true},
		"sigmf":      {radar.WriteSigMF(filepath.Join(dir, "iq.sigmf-meta")), iq, true},
		"detections": {radar.WriteJSONL(create("jsonl")), pipeline.Format{Kind: radar.DetectionsKind, Type: pipeline.Float32, Shape: []int{1, 6}}, true},
		"png":        {video.WritePNG(filepath.Join(dir, "png")), picture, false},
		"pipe":       {video.WriteY4M(pipe), picture, false},
	} {
		synctest.Test(t, func(t *testing.T) {
			p := pipeline.New("burst")
			p.From(pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
				out, err := env.NewOutput(pipeline.OutputConfig{Format: c.format, Slots: 8, Live: true, Freshness: pipeline.Freshness{Limit: 250 * time.Millisecond}})
				for i := 0; i < 8 && err == nil; i++ {
					err = testenv.Must(out.Claim(ctx)).Send(out.Format().Size)
				}
				return err
			})).Then(stages.Filter(func(pipeline.Frame) bool { time.Sleep(time.Second); return true })).To(c.sink)
			if err := p.Run(t.Context()); err != nil || (p.Dropped()[pipeline.Stale] == 0) != c.records {
				t.Errorf("%s: dropped %v: %v", name, p.Dropped(), err)
			}
		})
	}
}
