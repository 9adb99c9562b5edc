package stages_test

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
)

// liveWhile is a live source of small frames, which states no rate. It asks before each frame whether to go on.
func liveWhile(more func(sent int) bool) pipeline.Source {
	return pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
		out, err := env.NewOutput(pipeline.OutputConfig{Format: pipeline.Format{Size: 8}, Live: true})
		for sent := 0; err == nil && more(sent); sent++ {
			var d pipeline.Draft
			if d, err = out.Claim(ctx); err == nil {
				err = d.Send(8)
			}
		}
		return err
	})
}

// ownRing stands for a stage such as video.Tensor: it frees its input at once, and has a deep ring of its own.
func ownRing(before func(pipeline.Frame)) pipeline.Processor {
	return pipeline.ProcessorFunc(func(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
		out, err := env.NewOutput(pipeline.OutputConfig{Format: env.Inputs()[0].Format})
		return func(ctx context.Context, f pipeline.Frame) error {
			before(f)
			d, err := out.Claim(ctx)
			if err != nil {
				return err
			}
			return d.Send(f.Data().Len())
		}, err
	})
}

// neverStale is a sink that drops nothing, even if the machine stalls.
type neverStale pipeline.Handler

func (h neverStale) OpenSink(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	env.KeepAll()
	return pipeline.Handler(h), nil
}

// The sink stalls on its first frame until a backlog has built up behind a fast stage, and has aged.
func TestASlowConsumerOfALiveStreamSkipsItsBacklog(t *testing.T) {
	const backlog = 30
	for name, c := range map[string]struct {
		options []stages.SubscribeOption
		kept    int // of the backlog
	}{
		"by default":    {nil, 1},
		"three slots":   {[]stages.SubscribeOption{stages.Drop(), stages.Slots(3)}, 3},
		"a chosen ring": {[]stages.SubscribeOption{stages.Slots(4096)}, backlog},
		"a recorder":    {[]stages.SubscribeOption{stages.KeepAll()}, backlog},
		"lossless":      {[]stages.SubscribeOption{stages.Lossless()}, backlog},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s, built := newSite(t), make(chan struct{})
			var passed atomic.Int64
			var queued, got []uint64
			publisher := proctest.Publish(t, s.nc, "s", stages.WaitFor(1))
			source := liveWhile(func(sent int) bool {
				time.Sleep(2 * time.Millisecond)
				if c.kept == backlog {
					return sent <= backlog+1
				}
				return passed.Load() <= backlog+1 || publisher.Report().Consumers[0].Dropped["stale"] == 0 // until the producer has heard
			})
			producer := s.start(func(p *pipeline.Pipeline) { p.From(source).To(publisher) })
			subscriber := proctest.Subscribe(t, s.nc, "s", c.options...)
			s.start(func(p *pipeline.Pipeline) {
				p.From(subscriber).Then(ownRing(func(f pipeline.Frame) {
					if n := passed.Add(1); n == backlog+2 {
						close(built)
					} else if n > 1 && n < backlog+2 {
						queued = append(queued, f.Sequence())
					}
				})).To(pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
					if got = append(got, f.Sequence()); len(got) == 1 {
						<-built
						time.Sleep(300 * time.Millisecond)
					}
					return nil
				}))
			}).succeeds()
			producer.succeeds()

			kept := len(slices.DeleteFunc(queued, func(n uint64) bool { return !slices.Contains(got, n) }))
			if kept > c.kept || c.kept == backlog && kept != backlog {
				t.Errorf("%d frames of the backlog came: %v", kept, got)
			}
			if r := subscriber.Report(); r.Frames != uint64(len(got)) || r.Dropped["stale"] < uint64(backlog-kept) {
				t.Errorf("%d frames came, and the consumer reports %+v", len(got), r)
			}
		})
	}
}

func TestARelaysDropsAreAGapForItsConsumers(t *testing.T) {
	for name, build := range map[string]func(frames *pipeline.Node, stall func(pipeline.Frame), publish pipeline.Sink){
		"stale at a copy": func(n *pipeline.Node, stall func(pipeline.Frame), publish pipeline.Sink) {
			n.Then(ownRing(stall)).To(publish)
		},
		"stale at a filter": func(n *pipeline.Node, stall func(pipeline.Frame), publish pipeline.Sink) {
			n.Then(stages.Filter(func(f pipeline.Frame) bool { stall(f); return true })).To(publish)
		},
		"in a lossy branch": func(n *pipeline.Node, stall func(pipeline.Frame), publish pipeline.Sink) {
			n.Then(ownRing(stall)).Lossy(1).To(publish)
		},
		"all too old to publish": func(n *pipeline.Node, _ func(pipeline.Frame), publish pipeline.Sink) {
			n.Then(ownRing(func(pipeline.Frame) { time.Sleep(time.Millisecond) })).To(publish).MaxAge(time.Microsecond)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s, arrived := newSite(t), make(chan struct{})
			stall := sync.OnceFunc(func() { <-arrived; time.Sleep(300 * time.Millisecond) })
			s.publish("camera", liveWhile(func(sent int) bool { return sent < 20 }), stages.WaitFor(1))
			relay := s.start(func(p *pipeline.Pipeline) {
				frames := p.From(proctest.Subscribe(t, s.nc, "camera"))
				build(frames, func(pipeline.Frame) { stall() }, proctest.Publish(t, s.nc, "results", stages.WaitFor(1)))
				frames.To(neverStale(func(_ context.Context, f pipeline.Frame) error {
					if f.Sequence() == 19 {
						close(arrived)
					}
					return nil
				}))
			})
			recorder, recording := s.subscribe("results", []stages.SubscribeOption{stages.KeepAll()}, pipeline.SinkFunc(func(context.Context, pipeline.Frame) error { return nil }))
			relay.succeeds()
			err, dropped := recording.wait(), relay.Dropped()["stale"]+relay.Dropped()["branch_full"]
			if r := recorder.Report(); !errors.Is(err, stages.ErrFramesMissing) || dropped == 0 || r.Dropped["source_lost"] != dropped || r.Offered != 20 {
				t.Errorf("the relay dropped %d, and the recorder ended with %v and %+v", dropped, err, r)
			}
		})
	}
}

// One member is stuck behind a stage that frees the subscription's slots at once, so its credit alone would not show it.
func TestAGroupGivesFramesToTheMemberThatKeepsUp(t *testing.T) {
	const frames = 16
	s, resume := newSite(t), make(chan struct{})
	var stuck, quick atomic.Uint64
	publisher := proctest.Publish(t, s.nc, "s", stages.WaitFor(2))
	producer := s.start(func(p *pipeline.Pipeline) {
		p.From(liveWhile(func(sent int) bool {
			proctest.Eventually(t, "the producer to hear of each frame that was handled", func() bool {
				done := publisher.Report().Groups[0].Frames
				return stuck.Load()+quick.Load() == uint64(sent) && done >= quick.Load()
			})
			if sent == frames {
				close(resume)
			}
			return sent < frames
		})).To(publisher)
	})
	member := func(count *atomic.Uint64, wait func()) *run {
		return s.start(func(p *pipeline.Pipeline) {
			p.From(proctest.Subscribe(t, s.nc, "s", stages.Group("g"))).Then(ownRing(func(pipeline.Frame) { count.Add(1) })).
				To(pipeline.SinkFunc(func(context.Context, pipeline.Frame) error { wait(); return nil }))
		})
	}
	for _, r := range []*run{member(&stuck, func() { <-resume }), member(&quick, func() {}), producer} {
		r.succeeds()
	}
	if stuck.Load() != 2 {
		t.Errorf("the stuck member got %d of %d frames", stuck.Load(), frames)
	}
}
