package pipeline_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
)

// A window is a sink that keeps its newest frames.
type window struct {
	size  int
	setUp func(env *pipeline.Env, releaseAll func() error)
	kept  []pipeline.Frame
}

func (w *window) OpenSink(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	w.setUp(env, func() error {
		for _, f := range w.kept {
			f.Release(nil)
		}
		w.kept = nil
		return nil
	})
	return func(_ context.Context, f pipeline.Frame) error {
		if w.kept = append(w.kept, f.Retain()); len(w.kept) > w.size {
			w.kept[0].Release(nil)
			w.kept = w.kept[1:]
		}
		return nil
	}, nil
}

func tidy(env *pipeline.Env, releaseAll func() error) { env.Defer(releaseAll) }

func TestAStageThatRetainsEverySlotFails(t *testing.T) {
	careless := func(*pipeline.Env, func() error) {}
	copied := func(p *pipeline.Pipeline) *pipeline.Node {
		return p.From(&counter{}).Then(slowCopy(0, 1)).Named("copy").Slots(4)
	}
	for name, build := range map[string]func(*pipeline.Pipeline){
		"of a source": func(p *pipeline.Pipeline) { p.From(&counter{slots: 4}).To(&window{size: 10, setUp: tidy}) },
		"of a live source": func(p *pipeline.Pipeline) {
			p.From(camera{frames: 1e6, period: time.Second}).Slots(4).To(&window{size: 10, setUp: tidy})
		},
		"through a passthrough": func(p *pipeline.Pipeline) { copied(p).Then(pass).To(&window{size: 4, setUp: tidy}) },
		"and never releases":    func(p *pipeline.Pipeline) { copied(p).To(&window{size: 10, setUp: careless}) },
		"of its lossy share": func(p *pipeline.Pipeline) {
			p.From(camera{frames: 1e6, period: time.Second}).Slots(8).To(&window{size: 10, setUp: tidy}).Lossy(1)
		},
		"beside one that keeps one": func(p *pipeline.Pipeline) {
			frames := copied(p)
			frames.To(&window{size: 1, setUp: tidy}).Named("innocent")
			frames.To(&window{size: 10, setUp: tidy})
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				p, start := pipeline.New("p"), time.Now()
				build(p)
				err := p.Run(t.Context())
				if !errors.Is(err, pipeline.ErrSlotsHeld) || !strings.HasPrefix(err.Error(), "window: every slot is held: it has retained 4 frames") || time.Since(start) > 10*time.Second {
					t.Errorf("after %v: %v", time.Since(start), err)
				}
			})
		})
	}
}

func TestRetainingIsNoFailureWhileFramesCanCome(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := pipeline.New("p")
		slow := p.From(camera{frames: 10, period: time.Minute}).Slots(4)
		slow.To(&window{size: 3, setUp: tidy})
		slow.To(&window{size: 3, setUp: tidy}) // six handles, but on the same three slots
		run(t, p)
	})
	for _, declared := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			p, log := logged()
			p.From(&counter{limit: 10, slots: 2}).To(sinkOpener(func(env *pipeline.Env) (pipeline.Handler, error) {
				if declared {
					env.ReleasesLater()
				}
				return func(_ context.Context, f pipeline.Frame) error {
					kept := f.Retain()
					env.Go(func(context.Context) error { time.Sleep(time.Minute); kept.Release(nil); return nil })
					return nil
				}, nil
			}))
			if run(t, p); strings.Count(log.String(), "every slot is held") != map[bool]int{false: 1}[declared] {
				t.Errorf("with ReleasesLater %v, it logged %q", declared, log)
			}
		})
	}
}

// forgetful claims a slot for each frame, and returns.
var forgetful = pipeline.ProcessorFunc(func(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	out, err := env.NewOutput(sized(1, 4))
	return func(ctx context.Context, _ pipeline.Frame) error {
		_, err := out.Claim(ctx)
		return err
	}, err
})

func TestAStageThatClaimsEverySlotFails(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := pipeline.New("p")
		p.From(&counter{}).Then(forgetful).Named("forgetful").To(ignore)
		if err := p.Run(t.Context()); !errors.Is(err, pipeline.ErrSlotsHeld) || !strings.HasPrefix(err.Error(), "forgetful: every slot is held: it has claimed all 4") {
			t.Error(err)
		}
	})
}

func TestPipelinetestFindsLeaks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		in := pipelinetest.Feed(pipeline.Format{}, []byte{1})
		if _, err := pipelinetest.Run(t.Context(), in, forgetful); err == nil || !strings.Contains(err.Error(), "left 1 drafts open") {
			t.Errorf("a draft that was never sent: %v", err)
		}
		keeper := mapper(func(f pipeline.Frame) ([]byte, error) { f.Retain(); return nil, nil })
		if _, err := pipelinetest.Run(t.Context(), in, slowCopy(0, 1), keeper); err == nil || !strings.Contains(err.Error(), "still has 1 frames retained") {
			t.Errorf("a frame of another processor that was never released: %v", err)
		}
	})
}

// pairer is a join that keeps each frame of its first input until a frame comes by its second.
var pairer = pipeline.ProcessorFunc(func(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	var kept []pipeline.Frame
	env.Defer(func() error {
		for _, f := range kept {
			f.Release(nil)
		}
		return nil
	})
	_, err := env.NewOutput(sized(1, 0))
	return func(_ context.Context, f pipeline.Frame) error {
		if f.Input() == 0 {
			kept = append(kept, f.Retain())
		} else if len(kept) > 0 {
			kept[0].Release(nil)
			kept = kept[1:]
		}
		return nil
	}, err
})

// later answers each frame from a goroutine, a minute after it came.
var later = pipeline.ProcessorFunc(func(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	out, err := env.NewOutput(sized(1, 4))
	return func(ctx context.Context, _ pipeline.Frame) error {
		d, err := out.Claim(ctx)
		if err == nil {
			env.Go(func(context.Context) error { time.Sleep(time.Minute); return d.Send(1) })
		}
		return err
	}, err
})

func TestAStageThatWaitsForASlowOneHasNotFailed(t *testing.T) {
	slowPass := pipeline.ProcessorFunc(func(ctx context.Context, env *pipeline.Env) (pipeline.Handler, error) {
		forward, err := pass.OpenProcessor(ctx, env)
		return func(ctx context.Context, f pipeline.Frame) error { time.Sleep(time.Minute); return forward(ctx, f) }, err
	})
	// The frames with odd numbers are kept for a minute, so only some of the workers have a goroutine.
	keepsOdd := pipeline.ProcessorFunc(func(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
		_, err := env.NewOutput(sized(1, 0))
		return func(_ context.Context, f pipeline.Frame) error {
			if f.Sequence()%2 == 1 {
				kept := f.Retain()
				env.Go(func(context.Context) error { time.Sleep(time.Minute); kept.Release(nil); return nil })
			}
			return nil
		}, err
	})
	for name, build := range map[string]func(*pipeline.Pipeline, *pipeline.Node){
		"a join, for a model": func(p *pipeline.Pipeline, n *pipeline.Node) {
			p.Join(pairer, n, n.Then(slowCopy(time.Minute, 1))).To(ignore)
		},
		"a join, for workers": func(p *pipeline.Pipeline, n *pipeline.Node) {
			p.Join(pairer, n, n.Then(slowCopy(time.Minute, 1)).Workers(8)).To(ignore)
		},
		"a join, for a goroutine": func(p *pipeline.Pipeline, n *pipeline.Node) { p.Join(pairer, n, n.Then(later)).To(ignore) },
		"a join, for a model that reads another ring": func(p *pipeline.Pipeline, n *pipeline.Node) {
			p.Join(pairer, n.Then(slowCopy(0, 1)).Slots(2), n.Then(slowCopy(time.Minute, 1))).To(ignore)
		},
		"a window, for one whose frames come later": func(_ *pipeline.Pipeline, n *pipeline.Node) {
			n.To(&window{size: 3, setUp: tidy})
			n.Then(slowPass).To(&window{size: 1, setUp: tidy})
		},
		"a claim, for the stage's goroutines": func(_ *pipeline.Pipeline, n *pipeline.Node) { n.Then(later).To(ignore) },
		"a worker, for another's goroutine":   func(_ *pipeline.Pipeline, n *pipeline.Node) { n.Slots(1).Then(keepsOdd).Workers(2).To(ignore) },
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				p, _ := logged()
				build(p, p.From(&counter{limit: 12, slots: 4}))
				run(t, p)
			})
		})
	}
}

func TestAJoinThatWaitsInVainFails(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := pipeline.New("p")
		frames := p.From(&counter{slots: 4})
		p.Join(pairer, frames, frames.Then(slowCopy(time.Minute, 0))).Named("pairer").To(ignore)
		if err := p.Run(t.Context()); !errors.Is(err, pipeline.ErrSlotsHeld) || !strings.HasPrefix(err.Error(), "pairer: ") {
			t.Error(err)
		}
	})
}
