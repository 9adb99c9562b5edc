package stages_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
	"github.com/penstock-go/penstock/stages"
)

// threeSensors joins a radar whose rows vary, a detector that has parts, and a camera that misses the second frame.
func threeSensors(p *pipeline.Pipeline, memory gpu.Memory) (*pipeline.Node, []pipeline.Format) {
	at := time.UnixMilli
	radar := &pipelinetest.Source{
		Format: pipeline.Format{Kind: "radar", Type: pipeline.Int16, Shape: []int{4, 1}, VariableRows: true, Attrs: map[string]string{"band": "77"}},
		Frames: []pipelinetest.Frame{{Data: []byte("aabb"), Sequence: 10, Captured: at(1000), Metadata: []byte("r")}, {Sequence: 11, Captured: at(2000)}},
	}
	detector := &pipelinetest.Source{
		Format: pipeline.Format{Kind: "found", Parts: []pipeline.Format{{Name: "boxes", Shape: []int{3, 2}, VariableRows: true}, {Name: "mask", Size: 3}}},
		Frames: []pipelinetest.Frame{
			{Parts: map[string][]byte{"boxes": []byte("xy"), "mask": []byte("mmm")}, Sequence: 20, Captured: at(997)},
			{Parts: map[string][]byte{"boxes": []byte("uvwx")}, Sequence: 21, Captured: at(2000)},
		},
	}
	camera := &pipelinetest.Source{
		Format: pipeline.Format{Size: 3, Metadata: map[string]int{"gain": 2}},
		Frames: []pipelinetest.Frame{{Data: []byte("pic"), Sequence: 30, Captured: at(1004), Metadata: []byte("c"), NamedMetadata: map[string][]byte{"gain": []byte("12")}}},
	}
	radar.Memory, detector.Memory = memory, memory
	align := stages.Align(stages.AlignConfig{Tolerance: 5 * time.Millisecond})
	return p.Join(align, p.From(radar).Named("radar"), p.From(detector).Named("model"), p.From(camera).Named("cam")),
		[]pipeline.Format{radar.Format, detector.Format, camera.Format}
}

// describeAligned writes out each frame: its parts by name, its inputs by number, and its items.
func describeAligned(t *testing.T, inputs []pipeline.Format, out *strings.Builder) pipeline.Sink {
	return pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
		formats, err := stages.PartFormats(f.Format())
		if !slices.EqualFunc(formats, inputs, func(got, sent pipeline.Format) bool { return got.Equal(testenv.Must(sent.Complete())) }) {
			t.Errorf("the inputs' formats are %#v", formats)
		}
		fmt.Fprintf(out, "%d %q flags %d:", f.Sequence(), f.Metadata(), f.Flags())
		for _, format := range f.Format().Parts {
			if part := f.Part(format.Name); part.Present {
				fmt.Fprintf(out, " %s=%d:%s", format.Name, part.Rows, cudatest.Read(t, part.Data))
			}
		}
		for i := -1; i < 4; i++ {
			if data, captured, ok := stages.Part(f, i); ok {
				fmt.Fprintf(out, " %d=%d:%.2s@%d", i, data.Len(), cudatest.Read(t, data), captured.UnixMilli())
			}
		}
		for _, it := range f.Items() {
			fmt.Fprintf(out, " (%d #%d %d %s %s%s)", it.Index, it.Sequence, it.Captured.UnixMilli(), it.Offset, it.Metadata(), it.NamedMetadata("gain"))
		}
		out.WriteString("\n")
		return err
	})
}

const threeSensorsAligned = `10 "r" flags 0: radar=2:aabb model.boxes=1:xy model.mask=3:mmm cam=3:pic 0=4:aa@1000 1=259:xy@997 2=3:pi@1004 (0 #10 1000 0s r) (1 #20 997 -3ms ) (2 #30 1004 4ms c12)
11 "" flags 1: radar=0: model.boxes=2:uvwx 0=0:@2000 1=4:uv@2000 (0 #11 2000 0s ) (1 #21 2000 0s )
`

func TestAlignGivesNamedPartsAndItems(t *testing.T) {
	inEachMemory(t, func(t *testing.T, memory gpu.Memory) {
		var got strings.Builder
		p := pipeline.New("test")
		aligned, inputs := threeSensors(p, memory)
		aligned.To(describeAligned(t, inputs, &got))
		if err := p.Run(t.Context()); err != nil || got.String() != threeSensorsAligned {
			t.Errorf("%v: got\n%swant\n%s", err, &got, threeSensorsAligned)
		}
	})
}

func TestAlignedFramesCrossAStream(t *testing.T) {
	var got strings.Builder
	s, p := newSite(t), pipeline.New("test")
	aligned, inputs := threeSensors(p, gpu.Host)
	aligned.To(stages.Publish(s.nc, "fused", stages.WaitFor(1)))
	_, consumer := s.subscribe("fused", nil, describeAligned(t, inputs, &got))
	testenv.NoError(t, p.Run(t.Context()))
	if consumer.succeeds(); got.String() != threeSensorsAligned {
		t.Errorf("got\n%swant\n%s", &got, threeSensorsAligned)
	}
}

func TestSettingMetadataAfterAlignKeepsTheParts(t *testing.T) {
	var got strings.Builder
	p := pipeline.New("test")
	aligned, inputs := threeSensors(p, gpu.Host)
	aligned.Then(pipeline.ProcessorFunc(func(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
		out, err := env.NewOutput(pipeline.OutputConfig{Format: env.Inputs()[0].Format})
		return func(ctx context.Context, f pipeline.Frame) error {
			d := testenv.Must(out.Claim(ctx))
			testenv.NoError(t, d.SetMetadata([]byte("mine")))
			return d.Send(copy(d.Data().Bytes(), f.Data().Bytes()))
		}, err
	})).To(describeAligned(t, inputs, &got))
	want := strings.NewReplacer(`"r"`, `"mine"`, `""`, `"mine"`).Replace(threeSensorsAligned)
	if err := p.Run(t.Context()); err != nil || got.String() != want {
		t.Errorf("%v: got\n%swant\n%s", err, &got, want)
	}
}

func TestPartNamesAreValidAndUnique(t *testing.T) {
	p, long := pipeline.New("test"), "x"+strings.Repeat("é", 100)
	nodes := []*pipeline.Node{p.From(pipelinetest.Feed(pipeline.Format{Parts: []pipeline.Format{{Name: "b", Size: 1}}, Size: 1})).Named("a")}
	for _, name := range []string{"a.b", "c/d", "c\nd", long, long + "2", ""} {
		nodes = append(nodes, p.From(pipelinetest.Feed(pipeline.Format{})).Named(name))
	}
	var out pipelinetest.Recording
	p.Join(stages.Align(stages.AlignConfig{}), append(nodes, nodes[1])...).To(&out)
	testenv.NoError(t, p.Run(t.Context()))
	var names []string
	for _, part := range out.Format.Parts {
		names = append(names, part.Name)
	}
	if want := []string{"a.b", "a.b#2", "c_d", "c_d#2", long[:127], long[:125] + "#2", "input", "a.b#2#2"}; !slices.Equal(names, want) {
		t.Errorf("got %q", names)
	}
}

func TestAlignRunsWithoutAnInputUntilItAppears(t *testing.T) {
	late := pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
		time.Sleep(150 * time.Millisecond)
		return timetable{at: []int{50}}.Produce(ctx, env)
	})
	never := pipeline.SourceFunc(func(context.Context, *pipeline.Env) error { return nil })
	for _, c := range []struct {
		camera     pipeline.Source
		waitForAll bool
		want       string
	}{
		{late, false, "0+-+0@20ms [1 0 1] 1+-+1@0s [1 0 1] 2+0+2@0s [1 1 1]"},
		{late, true, "0+-+0@170ms [1 1 1] 1+-+1@70ms [1 1 1] 2+0+2@0s [1 1 1]"},
		{never, true, "0+-+0@0s [1 0 1] 1+-+1@0s [1 0 1] 2+-+2@0s [1 0 1]"},
	} {
		synctest.Test(t, func(t *testing.T) {
			steady := timetable{at: []int{0, 100, 200}}
			got, dropped := alignAll(t, stages.AlignConfig{Deadline: 20 * time.Millisecond, WaitForAll: c.waitForAll}, func(f pipeline.Frame) string {
				formats := testenv.Must(stages.PartFormats(f.Format()))
				return fmt.Sprint("@", time.Since(f.Captured()), []int{formats[0].Size, formats[1].Size, formats[2].Size})
			}, steady, c.camera, steady)
			if got != c.want || len(dropped) > 0 {
				t.Errorf("got %s, dropping %v; want %s", got, dropped, c.want)
			}
		})
	}
}

// An aligned frame's format may come from a peer.
func FuzzParts(f *testing.F) {
	f.Add("1,0,2", `[{},null,{"parts":[{"name":"x"},{"name":"y"}]}]`, 600)
	f.Add("2,9223372036854775807,-1", `[{},{},{},{}]`, 257)
	f.Fuzz(func(t *testing.T, counts, inputs string, length int) {
		format := testenv.Must(pipeline.Format{Kind: stages.AlignedKind, Parts: []pipeline.Format{{Name: "a", Size: 4}, {Name: "b", Size: 3}, {Name: "c", Size: 99}}}.Complete())
		format.Attrs = map[string]string{"part_counts": counts, "inputs": inputs}
		_, _ = stages.PartFormats(format)
		in := &pipelinetest.Source{Slots: 1, Format: format, Frames: []pipelinetest.Frame{{Data: make([]byte, min(max(length, 0), format.Size))}}}
		err := pipelinetest.Into(t.Context(), in, pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
			end := 0
			for i := range 10 {
				if data, _, ok := stages.Part(f, i); ok {
					at := data.Offset() - f.Data().Offset()
					if at < end || at+data.Len() > f.Data().Len() {
						t.Errorf("part %d has %d bytes at %d, after one that ends at %d", i, data.Len(), at, end)
					}
					end = at + data.Len()
				}
			}
			return nil
		}))
		testenv.NoError(t, err)
	})
}
