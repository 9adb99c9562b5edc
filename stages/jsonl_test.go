package stages_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"math"
	"regexp"
	"strings"
	"testing"

	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
	"github.com/penstock-go/penstock/stages"
	"github.com/penstock-go/penstock/stages/radar"
)

// jsonLines returns what WriteJSONL writes, having checked that each line is JSON.
func jsonLines(t *testing.T, source pipeline.Source, processors ...pipeline.Processor) string {
	t.Helper()
	var out bytes.Buffer
	testenv.NoError(t, runInto(t, stages.WriteJSONL(&out), source, processors...))
	for line := range bytes.Lines(out.Bytes()) {
		if !json.Valid(line) {
			t.Errorf("not JSON: %s", line)
		}
	}
	return out.String()
}

func TestJSONLHasEachPartsOwnRows(t *testing.T) {
	got := regexp.MustCompile(`"epoch":\d+`).ReplaceAllString(jsonLines(t, results()), `"epoch":E`)
	const want = `{"stream":"","epoch":E,"sequence":4,"captured":"1970-01-01T00:00:01.5Z","captured_ns":1500000000,"flags":0,"metadata":{"model":"v8"},` +
		`"parts":{"boxes":[[1,2],[-3,4]],"mask":[[1,0],[0,1]],"score":[0.5]}}
{"stream":"","epoch":E,"sequence":6,"captured":"1970-01-01T00:00:02Z","captured_ns":2000000000,"flags":65537,"incomplete":true,` +
		`"parts":{"boxes":[],"mask":null,"score":[0.25]}}
`
	if got != want {
		t.Errorf("got\n%swant\n%s", got, want)
	}
}

func TestJSONLWritesEveryTypeAndLayout(t *testing.T) {
	type f = pipeline.Format
	for _, c := range []struct {
		format f
		data   []byte
		want   string
	}{
		{f{Type: pipeline.Bool}, []byte{0, 1}, `[false,true]`},
		{f{Type: pipeline.Int8}, []byte{128, 127}, `[-128,127]`},
		{f{Type: pipeline.Uint16}, []byte{255, 255}, `[65535]`},
		{f{Type: pipeline.Int32}, littleEndian[int32](math.MinInt32), `[-2147483648]`},
		{f{Type: pipeline.Uint32}, littleEndian[int32](-1), `[4294967295]`},
		{f{Type: pipeline.Int64}, littleEndian[int64](math.MinInt64, 1<<53+1), `[-9223372036854775808,9007199254740993]`},
		{f{Type: pipeline.Uint64}, littleEndian[int64](-1), `[18446744073709551615]`},
		{f{Type: pipeline.Float16}, littleEndian[uint16](0x3c00, 0xc100, 0x7bff, 0x0001, 0x7c00, 0x7e00), `[1,-2.5,65504,5.9604645e-08,"Infinity","NaN"]`},
		{f{Type: pipeline.BFloat16}, littleEndian[uint16](0x3f80, 0x4049, 0xff80), `[1,3.140625,"-Infinity"]`},
		{f{Type: pipeline.Float32}, littleEndian[float32](0.1, math.MaxFloat32), `[0.1,3.4028235e+38]`},
		{f{Type: pipeline.Float64}, littleEndian(math.Pi, math.NaN()), `[3.141592653589793,"NaN"]`},
		{f{Type: pipeline.ComplexInt8}, []byte{1, 255}, `[[1,-1]]`},
		{f{Type: pipeline.ComplexInt16}, littleEndian[int16](-300, 2), `[[-300,2]]`},
		{f{Type: pipeline.Complex64}, littleEndian[complex64](0.1 - 2i), `[[0.1,-2]]`},
		{f{Type: pipeline.Complex128}, littleEndian(1.5+0.1i, 0), `[[1.5,0.1],[0,0]]`},
		{f{Type: "float8", Shape: []int{1}, Size: 2}, []byte{1, 2}, `[1,2]`},
		{f{Shape: []int{2, 1, 2}}, []byte{1, 2, 3, 4}, `[[[1,2]],[[3,4]]]`},
		{f{Shape: []int{2, 2}, Strides: []int{1, 2}}, []byte{1, 2, 3, 4}, `[[1,3],[2,4]]`},
		{f{Shape: []int{3, 2}, Strides: []int{3, 1}, VariableRows: true}, []byte{1, 2, 0, 3, 4}, `[[1,2],[3,4]]`},
		{f{Shape: []int{2}, Strides: []int{0}}, []byte{5}, `[5,5]`},
		{f{Shape: []int{2}, Size: 3}, []byte{1, 2, 3}, `[1,2]`},
		{f{Size: 4}, nil, `[]`},
		{f{Shape: []int{1, 2}, Attrs: map[string]string{"columns": `x,"y"`}}, []byte{1, 2}, `[{"x":1,"\"y\"":2}]`},
		{f{Shape: []int{1, 2}, Attrs: map[string]string{"columns": "x,x"}}, []byte{1, 2}, `[[1,2]]`},
		{f{Shape: []int{1, 1}}, []byte{1}, `[[1]]`},
	} {
		if got := jsonLines(t, pipelinetest.Feed(c.format, c.data)); !strings.HasSuffix(got, `,"data":`+c.want+"}\n") {
			t.Errorf("%s: got %s, want %s", c.format, got, c.want)
		}
	}
}

func TestJSONLKeepsMetadataAndItemsExactly(t *testing.T) {
	const text = "é \"a\\b\"\n\t<\u2028"
	format := pipeline.Format{Size: 3, Clock: pipeline.TAI, Metadata: map[string]int{"text": 32, "pose": 8}}
	got := jsonLines(t, sending(format, 5, func(d pipeline.Draft) error {
		return errors.Join(d.SetNamedMetadata("text", []byte(text)), d.SetNamedMetadata("pose", []byte{0xff, 1}), d.SetMetadata([]byte{0}), d.Send(3))
	}), asItem)
	const metadata = `"metadata":{"":{"base64":"AA=="},"pose":{"base64":"/wE="},"text":"é \"a\\b\"\n\u0009<\u2028"}`
	if want := metadata + `,"items":[{"index":1,"stream":"cam","epoch":9,"sequence":5,"captured_ns":5000000000,"offset_ns":-1000000,"flags":0,"bytes":3,` +
		metadata + `}],"data":[7]}` + "\n"; !strings.HasSuffix(got, want) {
		t.Errorf("got\n%swant it to end in\n%s", got, want)
	}
	if got := jsonLines(t, sending(format, 5, withData(nil))); got != `{"stream":"cam","epoch":9,"sequence":5,"clock":"tai","captured_ns":5000000000,"flags":0,"data":[]}`+"\n" {
		t.Errorf("got %s", got)
	}
}

func TestJSONLNamesDetectionsAndDescribesAPicture(t *testing.T) {
	scene := radar.Pattern(radar.NewScene(radar.DefaultProfile()), radar.Frames(1))
	detections := testenv.Must(pipelinetest.Run(t.Context(), scene, radar.RangeDoppler(), radar.CFAR(1e-6))).Format
	if detections.Name = "radar"; !detections.VariableRows {
		t.Error("CFAR does not declare that its rows vary")
	}
	in := pipelinetest.Feed(pipeline.Format{Parts: []pipeline.Format{detections, {Name: "cam", Kind: "video", Shape: []int{360, 640}}}})
	in.Frames = []pipelinetest.Frame{
		{Parts: map[string][]byte{"radar": littleEndian[float32](2.5, -1, 100, 20, 60, -7), "cam": make([]byte, 360*640)}},
		{Parts: map[string][]byte{"radar": {}}},
	}
	got := jsonLines(t, in)
	for _, want := range []string{
		`{"radar":[{"range_m":2.5,"speed_mps":-1,"power_db":100,"snr_db":20,"range_bin":60,"doppler_bin":-7}],"cam":{"omitted":"video uint8[360×640]"}}`,
		`{"radar":[],"cam":null}`,
	} {
		if !strings.Contains(got, want) {
			t.Errorf("got %s without %s", got, want)
		}
	}
}

func TestJSONLLeavesOutTheZerosThatFillABatch(t *testing.T) {
	if got := jsonLines(t, results(), stages.Batch(3, 0)); !strings.HasSuffix(got,
		`"parts":{"boxes":[[[1,2],[-3,4]],[]],"mask":[[[1,0],[0,1]],null],"score":[[0.5],[0.25]]}}`+"\n") || !strings.Contains(got, `"part_bytes":[0,-1,4]`) {
		t.Errorf("got %s", got)
	}
	in := pipelinetest.Feed(pipeline.Format{Shape: []int{2, 2}, Strides: []int{3, 1}, VariableRows: true}, []byte{1, 2}, []byte{3, 4, 9, 5})
	if got := jsonLines(t, in, stages.Batch(2, 0)); !strings.HasSuffix(got, `"data":[[[1,2]],[[3,4],[5,0]]]}`+"\n") {
		t.Errorf("got %s", got)
	}
}

func TestJSONLRefusesWhatItCannotHold(t *testing.T) {
	var out bytes.Buffer
	write := func(f pipeline.Format, frames ...[]byte) error {
		return pipelinetest.Into(t.Context(), pipelinetest.Feed(f, frames...), stages.WriteJSONL(&out))
	}
	testenv.NoError(t, write(pipeline.Format{Size: 65536}))
	refused(t, write(pipeline.Format{Kind: "video", Size: 65537}), "65537 values a frame, and JSON lines take up to 65536: write a .npz file")
	refused(t, write(pipeline.Format{Parts: []pipeline.Format{{Name: "a", Size: 65536}, {Name: "b", Size: 1}}}), ".npz")
	refused(t, write(pipeline.Format{Shape: []int{1 << 20, 1 << 20}, Strides: []int{0, 0}}), "over 1 GiB")
	refused(t, write(pipeline.Format{Shape: []int{2, 2}}, []byte("abc")), "end within a row")
	if out.Len() > 0 {
		t.Errorf("it wrote %s", &out)
	}
}
