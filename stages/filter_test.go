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

// Each even frame's call waits for the next frame's, so the calls must overlap, and they end out of order.
func TestFilterWithWorkersKeepsTheOrder(t *testing.T) {
	in := pipelinetest.Feed(pipeline.Format{})
	var decided []chan struct{}
	for n := range 12 {
		in.Frames, decided = append(in.Frames, pipelinetest.Frame{Data: []byte{byte(n)}, Sequence: uint64(n)}), append(decided, make(chan struct{}))
	}
	p, out := pipeline.New("test"), &pipelinetest.Recording{}
	p.From(in).Then(stages.Filter(func(f pipeline.Frame) bool {
		n := f.Sequence()
		if n%2 == 0 {
			<-decided[n+1]
		}
		close(decided[n])
		return n%3 != 0
	})).Workers(3).To(out)
	if err := p.Run(t.Context()); err != nil || fmt.Sprint(out.Payloads(), p.Dropped()) != "[[1] [2] [4] [5] [7] [8] [10] [11]] map[filtered:4]" {
		t.Errorf("got %v, dropped %v, %v", out.Payloads(), p.Dropped(), err)
	}
}
