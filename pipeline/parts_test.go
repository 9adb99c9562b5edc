package pipeline_test

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
)

// writer returns a source that passes one draft to each function, which must send or discard it.
func writer(format pipeline.Format, writes ...func(pipeline.Draft) error) pipeline.Source {
	return pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
		out, err := env.NewOutput(pipeline.OutputConfig{Format: format, Slots: 1}) // so that a frame would show what the last one left
		for i := 0; err == nil && i < len(writes); i++ {
			var d pipeline.Draft
			if d, err = out.Claim(ctx); err == nil {
				err = writes[i](d)
			}
		}
		return err
	})
}

// rewriter returns a processor that passes each frame to write, with a draft that has inherited from it.
func rewriter(format pipeline.Format, write func(pipeline.Frame, pipeline.Draft) error) pipeline.Processor {
	return pipeline.ProcessorFunc(func(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
		out, err := env.NewOutput(pipeline.OutputConfig{Format: format, Slots: 1})
		return func(ctx context.Context, f pipeline.Frame) error {
			d, err := out.Claim(ctx)
			if err != nil {
				return err
			}
			return write(f, d)
		}, err
	})
}

func sendWhole(_ pipeline.Frame, d pipeline.Draft) error { return d.SendRows() }

// inspect calls look with each of a source's frames.
func inspect(t *testing.T, source pipeline.Source, look func(pipeline.Frame)) {
	t.Helper()
	testenv.NoError(t, pipelinetest.Into(t.Context(), source, pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
		look(f)
		return nil
	})))
}

func wantErrorWith(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want an error with %q", err, text)
	}
}

// The parts take 300, 4 and 160 bytes, so they start at 0, 512 and 768.
var threeParts = pipeline.Format{Parts: []pipeline.Format{
	{Name: "mask", Shape: []int{3, 100}},
	{Name: "score", Type: pipeline.Float32, Shape: []int{1}},
	{Name: "boxes", Type: pipeline.Float32, Shape: []int{10, 4}, VariableRows: true},
}}

func TestPartsAreLaidOutOn256Bytes(t *testing.T) {
	f := testenv.Must(threeParts.Complete())
	if offsets := []int{f.PartOffset(0), f.PartOffset(1), f.PartOffset(2)}; !slices.Equal(offsets, []int{0, 512, 768}) || f.Size != 928 {
		t.Errorf("%d bytes, with parts at %v", f.Size, offsets)
	}
	if again := testenv.Must(f.Complete()); !again.Equal(f) || threeParts.Parts[0].Size != 0 {
		t.Errorf("completing it again gave %+v, and the original is now %+v", again, threeParts)
	}
	if want := "{mask: uint8[3×100], score: float32[1], boxes: float32[≤10×4]}"; f.String() != want {
		t.Errorf("it is shown as %s", f)
	}
}

func TestBadDeclarationsAreRefused(t *testing.T) {
	type parts = []pipeline.Format
	many, entries := make(parts, 65), map[string]int{}
	for i := range 257 {
		entries[fmt.Sprint(i)] = 1
	}
	for text, f := range map[string]pipeline.Format{
		"65 parts: the limit is 64":      {Parts: many},
		"two parts have that name":       {Parts: parts{{Name: "a", Size: 1}, {Name: "a", Size: 1}}},
		`the part "": a name must be`:    {Parts: parts{{Size: 1}}},
		`the part "../a": a name must`:   {Parts: parts{{Name: "../a", Size: 1}}},
		"only a whole frame has parts":   {Parts: parts{{Name: "a", Size: 1, Items: 1}}},
		"no type, shape or rows":         {Type: pipeline.Float32, Parts: parts{{Name: "a", Size: 1}}},
		`the part "a": the shape [0]`:    {Parts: parts{{Name: "a"}}},
		`the parts up to "b" need`:       {Parts: parts{{Name: "a", Size: 1 << 30}, {Name: "b", Size: 1}}},
		"bytes of attributes":            {Parts: parts{{Name: "a", Size: 1, Kind: strings.Repeat("k", 8<<20)}, {Name: "b", Size: 1, Kind: strings.Repeat("k", 8<<20)}}},
		"257 metadata entries":           {Size: 1, Metadata: entries},
		`"a" is declared with 0 bytes`:   {Size: 1, Metadata: map[string]int{"a": 0}},
		`entry "a\n": a name must be`:    {Size: 1, Metadata: map[string]int{"a\n": 1}},
		"65537 bytes of named metadata":  {Size: 1, Metadata: map[string]int{"a": 65536, "b": 1}},
		"-1 items":                       {Size: 1, Items: -1},
		"4097 items":                     {Size: 1, Items: 4097},
		"64 items with their metadata n": {Size: 1, Items: 64, Metadata: map[string]int{"a": 65536}},
	} {
		_, err := f.Complete()
		wantErrorWith(t, err, text)
	}
}

// The lengths are NumPy's: for a = as_strided(x, shape, strides), the distance between byte_bounds(a[:rows]).
func TestRowsFollowNumPysStrides(t *testing.T) {
	for name, c := range map[string]struct {
		format pipeline.Format
		bytes  []int // for 0 rows, 1 row, and so on
	}{
		"dense":        {pipeline.Format{Type: pipeline.Float32, Shape: []int{3, 2, 5}}, []int{0, 40, 80, 120}},
		"a vector":     {pipeline.Format{Type: pipeline.Int16, Shape: []int{3}}, []int{0, 2, 4, 6}},
		"padded rows":  {pipeline.Format{Shape: []int{3, 5}, Strides: []int{8, 1}}, []int{0, 5, 13, 21}},
		"every second": {pipeline.Format{Type: pipeline.Int16, Shape: []int{2, 3}, Strides: []int{16, 4}}, []int{0, 10, 26}},
		"column-major": {pipeline.Format{Type: pipeline.Float32, Shape: []int{3, 4}, Strides: []int{4, 12}}, []int{0, 40, 44, 48}},
	} {
		f := testenv.Must(c.format.Complete())
		for rows, want := range c.bytes {
			if got, err := f.RowBytes(rows); got != want || err != nil || f.Rows(want) != rows || rows > 0 && f.Rows(want-1) != rows-1 {
				t.Errorf("%s: %d rows take %d bytes (%v), want %d, which holds %d rows", name, rows, got, err, want, f.Rows(want))
			}
		}
		if got := f.Rows(1000); got != f.Shape[0] {
			t.Errorf("%s: more bytes than the shape needs hold %d rows", name, got)
		}
	}
}

func TestARowCountThatALengthCannotCarryIsRefused(t *testing.T) {
	broadcast := pipeline.Format{Shape: []int{5, 2}, Strides: []int{0, 1}, VariableRows: true}
	_, err := pipelinetest.Run(t.Context(), writer(broadcast, func(d pipeline.Draft) error { return d.SendRows(2) }))
	wantErrorWith(t, err, "a stride of 0")
}

func TestSendRowsAndSendParts(t *testing.T) {
	const absent = pipeline.Absent
	cases := []struct {
		send   func(pipeline.Draft) error
		rows   []int
		length int
	}{
		{func(d pipeline.Draft) error { return d.SendRows(2) }, []int{3, 1, 2}, 800},
		{func(d pipeline.Draft) error { return d.Send(928) }, []int{3, 1, 10}, 928},
		{func(d pipeline.Draft) error { return d.SendRows(0) }, []int{3, 1, 0}, 516},
		{func(d pipeline.Draft) error { return d.SendRows() }, []int{3, 1, 10}, 928},
		{func(d pipeline.Draft) error { return d.SendRows(absent) }, []int{3, 1, absent}, 516},
		{func(d pipeline.Draft) error { return d.SendRows(1, absent, 1) }, []int{1, absent, 1}, 784},
		{func(d pipeline.Draft) error { return d.Send(250) }, []int{2, 0, 0}, 250},
		{func(d pipeline.Draft) error { return d.SendParts(absent, 4, 0) }, []int{absent, 1, 0}, 516},
		{func(d pipeline.Draft) error { return d.SendParts(absent, absent, absent) }, []int{absent, absent, absent}, 0},
	}
	var writes []func(pipeline.Draft) error
	for _, c := range cases {
		writes = append(writes, func(d pipeline.Draft) error {
			for _, part := range threeParts.Parts {
				data := d.Part(part.Name).Bytes()
				copy(data, bytes.Repeat([]byte(part.Name[:1]), len(data)))
			}
			return c.send(d)
		})
	}
	inspect(t, writer(threeParts, writes...), func(f pipeline.Frame) {
		var rows []int
		for _, format := range threeParts.Parts {
			part := f.Part(format.Name)
			if !part.Present {
				part.Rows = absent
			} else if bytes.Count(part.Data.Bytes(), []byte(format.Name[:1])) != part.Data.Len() {
				t.Errorf("frame %d: %s holds %q", f.Sequence(), format.Name, part.Data.Bytes())
			}
			rows = append(rows, part.Rows)
		}
		if c := cases[f.Sequence()]; !slices.Equal(rows, c.rows) || f.Data().Len() != c.length || f.Part("other").Present {
			t.Errorf("frame %d has %v rows in %d bytes, want %v in %d", f.Sequence(), rows, f.Data().Len(), c.rows, c.length)
		}
	})
}

// A picture's shape may describe only its first plane.
func TestAWholePartKeepsTheBytesBeyondItsShape(t *testing.T) {
	picture := pipeline.Format{Name: "picture", Shape: []int{4, 4}, Size: 24}
	withBoxes := pipeline.Format{Parts: []pipeline.Format{picture, threeParts.Parts[2]}}
	inspect(t, writer(withBoxes, func(d pipeline.Draft) error { return d.SendRows(1) }), func(f pipeline.Frame) {
		if got := f.Part("picture"); got.Data.Len() != 24 || got.Rows != 4 {
			t.Errorf("%d rows in %d bytes", got.Rows, got.Data.Len())
		}
	})
}

func TestAFrameWithoutPartsHasRowsToo(t *testing.T) {
	write := func(d pipeline.Draft) error {
		copy(d.Data().Bytes(), []byte{0, 0, 0x80, 0x3f, 0, 0, 0, 0xc0}) // 1 and -2, by IEEE 754
		return d.SendRows(1)
	}
	inspect(t, writer(pipeline.Format{Type: pipeline.Float32, Shape: []int{9, 2}, VariableRows: true}, write), func(f pipeline.Frame) {
		if got := pipeline.Elements[float32](f.Data()); f.Rows() != 1 || !slices.Equal(got, []float32{1, -2}) {
			t.Errorf("%d rows: %v", f.Rows(), got)
		}
		if got := pipeline.Elements[float32](f.Part("none").Data); got != nil {
			t.Errorf("an absent part holds %v", got)
		}
	})
}

// The ring has one slot, so the frame after the refused one shows that the slot came back, and clean.
func TestAStageThatGoesBeyondItsPartsIsRefused(t *testing.T) {
	for text, send := range map[string]func(pipeline.Draft) error{
		"send 11 rows, but boxes: float32[≤10×4] declares from 0 to 10": func(d pipeline.Draft) error { return d.SendRows(11) },
		"send -2 rows":      func(d pipeline.Draft) error { return d.SendRows(3, 1, -2) },
		"send 2 row counts": func(d pipeline.Draft) error { return d.SendRows(3, 1) },
		`send 5 bytes of the part "score", which is declared to have from 0 to 4`: func(d pipeline.Draft) error { return d.SendParts(0, 5, 0) },
		`bytes of the part "mask"`:  func(d pipeline.Draft) error { return d.SendParts(1<<32+1, 0, 0) },
		"send 4 parts":              func(d pipeline.Draft) error { return d.SendParts(0, 0, 0, 0) },
		"send a frame of 929 bytes": func(d pipeline.Draft) error { return d.Send(929) },
	} {
		out, err := pipelinetest.Run(t.Context(), writer(threeParts,
			func(d pipeline.Draft) error { wantErrorWith(t, send(d), text); return nil },
			func(d pipeline.Draft) error { return d.Send(928) }))
		if err != nil || len(out.Frames) != 1 || len(out.Frames[0].Parts["boxes"]) != 160 {
			t.Errorf("after %q: %d frames, and %v", text, len(out.Frames), err)
		}
	}
	_, err := pipelinetest.Run(t.Context(), writer(threeParts, func(d pipeline.Draft) error {
		defer d.Discard()
		d.Part("labels")
		return nil
	}))
	wantErrorWith(t, err, `write the part "labels"`)
}

func TestPartLengthsAreInheritedOnlyByTheSameParts(t *testing.T) {
	source := writer(threeParts, func(d pipeline.Draft) error { return d.SendRows(3, pipeline.Absent, 2) })
	sendAll := func(_ pipeline.Frame, d pipeline.Draft) error { return d.Send(d.Data().Len()) }
	same := testenv.Must(pipelinetest.Run(t.Context(), source, rewriter(threeParts, sendAll))).Frames[0].Parts
	if _, present := same["score"]; present || len(same["boxes"]) != 32 {
		t.Errorf("the same parts: %v", same)
	}
	other := pipeline.Format{Parts: slices.Clone(threeParts.Parts)}
	other.Parts[0].Name = "depth"
	if got := testenv.Must(pipelinetest.Run(t.Context(), source, rewriter(other, sendAll))).Frames[0].Parts; len(got["score"]) != 4 || len(got["boxes"]) != 160 {
		t.Errorf("other parts: %v", got)
	}
}
