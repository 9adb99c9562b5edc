package stages_test

import (
	"fmt"
	"testing"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
	"github.com/penstock-go/penstock/stages"
)

func TestFilterPassesSomeAndCountsTheRest(t *testing.T) {
	even := stages.Filter(func(f pipeline.Frame) bool { return f.Sequence()%2 == 0 })
	inEachMemory(t, func(t *testing.T, memory gpu.Memory) {
		in := pipelinetest.Feed(pipeline.Format{}, []byte{1}, []byte{2}, []byte{3})
		in.Memory, in.Slots = memory, 1
		out, err := pipelinetest.Run(t.Context(), in, even)
		if err != nil || fmt.Sprint(out.Payloads(), out.Dropped) != "[[1] [3]] map[filtered:1]" || out.Frames[1].Sequence != 2 {
			t.Errorf("got %v, dropped %v, %v", out.Frames, out.Dropped, err)
		}
	})
	_, err := pipelinetest.Join(t.Context(), even, pipelinetest.Feed(pipeline.Format{}), pipelinetest.Feed(pipeline.Format{}))
	refused(t, err, "filter: it takes one input")
}
