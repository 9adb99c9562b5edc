package bridge

import (
	"context"
	"errors"
	"fmt"
	"io"
	"testing"
	"testing/synctest"
	"time"

	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
)

// run feeds a subscription from a source in its own pipeline.
func run(t *testing.T, s *Subscription, source pipeline.SourceFunc) {
	s.arrived, s.emptied = make(chan struct{}, 1), make(chan struct{}, 1)
	s.graph, s.done, s.opened = pipeline.New("consumer"), make(chan struct{}), make(chan struct{})
	s.settle(func() { s.sink = s.graph.From(source).To(s).Named("caller") }, nil)
	go func() {
		defer close(s.done)
		s.err = s.graph.Run(context.Background())
	}()
	t.Cleanup(func() { _ = s.End("", patience) })
}

// fed returns a subscription to a source that sends one frame of each size into a ring of two slots, closes sent when
// they are all queued, and waits to be stopped.
func fed(t *testing.T, latest bool, sizes ...int) (s *Subscription, sent chan struct{}) {
	s, sent = &Subscription{latest: latest}, make(chan struct{})
	run(t, s, func(ctx context.Context, env *pipeline.Env) error {
		for _, size := range sizes {
			out := testenv.Must(env.NewOutput(pipeline.OutputConfig{Format: pipeline.Format{Size: size}, Slots: 2}))
			if err := errors.Join(testenv.Must(out.Claim(ctx)).Send(size), out.Flush(ctx)); err != nil {
				return err
			}
		}
		close(sent)
		<-ctx.Done()
		return nil
	})
	return s, sent
}

func TestHeldSlotsCountAcrossFormatsThatShareARing(t *testing.T) {
	s, sent := fed(t, false, 8, 4)
	<-sent
	first, second := testenv.Must(s.Receive(patience)), testenv.Must(s.Receive(patience))
	if _, err := s.Receive(patience); !errors.Is(err, ErrSlotsHeld) {
		t.Errorf("with both slots held: %v", err)
	}
	first.Release(nil)
	second.Release(nil)
}

func TestDiscardedFramesAreThePipelinesDrops(t *testing.T) {
	s, sent := fed(t, true, 8, 4, 4)
	<-sent
	if err := s.End("", patience); err != nil || s.err != nil || fmt.Sprint(s.graph.Dropped()) != "map[abandoned:1 superseded:2]" {
		t.Errorf("it dropped %v: %v, %v", s.graph.Dropped(), err, s.err)
	}
}

func TestEndWithAReasonFailsThePipelineButNotTheCaller(t *testing.T) {
	for _, sizes := range [][]int{nil, {8}} { // before and after the sink has opened
		s, sent := fed(t, false, sizes...)
		<-sent
		if err := s.End("KeyError: 'model'", patience); err != nil || fmt.Sprint(s.err) != "caller: KeyError: 'model'" {
			t.Errorf("End returned %v, and the pipeline %v", err, s.err)
		}
		if _, err := s.Receive(patience); !errors.Is(err, io.EOF) {
			t.Errorf("afterwards: %v", err)
		}
	}
}

func TestASlowCallerSkipsStaleFramesUnlessItCountsThem(t *testing.T) {
	for _, counted := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			const period, limit = 10 * time.Millisecond, 250 * time.Millisecond
			s := &Subscription{counted: counted}
			run(t, s, func(ctx context.Context, env *pipeline.Env) error {
				config := pipeline.OutputConfig{Format: pipeline.Format{Size: 1}, Slots: 40, Live: true, Freshness: pipeline.Freshness{Limit: limit}}
				for out := testenv.Must(env.NewOutput(config)); ctx.Err() == nil; time.Sleep(period) {
					if d, ok := out.TryClaim(); ok {
						testenv.NoError(t, d.Send(1))
					}
				}
				return nil
			})
			for n := range uint64(5) {
				time.Sleep(3 * time.Second) // in which the ring could fill many times
				f := testenv.Must(s.Receive(0))
				if age := time.Since(f.Captured()); counted && f.Sequence() != n || !counted && (age > limit || age < limit-period) {
					t.Errorf("counted %v: receive %d gave frame %d, %v old", counted, n, f.Sequence(), age)
				}
				f.Release(nil)
			}
			if stale := s.graph.Dropped()[pipeline.Stale]; (stale == 0) != counted {
				t.Errorf("counted %v: %d frames were stale", counted, stale)
			}
		})
	}
}

func TestTheAgeAtTheSinkRunsUntilTheCallerTakesTheFrame(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, sent := fed(t, false, 1)
		<-sent
		time.Sleep(8 * time.Second)
		testenv.Must(s.Receive(0)).Release(nil)
		if age := s.sink.Summary().Age; age.P50 != 8*time.Second {
			t.Errorf("the age is %+v", age)
		}
	})
}
