package pipeline_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"go.uber.org/goleak"

	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
)

func TestMain(m *testing.M) {
	// A device's watcher, and a mock's streams, linger for a moment after their last work.
	goleak.VerifyTestMain(m, goleak.IgnoreAnyFunction("github.com/penstock-go/penstock/gpu.(*watcher).run"))
}

// A counter sends one-byte frames that hold their number, without end if limit is 0.
type counter struct {
	limit, slots int
	sent         atomic.Int64
}

func (c *counter) Produce(ctx context.Context, env *pipeline.Env) error {
	out, err := env.NewOutput(pipeline.OutputConfig{Format: pipeline.Format{Size: 1}, Slots: c.slots})
	for i := 0; err == nil && (c.limit == 0 || i < c.limit); i++ {
		var d pipeline.Draft
		if d, err = out.Claim(ctx); err == nil {
			d.Data().Bytes()[0] = byte(i)
			c.sent.Add(1)
			err = d.Send(1)
		}
	}
	return err
}

// mapper makes a processor that sends what f makes of each frame, in a ring of its own.
func mapper(f func(pipeline.Frame) ([]byte, error)) pipeline.Processor {
	return pipeline.ProcessorFunc(func(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
		out, err := env.NewOutput(pipeline.OutputConfig{Format: pipeline.Format{Size: 8}, Slots: 2})
		return func(ctx context.Context, in pipeline.Frame) error {
			data, err := f(in)
			if err != nil {
				return err
			}
			d, err := out.Claim(ctx)
			if err != nil {
				return err
			}
			return d.Send(copy(d.Data().Bytes(), data))
		}, err
	})
}

var ignore = pipeline.SinkFunc(func(context.Context, pipeline.Frame) error { return nil })

func TestBranchesAndJoin(t *testing.T) {
	p, recording := pipeline.New("diamond"), &pipelinetest.Recording{}
	source := p.From(&counter{limit: 100, slots: 3})
	plus := func(n byte) pipeline.Processor {
		return mapper(func(f pipeline.Frame) ([]byte, error) { return []byte{f.Data().Bytes()[0] + n}, nil })
	}
	tag := mapper(func(f pipeline.Frame) ([]byte, error) { return []byte{byte(f.Input()), f.Data().Bytes()[0]}, nil })
	p.Join(tag, source.Then(plus(0)), source.Then(plus(100))).To(recording)
	if err := p.Run(t.Context()); err != nil {
		t.Fatal(err)
	}
	var next [2]int
	for _, f := range recording.Frames {
		input := int(f.Data[0])
		if int(f.Data[1]) != next[input]+100*input || f.Sequence != uint64(next[input]) {
			t.Fatalf("frame %d of input %d is %+v", next[input], input, f)
		}
		next[input]++
	}
	if next != [2]int{100, 100} {
		t.Errorf("got %v frames", next)
	}
}

func TestBackpressureThenDrainOrCancel(t *testing.T) {
	for _, drain := range []bool{true, false} {
		synctest.Test(t, func(t *testing.T) {
			p, source, gate, handled := pipeline.New("p"), &counter{slots: 4}, make(chan struct{}), 0
			p.From(source).To(pipeline.SinkFunc(func(context.Context, pipeline.Frame) error {
				<-gate
				handled++
				return nil
			}))
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			done := make(chan error)
			go func() { done <- p.Run(ctx) }()
			if synctest.Wait(); source.sent.Load() != 4 {
				t.Errorf("a ring of 4 let %d frames through to a blocked sink", source.sent.Load())
			}
			if drain {
				p.Drain()
			} else {
				cancel()
			}
			synctest.Wait()
			close(gate)
			err := <-done
			if drain && (err != nil || handled != 4) {
				t.Errorf("a drain handled %d: %v", handled, err)
			}
			if !drain && (!errors.Is(err, context.Canceled) || handled != 1 || p.Dropped()["abandoned"] != 3) {
				t.Errorf("a cancel handled %d and dropped %v: %v", handled, p.Dropped(), err)
			}
		})
	}
}

func TestFailureNamesTheStage(t *testing.T) {
	var kept pipeline.Frame
	for text, fail := range map[string]func(pipeline.Frame) error{
		"no good":                func(pipeline.Frame) error { return errors.New("no good") },
		"panic: oh dear":         func(pipeline.Frame) error { panic("oh dear") },
		gpuring.ErrStale.Error(): func(pipeline.Frame) error { return fmt.Errorf("%v", kept.Data()) },
	} {
		p, recording := pipeline.New("p"), &pipelinetest.Recording{}
		p.From(&counter{}).Then(mapper(func(f pipeline.Frame) ([]byte, error) {
			if f.Sequence() == 5 {
				return nil, fail(f)
			}
			kept = f
			return nil, nil
		})).Named("middle").To(recording)
		err := p.Run(t.Context())
		if failure, ok := errors.AsType[*pipeline.StageError](err); !ok || failure.Stage != "middle" || !strings.Contains(err.Error(), text) {
			t.Errorf("want %q from middle, got %v", text, err)
		}
		if len(recording.Frames) != 5 {
			t.Errorf("%d of the 5 frames before the failure arrived", len(recording.Frames))
		}
	}
}

type sinkOpener func(*pipeline.Env) (pipeline.Handler, error)

func (f sinkOpener) OpenSink(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	return f(env)
}

func TestMismatchNamesBothStages(t *testing.T) {
	p, source := pipeline.New("p"), &counter{}
	p.From(source).Named("camera").To(sinkOpener(func(env *pipeline.Env) (pipeline.Handler, error) {
		return nil, env.Inputs()[0].Mismatch("radar")
	})).Named("cfar")
	if err := p.Run(t.Context()); fmt.Sprint(err) != "cfar: needs radar, but camera sends uint8[1] in host memory" || source.sent.Load() != 0 {
		t.Errorf("after %d frames: %v", source.sent.Load(), err)
	}
}

func TestNewFormatDrainsAndReopens(t *testing.T) {
	var events []string
	p := pipeline.New("p")
	p.From(pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
		for _, size := range []int{1, 2} {
			out, err := env.NewOutput(pipeline.OutputConfig{Format: pipeline.Format{Size: size}})
			if err != nil {
				return err
			}
			d, err := out.Claim(ctx)
			if err := errors.Join(err, d.Send(size)); err != nil {
				return err
			}
		}
		return nil
	})).To(sinkOpener(func(env *pipeline.Env) (pipeline.Handler, error) {
		note := func(event ...any) error { events = append(events, fmt.Sprint(event...)); return nil }
		env.OnEnd(func(_ context.Context, end pipeline.End) error { return note("reopening ", end.Reopening) })
		env.Defer(func() error { return note("closed") })
		return func(_ context.Context, f pipeline.Frame) error { return note("frame ", f.Sequence()) }, note("open ", env.Inputs()[0].Format.Size)
	}))
	want := []string{"open 1", "frame 0", "reopening true", "closed", "open 2", "frame 1", "reopening false", "closed"}
	if err := p.Run(t.Context()); err != nil || !slices.Equal(events, want) {
		t.Errorf("%q: %v", events, err)
	}
}

func TestRetainedFrameOutlivesRun(t *testing.T) {
	var kept pipeline.Frame
	p := pipeline.New("p")
	p.From(&counter{limit: 200, slots: 2}).To(pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
		if f.Sequence() == 7 {
			kept = f.Retain()
		}
		return nil
	}))
	if err := p.Run(t.Context()); err != nil || kept.Data().Bytes()[0] != 7 || kept.Sequence() != 7 {
		t.Errorf("the frame now holds %v: %v", kept.Data().Bytes(), err)
	}
	kept.Release(nil)
}

func TestBadGraphs(t *testing.T) {
	for text, build := range map[string]func(*pipeline.Pipeline){
		"no source":           func(*pipeline.Pipeline) {},
		"add a sink":          func(p *pipeline.Pipeline) { p.From(&counter{}) },
		"it is a sink":        func(p *pipeline.Pipeline) { p.From(&counter{}).To(ignore).To(ignore) },
		"different pipelines": func(p *pipeline.Pipeline) { p.Join(mapper(nil), pipeline.New("q").From(&counter{})).To(ignore) },
		"cannot be paced":     func(p *pipeline.Pipeline) { p.From(&counter{}).Pace(0).To(ignore) },
		"1 GiB": func(p *pipeline.Pipeline) {
			p.From(pipelinetest.Feed(pipeline.Format{Shape: []int{1 << 30, 1 << 30, 1 << 30}})).To(ignore)
		},
	} {
		p := pipeline.New("p")
		build(p)
		if err := p.Run(t.Context()); !strings.Contains(fmt.Sprint(err), text) {
			t.Errorf("want %q, got %v", text, err)
		}
	}
}

func TestFramesDoNotAllocate(t *testing.T) {
	few := testing.AllocsPerRun(1, func() { chainOfStages(t, 1000, ordinary) })
	many := testing.AllocsPerRun(1, func() { chainOfStages(t, 101_000, ordinary) })
	if many-few > 100 { // the scheduler's own, and queues that grow to the rings' depth
		t.Errorf("100,000 more frames took %v more allocations", many-few)
	}
}
