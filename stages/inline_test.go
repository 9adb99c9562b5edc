package stages_test

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
)

// A frame is queued unless its stage is idle, so the source sends until each has had one inline.
func TestGPUStagesAreInlineByDefault(t *testing.T) {
	device, p := cudatest.Install(t).Device(t), pipeline.New("p")
	var queued []*pipeline.Node
	node := p.From(pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
		out := testenv.Must(env.NewOutput(pipeline.OutputConfig{Format: pipeline.Format{Size: 8}, Memory: device.Pinned()}))
		for i := 0; i < 2000 && len(queued) > 0; i++ {
			time.Sleep(5 * time.Millisecond)
			testenv.NoError(t, testenv.Must(out.Claim(ctx)).Send(8))
			queued = slices.DeleteFunc(queued, func(n *pipeline.Node) bool {
				var times pipeline.Times
				n.ReadTimes(&times)
				return times.Inline > 0
			})
		}
		return nil
	}))
	gain := stages.Kernel(stages.KernelConfig{Name: "test_gain", PTX: gainPTX, Plan: gainPlan})
	for _, stage := range []pipeline.Processor{stages.ToGPU(0), stages.ToGPU(0), gain, stages.Batch(2, 0), stages.ToHost()} {
		node = node.Then(stage)
		queued = append(queued, node)
	}
	node.To(pipeline.SinkFunc(func(context.Context, pipeline.Frame) error { return nil }))
	testenv.NoError(t, p.Run(t.Context()))
	for _, n := range queued {
		t.Errorf("%s was never called inline", n.Name())
	}
}
