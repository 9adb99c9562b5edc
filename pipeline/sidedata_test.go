package pipeline_test

import (
	"bytes"
	"context"
	"encoding/hex"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
)

func unhex(text string) []byte {
	return testenv.Must(hex.DecodeString(strings.Join(strings.Fields(text), "")))
}

// These bytes were written from the tables in docs/internals/protocol.md. They are the side data of itemSource's frame,
// once it has become an item of a frame with five boxes that was ingested 5 ns later.
var (
	sideLengths  = unhex("2c010000 ffffffff 20000000")                       // 300, absent, 32
	sideMetadata = unhex("00 03000000 6f776e" + "04 02000000 6761696e 6869") // "": own, gain: hi
	sideFrame    = slices.Concat(unhex("0300 0100 13000000"), unhex("2c010000 04000000 50000000"), sideMetadata)
	sideItem     = slices.Concat(unhex(`
		0700000000000000 0800000000000000 0a1a711802000000 003665c4ffffffff fbffffffffffffff
		01000000 08000000 20030000 13000000
		00000000000000000000000000000000 0000000000000000 00 03 03 00
		63616d`), sideLengths, sideMetadata)
	sideExample = slices.Concat(sideFrame, sideItem)
	sideFormat  = pipeline.Format{Parts: threeParts.Parts, Metadata: map[string]int{"gain": 2}, Items: 2}
)

const sideLength = 768 + 5*16

func TestSideDataIsEncodedAsTheProtocolSays(t *testing.T) {
	p := pipeline.New("test")
	var got []byte
	p.From(itemSource("cam")).Then(rewriter(sideFormat, func(f pipeline.Frame, d pipeline.Draft) error {
		d.SetIngested(time.Unix(11, 17))
		return errors.Join(d.AddItem(f, 1, -time.Second), d.SendRows(5))
	})).To(pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
		got = f.AppendSideData([]byte("before"))
		return nil
	}))
	testenv.NoError(t, p.Run(t.Context()))
	if want := append([]byte("before"), sideExample...); !bytes.Equal(got, want) {
		t.Errorf("got  % x\nwant % x", got, want)
	}
	inspect(t, &counter{limit: 1}, func(f pipeline.Frame) {
		if got := f.AppendSideData(nil); len(got) > 0 {
			t.Errorf("a plain frame has % x", got)
		}
	})
}

func TestSideDataIsDecodedAsTheProtocolSays(t *testing.T) {
	data := slices.Clone(sideExample)
	copy(data[len(sideFrame)+56:], unhex("0102030405060708090a0b0c0d0e0f10 1112131415161718 01"))
	traced := slices.Clone(data)
	inspect(t, writer(sideFormat, func(d pipeline.Draft) error {
		d.SetIngested(time.Unix(100, 0)) // another host's clock
		err := d.SetSideData(data, sideLength)
		clear(data) // it must have been copied
		return errors.Join(err, d.Send(sideLength))
	}), func(f pipeline.Frame) {
		it := f.Items()[0]
		if f.Part("boxes").Rows != 5 || string(f.NamedMetadata("gain")) != "hi" || it.ID != (pipeline.ID{Stream: "cam", Epoch: 7, Sequence: 8}) ||
			it.Index != 1 || it.Offset != -time.Second || !it.Captured.Equal(time.Unix(9, 10)) || !it.Ingested.Equal(time.Unix(100, -5)) ||
			it.Flags != pipeline.OverRange || it.Length != 800 || it.PartLength(1) != pipeline.Absent || string(it.Metadata()) != "own" ||
			it.Trace.TraceID().String() != "0102030405060708090a0b0c0d0e0f10" || it.Trace.SpanID().String() != "1112131415161718" || !it.Trace.IsSampled() {
			t.Errorf("%d boxes, and the item %+v", f.Part("boxes").Rows, it)
		}
		if got := f.AppendSideData(nil); !bytes.Equal(got, traced) {
			t.Errorf("a relay would send % x", got)
		}
	})
}

func TestBadSideDataIsRefused(t *testing.T) {
	changed := func(at int, text string) []byte {
		b := slices.Clone(sideExample)
		copy(b[at:], unhex(text))
		return b
	}
	item := len(sideFrame)
	cases := map[string][]byte{
		`301 bytes of the part "mask"`:          changed(8, "2d010000"),
		`-2 bytes of the part "score"`:          changed(12, "feffffff"),
		"parts that end at byte 864 of 848":     changed(16, "60000000"),
		"1 parts, but":                          unhex("0100 0000 00000000 00000000"),
		"3 items, but its format declares 2":    changed(2, "0300"),
		"1 bytes after the end":                 append(slices.Clone(sideExample), 0),
		`"gaim", which is not declared`:         changed(item-3, "6d"),
		`3 bytes of the metadata entry "gain"`:  unhex("0000 0000 0c000000 04 03000000 6761696e 010203"),
		"65 bytes of metadata":                  append(unhex("0000 0000 46000000 00 41000000"), make([]byte, 65)...),
		"empty, repeated or out of order":       unhex("0000 0000 0c000000 00 01000000 01 00 01000000 02"),
		"ends in the middle of an entry":        unhex("0000 0000 05000000 00 ffffffff"),
		"an item with the index 2":              changed(item+40, "02000000"),
		"an item of 1073741825 bytes":           changed(item+48, "01000040"),
		"an item of 800 bytes with a part of 8": changed(item+87, "21030000"),
		`an item with the metadata entry`:       changed(len(sideExample)-3, "6d"),
	}
	var writes []func(pipeline.Draft) error
	for text, data := range cases {
		writes = append(writes, func(d pipeline.Draft) error {
			testenv.NoError(t, d.SetSideData(sideExample, sideLength))
			wantErrorWith(t, d.SetSideData(data, sideLength), text)
			return d.Send(sideLength)
		})
	}
	inspect(t, writer(sideFormat, writes...), func(f pipeline.Frame) {
		if left := f.AppendSideData(nil); len(left) > 0 {
			t.Errorf("a draft kept % x", left)
		}
	})
	format := testenv.Must(sideFormat.Complete())
	for n := 1; n < len(sideExample); n++ {
		wantErrorWith(t, format.CheckSideData(sideExample[:n], sideLength), "ends too soon")
	}
}

func TestSideDataSizeIsThatOfTheFullestFrame(t *testing.T) {
	format := withItems(threeParts, 2)
	format.Metadata = map[string]int{"a": 1000, "bb": 1}
	source := writer(format, func(d pipeline.Draft) error {
		d.SetID(pipeline.ID{Stream: strings.Repeat("s", 255)})
		return errors.Join(d.SetMetadata(make([]byte, 64)), d.SetNamedMetadata("a", make([]byte, 1000)), d.SetNamedMetadata("bb", []byte{1}), d.SendRows())
	})
	p, got := pipeline.New("test"), 0
	p.From(source).Then(rewriter(format, func(f pipeline.Frame, d pipeline.Draft) error {
		return errors.Join(d.AddItem(f, 0, 0), d.AddItem(f, 1, 0), d.SendRows())
	})).To(pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
		got = len(f.AppendSideData(nil))
		return nil
	}))
	if err := p.Run(t.Context()); err != nil || got != format.SideDataSize() {
		t.Errorf("it has %d bytes, and SideDataSize is %d (%v)", got, format.SideDataSize(), err)
	}
}

func TestLargeSideDataLimitsTheDefaultDepth(t *testing.T) {
	for want, metadata := range map[int]map[string]int{1024: nil, 255: {"m": 64 << 10}} { // 255 take just under 16 MiB
		testenv.Must(pipelinetest.Run(t.Context(), pipeline.SourceFunc(func(_ context.Context, env *pipeline.Env) error {
			out, err := env.NewOutput(pipeline.OutputConfig{Format: pipeline.Format{Size: 1, Metadata: metadata}})
			if err == nil && out.Slots() != want {
				t.Errorf("%d slots, want %d", out.Slots(), want)
			}
			return err
		})))
	}
}

// Frames go as through a stream and one more stage. Each names another stream than the one before it.
func TestSideDataDoesNotAllocate(t *testing.T) {
	if testenv.Race {
		t.Skip("the race detector allocates")
	}
	var variants [][]byte
	for _, name := range []string{"aaa", "bbb", "ccc"} {
		variants = append(variants, bytes.Replace(sideExample, []byte("cam"), []byte(name), 1))
	}
	p, done := pipeline.New("test"), make(chan struct{})
	var encoded []byte
	p.From(pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
		out, err := env.NewOutput(pipeline.OutputConfig{Format: sideFormat, Slots: 1})
		if err != nil {
			return err
		}
		n := 0
		if allocations := testing.AllocsPerRun(300, func() {
			d := testenv.Must(out.Claim(ctx))
			n++
			if err = errors.Join(err, d.SetSideData(variants[n%3], sideLength), d.Send(sideLength)); err == nil {
				<-done
			}
		}); allocations > 0 {
			t.Errorf("%v allocations for each frame", allocations)
		}
		return err
	})).Then(rewriter(sideFormat, func(f pipeline.Frame, d pipeline.Draft) error {
		return errors.Join(d.SetNamedMetadata("gain", f.Items()[0].NamedMetadata("gain")), d.AddItem(f, 0, 0), d.SendRows(f.Part("boxes").Rows))
	})).To(pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
		encoded = f.AppendSideData(encoded[:0])
		done <- struct{}{}
		return nil
	}))
	testenv.NoError(t, p.Run(t.Context()))
}

// Whatever a peer sends is refused, or gives a frame that keeps within its format and that a relay can pass on.
func FuzzSetSideData(f *testing.F) {
	f.Add(sideExample, uint16(sideLength))
	f.Add(sideExample, uint16(10))
	f.Add(slices.Concat(unhex("0000 0200 00000000"), sideItem, sideItem), uint16(0))
	f.Add(make([]byte, 8), uint16(928))
	format := testenv.Must(sideFormat.Complete())
	f.Fuzz(func(t *testing.T, data []byte, n uint16) {
		length, accepted := int(n)%(format.Size+1), false
		inspect(t, writer(format, func(d pipeline.Draft) error {
			accepted = d.SetSideData(data, length) == nil
			return d.Send(length)
		}), func(f pipeline.Frame) {
			again := f.AppendSideData(nil)
			if err := format.CheckSideData(again, length); err != nil || accepted && len(data) > format.SideDataSize() ||
				len(again) > 0 && (!accepted || len(again) != len(data)) {
				t.Errorf("% x became % x: %v", data, again, err)
			}
			for _, part := range format.Parts {
				if got := f.Part(part.Name); got.Data.Len() > part.Size || got.Rows > part.Shape[0] {
					t.Errorf("%s has %d rows in %d bytes", part, got.Rows, got.Data.Len())
				}
			}
			for _, it := range f.Items() {
				if it.Index < 0 || it.Index >= format.Items || len(it.NamedMetadata("gain")) > 2 || len(it.Metadata()) > 64 || it.Parts() > 3 {
					t.Errorf("the item %+v", it)
				}
			}
		})
	})
}
