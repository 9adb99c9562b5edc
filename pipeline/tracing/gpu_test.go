package tracing_test

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
)

// The kernel spins by the GPU's own clock. Its handler returns at once, and often after a wait for a slot.
func TestAGPUStagesSpanIsItsKernelsTime(t *testing.T) {
	cudatest.Both(t, func(t *testing.T, device *gpu.Device) {
		kernel := cudatest.Load(t, device, "test_delay")
		for _, spin := range []time.Duration{100 * time.Microsecond, time.Millisecond, 10 * time.Millisecond} {
			launch := func(s *gpu.Stream) error { return s.Launch(kernel, gpu.Grid{}, gpu.Int64(int64(spin))) }
			r := newRig(t)
			var freed time.Time // just before the slot that the last frame waits for is released
			holdSlots := sink(func(f pipeline.Frame) {
				switch n := f.Sequence(); {
				case n < 12:
					time.Sleep(15 * time.Millisecond)
				case n == 12:
					time.Sleep(300 * time.Millisecond)
					freed = time.Now()
				}
			})
			r.start(func(p *pipeline.Pipeline) {
				p.From(source(15, device.Memory(), nil)).Then(pipeline.ProcessorFunc(func(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
					stream, err := env.Stream(device)
					if err != nil {
						return nil, err
					}
					out, err := env.NewOutput(pipeline.OutputConfig{Format: pipeline.Format{Size: 8}, Memory: device.Memory(), Slots: 2})
					return func(ctx context.Context, _ pipeline.Frame) error {
						d, err := out.Claim(ctx)
						if err == nil {
							if err = launch(stream); err == nil {
								err = d.Send(8)
							}
						}
						return err
					}, err
				})).Named("spin").To(holdSlots)
			}, r.traced())
			var spans, events []time.Duration
			blocked, roots := 0.0, r.wait()
			// The last kernel cannot have started before its slot was free, however slow this machine is.
			if last, limit := roots[14].find("spin"), time.Since(freed); last.get("penstock.blocked_us").AsFloat64() > 0 && last.length() > limit {
				t.Errorf("the wait for a slot is in the span: it lasts %v, but its slot was free for only %v", last.length(), limit)
			}
			for _, root := range roots {
				s := root.find("spin")
				if spans = append(spans, s.length()); s.length() < spin*9/10 || s.get("penstock.gpu.time_us").AsFloat64() != float64(s.length())/1e3 {
					t.Fatalf("a kernel of %v has a span of %v, with %v", spin, s.length(), s.Attributes())
				}
				blocked += s.get("penstock.blocked_us").AsFloat64()
				events = append(events, timeAlone(t, device, launch))
			}
			slices.Sort(spans)
			slices.Sort(events)
			t.Logf("%s: a kernel of %v has a median span of %v, and %v between CUDA events by itself", device.Info().Name, spin, spans[7], events[7])
			if blocked == 0 {
				t.Error("no span records a wait for a slot")
			}
		}
	})
}

func timeAlone(t *testing.T, d *gpu.Device, launch func(*gpu.Stream) error) time.Duration {
	stream := cudatest.Stream(t, d)
	timer, err := stream.NewTimer()
	testenv.NoError(t, err)
	defer timer.Close()
	testenv.NoError(t, timer.Start())
	testenv.NoError(t, launch(stream))
	done, err := timer.Stop()
	testenv.NoError(t, err)
	testenv.NoError(t, done.Wait(t.Context()))
	elapsed, err := timer.Elapsed()
	testenv.NoError(t, err)
	return elapsed
}
