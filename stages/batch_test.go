package stages_test

import (
	"bytes"
	"context"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
	"github.com/penstock-go/penstock/stages"
)

func TestBatchJoinsPadsAndFlushes(t *testing.T) {
	inEachMemory(t, func(t *testing.T, memory gpu.Memory) {
		in := pipelinetest.Feed(pipeline.Format{Kind: "k", Shape: []int{2}, Rate: pipeline.Rate{Num: 30, Den: 1}})
		in.Memory, in.Slots = memory, 1
		for i := range 2*1024 + 3 { // more batches than the ring has slots, so the padding covers old bytes
			in.Frames = append(in.Frames, pipelinetest.Frame{Data: []byte{byte(i), 9}, Sequence: uint64(i)})
		}
		in.Frames[1].Flags, in.Frames[2049].Data = 1<<16, []byte{7}
		out, err := pipelinetest.Run(t.Context(), in, stages.Batch(2, 0))
		if err != nil || len(out.Frames) != 1026 || out.Memory != memory {
			t.Fatalf("%d frames in %s: %v", len(out.Frames), out.Memory, err)
		}
		if f := out.Format; f.String() != "batch uint8[≤2×2]" || f.Attrs["batch_of"] != "k" || f.Rate.Den != 2 || f.Strides != nil {
			t.Errorf("got %#v", f)
		}
		for i, want := range map[int]string{0: "0 [0 9 1 9] 65536", 1: "2 [2 9 3 9] 0", 1024: fmt.Sprint("2048 [0 9 7 0] ", pipeline.Incomplete|pipeline.Padded), 1025: "2050 [2 9] 0"} {
			if f := out.Frames[i]; fmt.Sprintf("%d %v %d", f.Sequence, f.Data, f.Flags) != want {
				t.Errorf("batch %d is %v, want %s", i, f, want)
			}
		}
	})
}

func TestBatchStridesOverPaddedFrames(t *testing.T) {
	for want, format := range map[string]pipeline.Format{
		"[16 6 2]": {Type: pipeline.Int16, Shape: []int{2, 3}, Size: 16},
		"[11 8 1]": {Shape: []int{2, 3}, Strides: []int{8, 1}},
	} {
		if out, err := pipelinetest.Run(t.Context(), pipelinetest.Feed(format), stages.Batch(4, 0)); fmt.Sprint(out.Format.Strides) != want {
			t.Errorf("got %v, want %s: %v", out.Format.Strides, want, err)
		}
	}
}

func TestBatchWaitsOnlySoLong(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, start, got := pipeline.New("test"), time.Now(), ""
		p.From(timetable{at: []int{0, 1, 2, 8, 15, 40}}).Then(stages.Batch(3, 10*time.Millisecond)).
			To(pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
				got += fmt.Sprintf("%v@%s ", f.Data().Bytes(), time.Since(start))
				return nil
			}))
		if err := p.Run(t.Context()); err != nil || got != "[0 1 2]@2ms [3 4]@18ms [5]@50ms " {
			t.Errorf("got %s, %v", got, err)
		}
	})
}

func TestACancelledBatchIsCounted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if out, _ := pipelinetest.Run(ctx, timetable{at: []int{0, 1}}, stages.Batch(3, 0)); out.Dropped["abandoned"] != 2 {
			t.Errorf("dropped %v", out.Dropped)
		}
	})
}

func TestBatchRefusesBadSizes(t *testing.T) {
	for _, n := range []int{0, -1, 1 << 29, 1 << 62} {
		_, err := pipelinetest.Run(t.Context(), pipelinetest.Feed(pipeline.Format{Size: 4}), stages.Batch(n, 0))
		refused(t, err, "at least one, and at most 1 GiB")
	}
}

func TestABatchKeepsEachFramesIdentityAndRows(t *testing.T) {
	inEachMemory(t, func(t *testing.T, memory gpu.Memory) {
		in := &pipelinetest.Source{Format: pipeline.Format{Shape: []int{3, 2}, VariableRows: true}, Memory: memory}
		for i, data := range []string{"aabbcc", "ddeeff", "gg", "", "hhi"} { // the last has half a row
			in.Frames = append(in.Frames, pipelinetest.Frame{Data: []byte(data), Sequence: uint64(10 * i), Captured: time.UnixMilli(int64(i * i)), Metadata: []byte{'A' + byte(i)}})
		}
		p, got := pipeline.New("test"), ""
		p.From(in).Then(stages.Batch(2, 0)).Slots(1).To(pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
			got += fmt.Sprintf("%d %q %d:", f.Rows(), cudatest.Read(t, f.Data()), f.Flags())
			for i, it := range f.Items() {
				part := stages.BatchPart(f, i, "")
				got += fmt.Sprintf(" (%d #%d %s %s %d:%s)", it.Index, it.Sequence, it.Offset, it.Metadata(), part.Rows, cudatest.Read(t, part.Data))
			}
			got += "\n"
			return nil
		}))
		want := `2 "aabbccddeeff" 0: (0 #0 0s A 3:aabbcc) (1 #10 1ms B 3:ddeeff)
2 "gg\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00" 16: (0 #20 0s C 1:gg) (1 #30 5ms D 0:)
1 "hhi\x00\x00\x00" 17: (0 #40 0s E 1:hhi)
`
		if err := p.Run(t.Context()); err != nil || got != want {
			t.Errorf("%v: got\n%swant\n%s", err, got, want)
		}
	})
}

func TestABatchOfPartsHasTheSameParts(t *testing.T) {
	inEachMemory(t, func(t *testing.T, memory gpu.Memory) {
		p, got := pipeline.New("test"), ""
		aligned, _ := threeSensors(p, memory)
		aligned.Then(stages.Batch(3, 0)).To(pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
			got += fmt.Sprintf("%d items, flags %d\n", len(f.Items()), f.Flags())
			for _, format := range f.Format().Parts {
				whole := f.Part(format.Name)
				got += fmt.Sprintf("%s %d:%s", format, whole.Rows, bytes.ReplaceAll(cudatest.Read(t, whole.Data), []byte{0}, []byte(".")))
				for i := -1; i < 3; i++ {
					if part := stages.BatchPart(f, i, format.Name); part.Present {
						got += fmt.Sprintf(" %d=%d:%s", i, part.Rows, cudatest.Read(t, part.Data))
					}
				}
				got += "\n"
			}
			if stages.BatchPart(f, 0, "").Present || stages.BatchPart(f, 0, "other").Present {
				t.Error("it has a part that its format lacks")
			}
			return nil
		}))
		want := `2 items, flags 17
radar: batch int16[≤3×4×1] 2:aabb............ 0=2:aabb 1=0:
model.boxes: batch uint8[≤3×3×2] 2:xy....uvwx.. 0=1:xy 1=2:uvwx
model.mask: batch uint8[≤3×3] 2:mmm... 0=3:mmm
cam: batch uint8[≤3×3] 2:pic... 0=3:pic
`
		if err := p.Run(t.Context()); err != nil || got != want {
			t.Errorf("%v: got\n%swant\n%s", err, got, want)
		}
	})
}

func TestABatchThatIsTooLargeForItems(t *testing.T) {
	for n, metadata := range map[int]map[string]int{pipeline.MaxItems + 1: nil, 100: {"large": pipeline.MaxNamedMetadata}} {
		in := pipelinetest.Feed(pipeline.Format{Size: 2, VariableRows: true, Metadata: metadata}, []byte{1, 2}, []byte{3})
		out, err := pipelinetest.Run(t.Context(), in, stages.Batch(n, 0))
		if err != nil || fmt.Sprint(out.Payloads()) != "[[1 2 3 0]]" || out.Frames[0].Items != nil || out.Frames[0].Flags&pipeline.Padded == 0 {
			t.Errorf("got %v, %v", out.Frames, err)
		}
		in = pipelinetest.Feed(pipeline.Format{Size: 1, Parts: []pipeline.Format{{Name: "a", Size: 1}}, Metadata: metadata})
		_, err = pipelinetest.Run(t.Context(), in, stages.Batch(n, 0))
		refused(t, err, "frames that have parts")
	}
}

func TestRawBytesDoNotTakeTheZerosOfMissingRows(t *testing.T) {
	var file bytes.Buffer
	p := pipeline.New("test")
	p.From(pipelinetest.Feed(pipeline.Format{VariableRows: true}, []byte("ab"), []byte("c"))).Then(stages.Batch(1, 0)).To(stages.WriteRaw(&file))
	if refused(t, p.Run(t.Context()), "padded with zeros"); file.String() != "ab" {
		t.Errorf("the file has %q", &file)
	}
}

func TestABatchKeepsItsRowsWhenAKernelChangesItsType(t *testing.T) {
	widen := stages.Kernel(stages.KernelConfig{Name: "test_gain", PTX: gainPTX, Plan: func(in pipeline.Format) (stages.KernelPlan, error) {
		plan, err := gainPlan(in)
		plan.Output, plan.Output.Type, plan.Output.Size = in, pipeline.Int16, 0
		return plan, err
	}})
	in, got := pipelinetest.Feed(pipeline.Format{Size: 2, VariableRows: true}, []byte{1, 2}, []byte{3}), ""
	err := runInto(t, pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
		got += fmt.Sprint(pipeline.Elements[int16](stages.BatchPart(f, 0, "").Data))
		return nil
	}), in, stages.Batch(1, 0), widen)
	if err != nil || got != "[3 6][9]" {
		t.Errorf("got %s, %v", got, err)
	}
	var file bytes.Buffer
	if refused(t, runInto(t, stages.WriteRaw(&file), in, stages.Batch(1, 0), widen), "batch 1 holds a short frame"); file.Len() != 4 {
		t.Errorf("the file has %q", &file)
	}
}

func TestBatchRefusesWorkers(t *testing.T) {
	p := pipeline.New("test")
	p.From(pipelinetest.Feed(pipeline.Format{})).Then(stages.Batch(2, 0)).Workers(2).To(&pipelinetest.Recording{})
	refused(t, p.Run(t.Context()), "batch: it must see every frame")
}
