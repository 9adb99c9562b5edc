package stages_test

import (
	"bytes"
	"fmt"
	"io"
	"strings"
	"testing"

	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
	"github.com/penstock-go/penstock/stages"
)

func TestAFileGoesOnOnlyInTheSameLayout(t *testing.T) {
	picture := func(pixels string, shape ...int) pipeline.Format {
		return pipeline.Format{Kind: "video", Shape: shape, Attrs: map[string]string{"pixels": pixels}}
	}
	iq := func(samples int, name, value string) pipeline.Format {
		return pipeline.Format{Kind: "iq", Type: pipeline.ComplexInt8, Shape: []int{samples}, Attrs: map[string]string{name: value}}
	}
	for _, c := range []struct {
		first, next pipeline.Format
		refusal     string
	}{
		{picture("mono", 2, 2), picture("mono", 2, 2), ""},
		{picture("mono", 2, 2), picture("mono", 4, 1), "from video uint8[2×2] to video uint8[4×1]"},
		{picture("uyvy", 2, 2), picture("yuyv", 2, 2), `pixels changed from "uyvy" to "yuyv"`},
		{pipeline.Format{Size: 4}, pipeline.Format{Type: pipeline.Float32, Size: 4}, "from uint8[4] to float32[1]"},
		{pipeline.Format{Size: 4}, pipeline.Format{Size: 4, Metadata: map[string]int{"note": 4000}, Items: 2}, ""},
		{iq(2, "frequency_hz", "1e9"), iq(8, "frequency_hz", "2e9"), ""},
		{iq(2, "sample_rate", "1e6"), iq(2, "sample_rate", "2e6"), "sample_rate changed"},
	} {
		source := inTurn(pipelinetest.Feed(c.first, []byte("abcd")), pipelinetest.Feed(c.next, []byte("efgh")))
		want := "abcdefgh"
		if c.refusal != "" {
			want = "abcd"
		}
		var raw bytes.Buffer
		disk := newNPYDisk(t)
		for _, sink := range []pipeline.Sink{stages.WriteRaw(&raw), stages.WriteNPY(disk)} {
			if err := pipelinetest.Into(t.Context(), source, sink); (err == nil) != (c.refusal == "") || !strings.Contains(fmt.Sprint(err), c.refusal) {
				t.Errorf("%T, %s and then %s: %v", sink, c.first, c.next, err)
			}
		}
		if _, npy := disk.contents(); raw.String() != want || string(npy) != want {
			t.Errorf("%s and then %s: the files hold %q and %q", c.first, c.next, &raw, npy)
		}
	}
}

func TestNoFileTakesABatchThatWasPadded(t *testing.T) {
	var raw bytes.Buffer
	disk := newNPYDisk(t)
	for _, sink := range []pipeline.Sink{stages.WriteRaw(&raw), stages.WriteNPY(disk)} {
		p := pipeline.New("padded")
		p.From(pipelinetest.Feed(pipeline.Format{}, []byte("ab"), []byte("cd"), []byte("ef"), []byte("g"))).Then(stages.Batch(2, 0)).To(sink)
		if err := p.Run(t.Context()); !strings.Contains(fmt.Sprint(err), "padded with zeros") {
			t.Errorf("%T: %v", sink, err)
		}
	}
	if _, npy := disk.contents(); raw.String() != "abcd" || string(npy) != "abcd" {
		t.Errorf("the files hold %q and %q", &raw, npy)
	}
}

func TestNoFileLosesPartsOrRowCounts(t *testing.T) {
	for refusal, format := range map[string]pipeline.Format{
		"where each part is: write a .npz file":           results().Format,
		"how many rows each frame has: write a .npz file": {Shape: []int{4, 2}, VariableRows: true},
	} {
		for _, sink := range []pipeline.Sink{stages.WriteRaw(io.Discard), stages.WriteNPY(newNPYDisk(t))} {
			refused(t, pipelinetest.Into(t.Context(), pipelinetest.Feed(format), sink), refusal)
		}
	}
}
