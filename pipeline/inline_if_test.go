package pipeline_test

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
)

type inlineIfSink struct {
	accepts func(pipeline.Frame) bool
	handler pipeline.Handler
}

func (s inlineIfSink) OpenSink(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	env.InlineIf(s.accepts)
	return s.handler, nil
}

func TestOnlyAnAcceptedFrameIsHandledUnfinished(t *testing.T) {
	device := cudatest.Install(t).Device(t)
	var answers []bool // only the source's goroutine asks
	accepted, handled := map[uint64]bool{}, make(chan bool, 1)
	source := pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
		stream := testenv.Must(env.Stream(device))
		out := testenv.Must(env.NewOutput(pipeline.OutputConfig{Format: pipeline.Format{Size: 8}, Memory: device.Memory()}))
		for n := uint64(0); !slices.Contains(answers, false); n++ { // a frame is queued unasked if the sink is not idle yet
			d, resume := testenv.Must(out.Claim(ctx)), cudatest.Hold(t, stream)
			testenv.NoError(t, d.Send(8))
			time.Sleep(time.Millisecond) // for a call that does not wait to show itself
			resume()
			if finished := <-handled; finished == accepted[n] {
				t.Errorf("frame %d: accepted is %v, and finished is %v", n, accepted[n], finished)
			}
			time.Sleep(time.Millisecond)
		}
		return nil
	})
	p := pipeline.New("test")
	p.From(source).To(inlineIfSink{
		func(f pipeline.Frame) bool {
			accepted[f.Sequence()], answers = len(answers) == 0, append(answers, len(answers) == 0)
			return accepted[f.Sequence()]
		},
		func(_ context.Context, f pipeline.Frame) error { handled <- f.Ready().Done(); return nil },
	})
	testenv.NoError(t, p.Run(t.Context()))
}
