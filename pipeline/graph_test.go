package pipeline_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
)

// logged returns a pipeline, and what it logs. Read that after the run.
func logged() (*pipeline.Pipeline, *bytes.Buffer) {
	log := new(bytes.Buffer)
	return pipeline.New("test", pipeline.WithLogger(slog.New(slog.NewTextHandler(log, nil)))), log
}

func sequences(r *pipelinetest.Recording) (all []uint64) {
	for _, f := range r.Frames {
		all = append(all, f.Sequence)
	}
	return all
}

func sleeper(d time.Duration, seen *[]uint64) pipeline.Sink {
	return pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
		*seen = append(*seen, f.Sequence())
		time.Sleep(d)
		return nil
	})
}

// parity routes frames to the ports "even" and "odd".
var parity = pipeline.ProcessorFunc(func(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	even, err1 := env.PassthroughPort("even", env.Inputs()[0])
	odd, err2 := env.PassthroughPort("odd", env.Inputs()[0])
	return func(_ context.Context, f pipeline.Frame) error {
		return []*pipeline.Output{even, odd}[f.Sequence()%2].Forward(f)
	}, errors.Join(err1, err2)
})

var pass = pipeline.ProcessorFunc(func(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	out, err := env.Passthrough(env.Inputs()[0])
	return func(_ context.Context, f pipeline.Frame) error { return out.Forward(f) }, err
})

func TestPortsRouteFrames(t *testing.T) {
	p, odd := pipeline.New("p"), &pipelinetest.Recording{}
	source := p.From(&counter{limit: 7})
	source.Then(parity).Port("odd").To(odd)
	run(t, p)
	if got := sequences(odd); !slices.Equal(got, []uint64{1, 3, 5}) || !maps.Equal(p.Dropped(), map[string]uint64{"unconnected": 4}) {
		t.Errorf("got %v, and dropped %v", got, p.Dropped())
	}
	if stats := source.Stats(); stats.Frames != 7 {
		t.Errorf("an unused port must not count against the source: %+v", stats)
	}
}

// The first join has frames waiting when it opens, and its results wait at the second for the port that is made last.
func TestAStagesPortsFeedSuccessiveJoins(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, out := pipeline.New("p"), &pipelinetest.Recording{}
		late := p.From(pipeline.SourceFunc(func(_ context.Context, env *pipeline.Env) error {
			time.Sleep(time.Second)
			_, err1 := env.NewPort("image", sized(1, 0))
			_, err2 := env.NewPort("imu", sized(1, 0))
			return errors.Join(err1, err2)
		}))
		first := p.Join(slowCopy(0, 1), p.From(&counter{limit: 20}), late.Port("image")).Slots(8)
		p.Join(slowCopy(0, 1), first, late.Port("imu")).To(out)
		if run(t, p); len(out.Frames) != 20 {
			t.Errorf("%d frames", len(out.Frames))
		}
	})
}

func TestMistakesInAGraphAreNamed(t *testing.T) {
	changes := pipeline.ProcessorFunc(func(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
		out, err := env.NewOutput(sized(2, 0))
		return func(context.Context, pipeline.Frame) error { return out.SetFormat(pipeline.Format{Size: 1}) }, err
	})
	size := 0
	differs := pipeline.ProcessorFunc(func(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
		size++
		_, err := env.NewOutput(sized(size, 0))
		return pipeline.Handler(ignore), err
	})
	for want, build := range map[string]func(source *pipeline.Node){
		`sink is connected to the port "od", but the stage created only the port "even" and the port "odd"`: func(n *pipeline.Node) { n.Then(parity).Port("od").To(ignore) },
		`sink is connected to the main output, but`:                                                         func(n *pipeline.Node) { n.Then(parity).To(ignore) },
		`counter: sink is connected to the port "x", but the stage created only the main output`:            func(n *pipeline.Node) { n.Port("x").To(ignore) },
		`the port "a/b": a name must be`:                                                                    func(n *pipeline.Node) { n.Port("a/b").To(ignore) },
		"cannot have 0 workers":                                                                             func(n *pipeline.Node) { n.Then(pass).Workers(0).To(ignore) },
		"sink cannot have workers":                                                                          func(n *pipeline.Node) { n.To(ignore).Workers(2) },
		"cannot change its outputs":                                                                         func(n *pipeline.Node) { n.Then(changes).Workers(2).To(ignore) },
		"all must create the same outputs":                                                                  func(n *pipeline.Node) { n.Then(differs).Workers(2).To(ignore) },
		"cannot have 4097 slots":                                                                            func(n *pipeline.Node) { n.Slots(4097).To(ignore) },
		"is a sink, so it has no ring":                                                                      func(n *pipeline.Node) { n.To(ignore).Slots(2) },
		"frames of counter, so it has no ring":                                                              func(n *pipeline.Node) { n.Then(pass).Slots(2).To(ignore) },
		"cannot queue 0 frames":                                                                             func(n *pipeline.Node) { n.To(ignore).Lossy(0) },
		"has no input to drop frames from":                                                                  func(n *pipeline.Node) { n.Lossy(1).To(ignore) },
		"a maximum age of -1s: it must be positive":                                                         func(n *pipeline.Node) { n.To(ignore).MaxAge(-time.Second) },
		"has no input whose age to limit":                                                                   func(n *pipeline.Node) { n.MaxAge(time.Second).To(ignore) },
	} {
		p := pipeline.New("p")
		build(p.From(&counter{}))
		if err := p.Run(t.Context()); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("want %q, got %v", want, err)
		}
	}
}

// Subscribe takes a failed Send for a broken link, and reconnects.
func TestAMisspeltPortFailsASourceThatIgnoresErrors(t *testing.T) {
	p := pipeline.New("p")
	p.From(pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
		out, err := env.NewOutput(sized(1, 0))
		for err == nil && ctx.Err() == nil {
			_ = sendFilled(ctx, out)
		}
		return err
	})).Port("x").To(ignore)
	if err := p.Run(t.Context()); err == nil || !strings.Contains(err.Error(), `connected to the port "x"`) {
		t.Error(err)
	}
}

func TestSlotsOverridesTheStagesDepth(t *testing.T) {
	p, depth := pipeline.New("p"), 0
	p.From(&counter{limit: 1, slots: 50}).Slots(3).To(sinkOpener(func(env *pipeline.Env) (pipeline.Handler, error) {
		depth = env.Inputs()[0].Slots
		return pipeline.Handler(ignore), nil
	}))
	if run(t, p); depth != 3 {
		t.Errorf("%d slots", depth)
	}
}

func TestALossyBranchNeverHoldsUpTheRest(t *testing.T) {
	hoarder := func(release <-chan struct{}) pipeline.Sink {
		return sinkOpener(func(env *pipeline.Env) (pipeline.Handler, error) {
			var kept []pipeline.Frame
			env.Defer(func() error {
				<-release
				for _, f := range kept {
					f.Release(nil)
				}
				return nil
			})
			return func(_ context.Context, f pipeline.Frame) error { kept = append(kept, f.Retain()); return nil }, nil
		})
	}
	stuck := func(release <-chan struct{}) pipeline.Sink {
		return pipeline.SinkFunc(func(context.Context, pipeline.Frame) error { <-release; return nil })
	}
	for name, branch := range map[string]func(*pipeline.Node, <-chan struct{}){
		"stuck in its handler": func(n *pipeline.Node, release <-chan struct{}) { n.To(stuck(release)).Lossy(100) },
		"stuck while it opens": func(n *pipeline.Node, release <-chan struct{}) {
			n.To(sinkOpener(func(*pipeline.Env) (pipeline.Handler, error) { <-release; return pipeline.Handler(ignore), nil })).Lossy(100)
		},
		"stuck behind a passthrough": func(n *pipeline.Node, release <-chan struct{}) { n.Then(pass).Lossy(1).To(stuck(release)) },
		"retaining every frame":      func(n *pipeline.Node, release <-chan struct{}) { n.To(hoarder(release)).Lossy(1) },
		"four, behind passthroughs": func(n *pipeline.Node, release <-chan struct{}) {
			for range 4 {
				n.Then(pass).Then(pass).Lossy(8).To(hoarder(release))
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				p, all, release, done := pipeline.New("p"), &pipelinetest.Recording{}, make(chan struct{}), make(chan error)
				source := p.From(&counter{limit: 200, slots: 8})
				branch(source, release)
				source.To(all)
				go func() { done <- p.Run(t.Context()) }()
				if synctest.Wait(); len(all.Frames) != 200 {
					t.Errorf("the main branch got %d of 200 frames", len(all.Frames))
				}
				close(release)
				if err := <-done; err != nil || p.Dropped()["branch_full"] < 196 {
					t.Errorf("%v, and dropped %v", err, p.Dropped())
				}
				if stats := source.Stats(); stats.Frames != 200 || len(stats.DroppedLater) > 0 {
					t.Errorf("a side branch's drops must not count against the source: %+v", stats)
				}
			})
		})
	}
}

func TestLossyStagesAreToldTheirShare(t *testing.T) {
	p := pipeline.New("p")
	source := p.From(&counter{limit: 1, slots: 1024})
	for range 256 {
		source.To(sinkOpener(func(env *pipeline.Env) (pipeline.Handler, error) {
			if n := env.Inputs()[0].Slots; n != 2 {
				return nil, fmt.Errorf("a share of %d slots", n)
			}
			return pipeline.Handler(ignore), nil
		})).Lossy(1)
	}
	run(t, p)
}

func TestALossyStageGetsTheNewestFrames(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, seen := pipeline.New("p"), []uint64{}
		source := p.From(camera{frames: 50, period: 10 * time.Millisecond})
		source.To(sleeper(105*time.Millisecond+time.Microsecond, &seen)).Lossy(1)
		run(t, p)
		// It is free at 105, 210, 315, 420 and 525 ms, and frame n comes at 10n ms.
		if want := []uint64{0, 10, 21, 31, 42, 49}; !slices.Equal(seen, want) {
			t.Errorf("got %v, not %v", seen, want)
		}
		if stats := source.Stats(); stats.Frames != 6 || stats.DroppedLater["branch_full"] != 44 {
			t.Errorf("with no other path, the drops count against the source: %+v", stats)
		}
	})
}

func TestAStuckLossyStageKeepsNoOldRings(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var configs []pipeline.OutputConfig
		for size := range 100 {
			configs = append(configs, sized(1+size, 4))
		}
		p, release, opens := pipeline.New("p"), make(chan struct{}), 0
		p.From(outputs(configs...)).To(sinkOpener(func(*pipeline.Env) (pipeline.Handler, error) {
			opens++
			<-release
			return pipeline.Handler(ignore), nil
		})).Lossy(1)
		time.AfterFunc(time.Second, func() { close(release) })
		if run(t, p); opens > 3 {
			t.Errorf("it was opened for %d formats, though only one frame waited", opens)
		}
	})
}

func TestABranchFailsAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, log := logged()
		all, broken, started := &pipelinetest.Recording{}, errors.New("disk full"), time.Now()
		source := p.From(camera{frames: 100, period: time.Second})
		source.To(all)
		head := source.Then(pass).MayFail()
		head.To(pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
			if f.Sequence() == 3 {
				return broken
			}
			return nil
		})).Named("writer")
		var told string
		head.To(sinkOpener(func(env *pipeline.Env) (pipeline.Handler, error) {
			env.OnEnd(func(_ context.Context, end pipeline.End) error {
				told = fmt.Sprint(end.Err, " at ", time.Since(started))
				return nil
			})
			return pipeline.Handler(ignore), nil
		}))
		run(t, p)
		if len(all.Frames) != 100 || !maps.Equal(p.Dropped(), map[string]uint64{"abandoned": 1, "branch_failed": 96}) {
			t.Errorf("%d frames, and dropped %v", len(all.Frames), p.Dropped())
		}
		if told != "writer: disk full at 3s" {
			t.Errorf("the branch's other sink ended with %q", told)
		}
		if !errors.Is(head.Stats().Err, broken) || source.Stats().Err != nil || strings.Count(log.String(), "writer: disk full") != 1 {
			t.Errorf("the branch has %v, the source %v, and the log %q", head.Stats().Err, source.Stats().Err, log)
		}
	})
}

// A slowLog is a terminal that takes a moment over each line.
type slowLog struct{}

func (slowLog) Write(line []byte) (int, error) { time.Sleep(time.Millisecond); return len(line), nil }

func TestOnEndIsNotCalledForABranchsHeadWhoseGoroutineFailed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := pipeline.New("p", pipeline.WithLogger(slog.New(slog.NewTextHandler(slowLog{}, nil))))
		source := p.From(camera{frames: 2, period: time.Minute})
		source.To(ignore)
		source.To(sinkOpener(func(env *pipeline.Env) (pipeline.Handler, error) {
			env.Go(func(context.Context) error { time.Sleep(time.Second); return errors.New("broken") })
			env.OnEnd(func(context.Context, pipeline.End) error { t.Error("OnEnd was called"); return nil })
			return pipeline.Handler(ignore), nil
		})).MayFail()
		run(t, p)
	})
}

func TestAPipelineWithNoSinkLeftFails(t *testing.T) {
	p, _ := logged()
	broken := errors.New("broken")
	source := p.From(&counter{})
	for range 2 {
		source.To(pipeline.SinkFunc(func(context.Context, pipeline.Frame) error { return broken })).MayFail()
	}
	if err := p.Run(t.Context()); !errors.Is(err, broken) {
		t.Error(err)
	}
}

// An optionalJoin logs when it opens and with what, and the frames that it gets.
type optionalJoin struct {
	wait    time.Duration
	started time.Time
	log     []string
}

func (j *optionalJoin) OptionalInputs() time.Duration { return j.wait }

func (j *optionalJoin) OpenProcessor(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	in := env.Inputs()[1]
	j.log = append(j.log, fmt.Sprintf("%v: %s absent=%v", time.Since(j.started), in.From, in.Absent))
	_, err := env.NewOutput(sized(1, 0))
	return func(_ context.Context, f pipeline.Frame) error {
		j.log = append(j.log, fmt.Sprint(f.Input(), ":", f.Sequence()))
		return nil
	}, err
}

func TestAJoinRunsWithoutItsOptionalInputs(t *testing.T) {
	after := func(d time.Duration, source pipeline.Source) pipeline.Source {
		return pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
			if time.Sleep(d); source == nil {
				return nil
			}
			return source.Produce(ctx, env)
		})
	}
	for _, c := range []struct {
		wait   time.Duration
		slots  int
		second pipeline.Source
		want   string
	}{
		{1500 * time.Millisecond, 8, after(time.Minute, camera{frames: 1}), "[1.5s: late absent=true 0:0 0:1 0:2 1m0s: late absent=false 1:0]"},
		{time.Hour, 8, after(time.Minute, camera{frames: 1}), "[1m0s: late absent=false 0:0 0:1 0:2 1:0]"},
		{0, 8, after(time.Minute, nil), "[1m0s: late absent=true 0:0 0:1 0:2]"},
		{time.Hour, 2, after(time.Minute, nil), "[1s: late absent=true 0:0 0:1 0:2]"}, // the first input has no slot left
	} {
		synctest.Test(t, func(t *testing.T) {
			p, join := pipeline.New("p"), &optionalJoin{wait: c.wait, started: time.Now()}
			p.Join(join, p.From(camera{frames: 3, period: time.Second}).Slots(c.slots), p.From(c.second).Named("late")).To(ignore)
			if run(t, p); fmt.Sprint(join.log) != c.want {
				t.Errorf("got %v, not %s", join.log, c.want)
			}
		})
	}
}
