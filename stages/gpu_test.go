package stages_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/cuda"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/driver/verbs/verbstest"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
	"github.com/penstock-go/penstock/stages"
)

func TestStreamsWhereRegisteredMemoryIsLimited(t *testing.T) {
	for name, limit := range map[string]func(*cudatest.Mock){
		"it has another address": func(f *cudatest.Mock) { f.NoHostPointer = true },
		"it is refused":          func(f *cudatest.Mock) { f.NoHostRegister = true },
	} {
		t.Run(name, func(t *testing.T) {
			mock := cudatest.Install(t)
			limit(mock)
			s, memory := newSite(t), mock.Device(t).Memory()
			_, toGPU := s.subscribe("s", route{"tcp", memory}.options(), stages.Verify())
			_, toHost := s.subscribe("s", nil, stages.Verify())
			_, producer := s.publish("s", verifiable(memory, 20), stages.WaitFor(2))
			toGPU.succeeds()
			toHost.succeeds()
			producer.succeeds()

			// Only a wrong byte makes the kernel write to pinned memory.
			zeros := pipelinetest.Feed(pipeline.Format{Kind: "pattern", Attrs: map[string]string{"verifiable": "true"}}, make([]byte, 64))
			zeros.Memory = memory
			refused(t, pipelinetest.Into(t.Context(), zeros, stages.Verify()), "frame 0 is corrupt")
		})
	}
}

// onCue sends a frame, and then another for each cue. It gives the GPU no work, so only a link can
// notice that the GPU has failed.
func onCue(memory gpu.Memory, cue <-chan struct{}) pipeline.Source {
	return pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
		out, err := env.NewOutput(pipeline.OutputConfig{Format: pipeline.Format{Size: 64}, Memory: memory})
		for err == nil {
			var d pipeline.Draft
			if d, err = out.Claim(ctx); err == nil {
				err = d.Send(64)
			}
			select {
			case <-cue:
			case <-ctx.Done():
				return err
			}
		}
		return err
	})
}

func TestAStickyErrorIsFatalAtOnce(t *testing.T) {
	for _, c := range []struct{ end, link string }{
		{"consumer", "tcp"}, {"consumer", "rdma"}, {"producer", "tcp"}, {"producer", "rdma"}, {"producer", "local"},
	} {
		for _, code := range []int{226, 700, 810, 911} {
			t.Run(fmt.Sprint(c.end, "/", c.link, "/", code), func(t *testing.T) {
				mock := cudatest.Install(t)
				mock.Attributes[cuda.GPUDirect] = 0 // so that rdma stages its frames
				device := mock.Device(t)
				if c.link == "rdma" {
					device = verbstest.Install(t).AttachGPU(t, verbstest.GPUOptions{})
				}
				from, to := gpu.Host, device.Memory()
				if c.end == "producer" {
					from, to = to, from
				}
				s, cue := newSite(t), make(chan struct{}, 1)
				_, consumer := s.subscribe("s", route{c.link, to}.options(), pipeline.SinkFunc(func(context.Context, pipeline.Frame) error {
					mock.Fail(code)
					select {
					case cue <- struct{}{}:
					default:
					}
					return nil
				}))
				_, producer := s.publish("s", onCue(from, cue), stages.Grace(time.Hour))
				err := map[string]*run{"consumer": consumer, "producer": producer}[c.end].wait()
				if !errors.Is(err, gpu.ErrFault) || !strings.Contains(err.Error(), fmt.Sprintf("CUDA error %d): restart", code)) {
					t.Errorf("got %v", err)
				}
			})
		}
	}
}
