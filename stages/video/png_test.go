package video

import (
	"bytes"
	"context"
	"image"
	"image/png"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
)

func readPNG(path string) (rgb []byte) {
	picture := testenv.Must(png.Decode(bytes.NewReader(testenv.Must(os.ReadFile(path))))).(*image.RGBA)
	for i := 0; i < len(picture.Pix); i += 4 {
		rgb = append(rgb, picture.Pix[i:i+3]...)
	}
	return rgb
}

func TestPNGHoldsTheLastFrame(t *testing.T) {
	source, dir := Pattern(testenv.Must(ParseLayout("33x17:v210")), Frames(4)), t.TempDir()
	testenv.NoError(t, pipelinetest.Into(t.Context(), source, WritePNG(filepath.Join(dir, "out.png"))))
	want := testenv.Must(pipelinetest.Run(t.Context(), source, RGB())).Frames[3].Data
	if !bytes.Equal(readPNG(filepath.Join(dir, "out.png")), want) || len(testenv.Must(os.ReadDir(dir))) != 1 {
		t.Error("the folder does not hold just the last frame")
	}
	wantError(t, pipelinetest.Into(t.Context(), source, WritePNG(dir)), "not a regular file")
	wantError(t, pipelinetest.Into(t.Context(), source, WritePNG(filepath.Join(dir, "no", "out.png"))), "no such file")
}

func TestPNGKeepsUpWhileItRuns(t *testing.T) {
	path := filepath.Join(t.TempDir(), "out.png")
	synctest.Test(t, func(t *testing.T) {
		in := pipelinetest.Feed(testenv.Must(testenv.Must(ParseLayout("1x1:mono:full")).Format()), []byte{10}, []byte{20})
		var seen []byte
		err := pipelinetest.Into(t.Context(), pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
			err := in.Produce(ctx, env)
			for range 2 {
				time.Sleep(600 * time.Millisecond)
				seen = append(seen, readPNG(path)[0])
			}
			return err
		}), WritePNG(path))
		if err != nil || !bytes.Equal(seen, []byte{10, 20}) {
			t.Errorf("saw %v: %v", seen, err)
		}
	})
}
