package stages_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
	"github.com/penstock-go/penstock/stages"
)

// A step is some frames in one format, after some that the source loses.
type step struct {
	format pipeline.Format
	memory gpu.Memory
	lose   int
	cause  string
	frames int
}

// script returns a source whose frames each begin with the low byte of their sequence number.
func script(steps []step) pipeline.Source {
	return pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
		var sequence uint64
		for _, s := range steps {
			out, err := env.NewOutput(pipeline.OutputConfig{Format: s.format, Memory: s.memory})
			if err != nil {
				return err
			}
			env.Drop(s.cause, s.lose)
			sequence += uint64(s.lose)
			for range s.frames {
				d, err := out.Claim(ctx)
				if err != nil {
					return err
				}
				d.SetSequence(sequence)
				if err := errors.Join(gpu.Copy(d.Data().Slice(0, 1), gpu.WrapBytes([]byte{byte(sequence)}).Span()), d.Send(s.format.Size)); err != nil {
					return err
				}
				sequence++
			}
		}
		return nil
	})
}

// formatLog notes each frame's format, and the rings that they came in.
type formatLog struct {
	formats []pipeline.Format
	rings   map[*gpu.Buffer]bool
}

func (l *formatLog) OpenSink(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	in := env.Inputs()[0]
	l.rings[in.Buffer] = true
	return func(_ context.Context, f pipeline.Frame) error {
		first := make([]byte, 1)
		if err := gpu.Copy(gpu.WrapBytes(first).Span(), f.Data().Slice(0, 1)); err != nil {
			return err
		}
		if first[0] != byte(f.Sequence()) || f.Data().Len() != in.Format.Size {
			return fmt.Errorf("frame %d has %d bytes from %d on, in the format %v", f.Sequence(), f.Data().Len(), first[0], in.Format)
		}
		l.formats = append(l.formats, in.Format)
		return nil
	}, nil
}

func TestEachFrameArrivesInItsOwnFormat(t *testing.T) {
	onEveryRoute(t, func(t *testing.T, s site, r route) {
		format := func(size int, note string) pipeline.Format {
			return pipeline.Format{Size: size, Attrs: map[string]string{"note": note}}
		}
		var steps []step
		for i := range 100 { // these fit the first ring
			steps = append(steps, step{format: format(1000-i, fmt.Sprint(i)), memory: r.memory, frames: 1 + i%3})
		}
		steps = append(steps,
			step{format: format(1000, strings.Repeat("larger than any message ", 20_000)), memory: r.memory, frames: 2},
			step{format: format(5000, "a second ring"), memory: r.memory, frames: 3},
			step{format: format(10, "fits that"), memory: r.memory, frames: 3},
			step{format: format(9000, "a third ring, and no frame in this format"), memory: r.memory},
			step{format: format(6000, "fits that"), memory: r.memory, frames: 3},
			step{format: format(20_000, "a fourth, in host memory"), frames: 3})
		got := &formatLog{rings: map[*gpu.Buffer]bool{}}
		subscriber, consumer := s.subscribe("s", r.options(stages.Slots(8)), got)
		publisher, producer := s.publish("s", script(steps))
		producer.succeeds()
		consumer.succeeds()

		rest := got.formats
		for _, step := range steps {
			for range step.frames {
				if len(rest) == 0 || rest[0].Size != step.format.Size || rest[0].Attrs["note"] != step.format.Attrs["note"] {
					t.Fatalf("frame %d is missing, or is not in its format", len(got.formats)-len(rest))
				}
				rest = rest[1:]
			}
		}
		own, accounts := subscriber.Report(), publisher.Report().Consumers
		if len(got.rings) != 4 || len(accounts) != 1 || own.Reconnects > 0 || own.Path.Producer != "host" {
			t.Errorf("%d rings; the consumer reports %+v, and the producer %+v", len(got.rings), own, accounts)
		}
	})
}

// stuckSink returns a sink that blocks from its first frame until it is let go.
func stuckSink() (sink pipeline.Sink, letGo func()) {
	gate := make(chan struct{})
	return pipeline.SinkFunc(func(ctx context.Context, _ pipeline.Frame) error {
		select {
		case <-gate:
		case <-ctx.Done():
		}
		return nil
	}), func() { close(gate) }
}

func TestAStuckLossyConsumerHoldsUpNeitherANewRingNorTheEnd(t *testing.T) {
	for _, policy := range []stages.SubscribeOption{stages.Drop(), stages.Latest()} {
		s := newSite(t)
		stuck, letGo := stuckSink()
		_, consumer := s.subscribe("s", []stages.SubscribeOption{policy}, stuck)
		publisher, producer := s.publish("s", script([]step{{format: pipeline.Format{Size: 1}, frames: 3}, {format: pipeline.Format{Size: 2}, frames: 3}}), stages.Grace(time.Hour))
		producer.succeeds()
		letGo()
		if consumer.succeeds(); publisher.Report().Consumers[0].State != "ended" {
			t.Errorf("the producer reports %+v", publisher.Report())
		}
	}
}

// The consumer leaves wherever it happens to be, which is nearly always within a move.
func TestLeavingBetweenRingsIsNoFailure(t *testing.T) {
	var steps []step
	for i := range 200 {
		steps = append(steps, step{format: pipeline.Format{Size: 1 + i}, frames: 1})
	}
	for range 10 {
		s := newSite(t)
		subscriber, consumer := s.subscribe("s", nil, nowhere)
		_, producer := s.publish("s", script(steps), stages.Grace(time.Hour))
		proctest.Eventually(t, "a few moves", func() bool { return subscriber.Report().Frames > 2 })
		consumer.Drain()
		consumer.succeeds()
		producer.succeeds()
	}
}

func TestAPausedProducerDoesNotRunOnWhileItsConsumerLeaves(t *testing.T) {
	s := newSite(t)
	stuck, letGo := stuckSink()
	first, consumer := s.subscribe("s", []stages.SubscribeOption{stages.Frames(2)}, stuck)
	_, producer := s.publish("s", verifiable(gpu.Host, 2000), stages.PauseWhenAlone())
	proctest.Eventually(t, "its two frames", func() bool { return first.Report().Offered == 2 })
	second, next := s.subscribe("s", nil, nowhere)
	next.succeeds()
	letGo()
	consumer.succeeds()
	if producer.succeeds(); second.Report().Frames < 2000-2-8 { // the producer's ring has 8 slots
		t.Errorf("the next consumer reports %+v", second.Report())
	}
}

func TestASourcesLossesReachTheEndOfARelay(t *testing.T) {
	for name, c := range map[string]struct {
		before, between, after int
		cause, want            string
		relayed                int
	}{
		"between frames":              {0, 3, 0, "incomplete", "3 before frame 5", 3},
		"after the last":              {0, 0, 4, "source_overrun", "4 in all", 4},
		"only at the capture's edges": {1, 0, 1, "incomplete", "", 0},
	} {
		t.Run(name, func(t *testing.T) {
			s, format := newSite(t), pipeline.Format{Size: 1}
			var got pipelinetest.Recording
			last, end := s.subscribe("b", nil, &got)
			first, relay := s.subscribe("a", nil, proctest.Publish(t, s.nc, "b"))
			_, producer := s.publish("a", script([]step{
				{format: format, lose: c.before, cause: c.cause, frames: 2},
				{format: format, lose: c.between, cause: c.cause, frames: 2},
				{format: format, lose: c.after, cause: c.cause},
			}))
			producer.succeeds()
			for _, consumer := range []*run{relay, end} {
				if c.want == "" {
					consumer.succeeds()
				} else if err := consumer.wait(); !errors.Is(err, stages.ErrFramesMissing) || !strings.Contains(err.Error(), c.want) {
					t.Errorf("Run returned %v", err)
				}
			}
			if a, b := first.Report(), last.Report(); len(got.Frames) != 4 ||
				a.Dropped[c.cause] != uint64(c.before+c.between+c.after) || b.Dropped["source_lost"] != uint64(c.relayed) {
				t.Errorf("%d frames; the relay reports %+v, and the end %+v", len(got.Frames), a, b)
			}
		})
	}
}

func TestEachSubscriptionOfAPipelineHasItsOwnCounts(t *testing.T) {
	s := newSite(t)
	filtered, whole := proctest.Subscribe(t, s.nc, "a"), proctest.Subscribe(t, s.nc, "b")
	consumer := s.start(func(p *pipeline.Pipeline) {
		p.From(filtered).Then(stages.Filter(func(f pipeline.Frame) bool { return f.Sequence()%10 == 0 })).To(nowhere)
		p.From(whole).To(nowhere)
	})
	s.publish("a", verifiable(gpu.Host, 100))
	s.publish("b", verifiable(gpu.Host, 100))
	consumer.succeeds()
	a, b := filtered.Report(), whole.Report()
	if a.Frames != 10 || a.Dropped["filtered"] != 90 || b.Frames != 100 || len(b.Dropped) > 0 {
		t.Errorf("they report %+v and %+v", a, b)
	}
}
