package pipeline_test

import (
	"context"
	"errors"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
)

// calledInline reports whether the caller runs within a Send.
func calledInline() bool { return strings.Contains(string(debug.Stack()), "pipeline.Draft.Send") }

// A ticker sends a frame every 10 ms, and notes how long each Send took.
type ticker struct {
	frames int
	config pipeline.OutputConfig
	sends  []time.Duration
}

func (s *ticker) Produce(ctx context.Context, env *pipeline.Env) error {
	s.config.Format.Size = 1
	out, err := env.NewOutput(s.config)
	for i := 0; i < s.frames && err == nil; i++ {
		time.Sleep(10 * time.Millisecond)
		var d pipeline.Draft
		if d, err = out.Claim(ctx); err == nil {
			start := time.Now()
			err = d.Send(1)
			s.sends = append(s.sends, time.Since(start))
		}
	}
	return err
}

func (s *ticker) timesHeldUp() int {
	return len(slices.DeleteFunc(slices.Clone(s.sends), func(d time.Duration) bool { return d == 0 }))
}

func timesOf(n *pipeline.Node) *pipeline.Times {
	var times pipeline.Times
	n.ReadTimes(&times)
	return &times
}

func TestWhichStagesAreCalledInline(t *testing.T) {
	type output = pipeline.OutputConfig
	pass := func(n *pipeline.Node) *pipeline.Node { return n }
	empty := func(n *pipeline.Node) *pipeline.Node {
		return n.Then(mapper(func(pipeline.Frame) ([]byte, error) { return nil, nil }))
	}
	dormant := func(n *pipeline.Node) *pipeline.Node { return n.ThenIf(isPacked, unpack) }
	for name, c := range map[string]struct {
		before, mark marker
		output       output
		want         uint64
	}{
		"marked":                      {pass, (*pipeline.Node).Inline, output{}, 5},
		"unmarked":                    {pass, pass, output{}, 0},
		"lossy":                       {pass, func(n *pipeline.Node) *pipeline.Node { return n.Inline().Lossy(2) }, output{}, 0},
		"paced":                       {pass, func(n *pipeline.Node) *pipeline.Node { return n.Inline().Pace(1000) }, output{}, 0},
		"after workers":               {func(n *pipeline.Node) *pipeline.Node { return empty(n).Workers(2) }, (*pipeline.Node).Inline, output{}, 0},
		"after a dormant stage":       {dormant, (*pipeline.Node).Inline, output{}, 5},
		"always queued":               {pass, (*pipeline.Node).Inline, output{AlwaysQueue: true}, 0},
		"always queued, past dormant": {dormant, (*pipeline.Node).Inline, output{AlwaysQueue: true}, 0},
		"two after always queued":     {empty, (*pipeline.Node).Inline, output{AlwaysQueue: true}, 5},
		"after a live sensor":         {pass, (*pipeline.Node).Inline, output{Live: true}, 0},
		"live, but allowed":           {pass, (*pipeline.Node).Inline, output{Live: true, AllowInline: true}, 5},
		"two after a live sensor":     {empty, (*pipeline.Node).Inline, output{Live: true}, 5},
	} {
		synctest.Test(t, func(t *testing.T) {
			p, seen := pipeline.New("p"), uint64(0)
			source := p.From(&ticker{frames: 5, config: c.output})
			stage := c.mark(c.before(source).Then(mapper(func(pipeline.Frame) ([]byte, error) {
				if calledInline() {
					seen++
				}
				return nil, nil
			})))
			stage.To(ignore)
			if run(t, p); seen != c.want || timesOf(stage).Inline != c.want {
				t.Errorf("%s: %d calls were inline, and it counts %d, but want %d", name, seen, timesOf(stage).Inline, c.want)
			}
		})
	}
}

func TestAnInlineStageWithNoFreeSlotIsQueued(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, source, seen := pipeline.New("p"), &ticker{frames: 10}, []uint64(nil)
		stage := p.From(source).Then(mapper(func(pipeline.Frame) ([]byte, error) { return nil, nil })).Inline()
		stage.To(sleeper(time.Second, &seen))
		run(t, p)
		if inline := timesOf(stage).Inline; source.timesHeldUp() > 0 || inline != 2 || len(seen) != 10 || !slices.IsSorted(seen) {
			t.Errorf("with 2 slots, %d calls were inline, the sends took %v, and the sink had %v", inline, source.sends, seen)
		}
	})
}

func TestAnInlineStageThatWaitsHoldsUpItsSenderOnce(t *testing.T) {
	for _, what := range []string{"a slot", "a flush"} {
		synctest.Test(t, func(t *testing.T) {
			p, log := logged()
			source, seen := &ticker{frames: 10}, []uint64(nil)
			p.From(source).Then(pipeline.ProcessorFunc(func(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
				out, err := env.NewOutput(pipeline.OutputConfig{Format: pipeline.Format{Size: 1}, Slots: 1})
				return func(ctx context.Context, _ pipeline.Frame) error {
					if err := testenv.Must(out.Claim(ctx)).Send(1); err != nil || what == "a flush" {
						return errors.Join(err, out.Flush(ctx))
					}
					return testenv.Must(out.Claim(ctx)).Send(1)
				}, err
			})).Inline().To(sleeper(10*time.Microsecond, &seen))
			if run(t, p); source.timesHeldUp() != 1 || strings.Count(log.String(), "has waited for "+what) != 1 {
				t.Errorf("the sends took %v, and the log is %q", source.sends, log)
			}
		})
	}
}

func TestASlowInlineStageIsQueuedUntilItIsQuickAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, source, inline := pipeline.New("p"), &ticker{frames: 60}, []bool(nil)
		p.From(source).To(pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
			if n := f.Sequence(); n == 10 || n >= 20 && n < 40 {
				time.Sleep(5 * time.Millisecond)
			}
			inline = append(inline, calledInline())
			return nil
		})).Inline()
		run(t, p)
		if slices.Contains(inline[:22], false) || slices.Contains(inline[22:40], true) || slices.Contains(inline[50:], false) {
			t.Errorf("inline: %v", inline)
		}
	})
}

func TestAnInlineStagesTimeIsNotItsSenders(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, seen := pipeline.New("p"), []uint64(nil)
		source := p.From(&ticker{frames: 10})
		stage := source.Then(mapper(func(pipeline.Frame) ([]byte, error) { time.Sleep(30 * time.Microsecond); return nil, nil })).Inline()
		sink := stage.To(sleeper(50*time.Microsecond, &seen)).Inline()
		run(t, p)
		for n, want := range map[*pipeline.Node]time.Duration{source: 0, stage: 300 * time.Microsecond, sink: 500 * time.Microsecond} {
			if times := timesOf(n); times.Busy != want || n != source && times.Inline != 10 {
				t.Errorf("%s was busy for %v, with %d inline calls, but want %v", n.Name(), times.Busy, times.Inline, want)
			}
		}
	})
}

func TestAnInlineFailureIsNotItsSenders(t *testing.T) {
	for name, open := range map[string]func(*pipeline.Env) pipeline.Handler{
		"a planned failure": func(*pipeline.Env) pipeline.Handler {
			return func(context.Context, pipeline.Frame) error { return errPlanned }
		},
		"panic: in the handler": func(*pipeline.Env) pipeline.Handler {
			return func(context.Context, pipeline.Frame) error { panic("in the handler") }
		},
		"panic: in accepts": func(env *pipeline.Env) pipeline.Handler {
			env.InlineIf(func(pipeline.Frame) bool { panic("in accepts") })
			return pipeline.Handler(ignore)
		},
		"already sent or released": func(*pipeline.Env) pipeline.Handler {
			return func(_ context.Context, f pipeline.Frame) error { f.Release(nil); return nil }
		},
	} {
		synctest.Test(t, func(t *testing.T) {
			p, _ := logged()
			seen, closedInline := []uint64(nil), true
			source := p.From(&ticker{frames: 5})
			source.To(sleeper(0, &seen))
			side := source.To(sinkOpener(func(env *pipeline.Env) (pipeline.Handler, error) {
				env.Defer(func() error { closedInline = calledInline(); return nil })
				return open(env), nil
			})).Named("side").Inline().MayFail()
			run(t, p)
			if err := side.Stats().Err; err == nil || !strings.Contains(err.Error(), name) || len(seen) != 5 || closedInline {
				t.Errorf("%s: the other branch had %v, it closed inline: %v, and the error is %v", name, seen, closedInline, err)
			}
		})
	}
}

// That ends the sender's goroutine too, so the run must not look complete.
func TestAnInlineHandlerThatExitsFailsTheRun(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := pipeline.New("p")
		p.From(&ticker{frames: 5}).To(pipeline.SinkFunc(func(context.Context, pipeline.Frame) error {
			runtime.Goexit()
			return nil
		})).Named("quitter").Inline()
		if err := p.Run(t.Context()); err == nil || !strings.HasPrefix(err.Error(), "quitter: the handler ended its goroutine") {
			t.Error(err)
		}
	})
}

// gpuSender opens an output on a GPU. Its function enqueues work on the stream, and sends a frame.
func gpuSender(env *pipeline.Env, device *gpu.Device) (*gpu.Stream, func(context.Context) error) {
	stream := testenv.Must(env.Stream(device))
	out := testenv.Must(env.NewOutput(pipeline.OutputConfig{Format: pipeline.Format{Size: 8}, Memory: device.Memory(), Slots: 256}))
	return stream, func(ctx context.Context) error {
		d := testenv.Must(out.Claim(ctx))
		return errors.Join(stream.Copy(d.Data().Slice(0, 4), d.Data().Slice(4, 8)), d.Send(8))
	}
}

// If the sink waited on the source's goroutine, nothing would resume the GPU.
func TestAnInlineSinkDoesNotWaitForTheGPUInSend(t *testing.T) {
	device, p, handled := cudatest.Install(t).Device(t), pipeline.New("p"), make(chan bool, 1)
	p.From(pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
		stream, send := gpuSender(env, device)
		for range 10 {
			time.Sleep(time.Millisecond) // so that the sink is idle
			resume := cudatest.Hold(t, stream)
			testenv.NoError(t, send(ctx))
			resume()
			if !<-handled {
				t.Error("the sink had an unfinished frame")
			}
		}
		return nil
	})).To(pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error { handled <- f.Ready().Done(); return nil })).Inline()
	run(t, p)
}

// CUDA's launches block once its queue is full.
func TestAnInlineStageFarAheadOfItsGPUIsQueued(t *testing.T) {
	device, p, inline := cudatest.Install(t).Device(t), pipeline.New("p"), make(chan bool, 1)
	var resume func()
	p.From(pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
		_, send := gpuSender(env, device)
		defer resume()
		for ahead := range 80 {
			time.Sleep(time.Millisecond) // so that the stage is idle, and has little of the time
			if testenv.NoError(t, send(ctx)); <-inline && ahead >= 64 {
				t.Errorf("a call was inline with %d unfinished", ahead)
			}
		}
		return nil
	})).Then(pipeline.ProcessorFunc(func(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
		stream, send := gpuSender(env, device)
		resume = cudatest.Hold(t, stream)
		return func(ctx context.Context, _ pipeline.Frame) error { inline <- calledInline(); return send(ctx) }, nil
	})).Inline().To(ignore)
	run(t, p)
}
