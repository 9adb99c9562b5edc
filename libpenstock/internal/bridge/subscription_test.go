package bridge

import (
	"context"
	"errors"
	"fmt"
	"io"
	"testing"

	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
)

// fed returns a subscription to a source in its own pipeline. The source sends one frame of each size
// into a ring of two slots, closes sent when they are all queued, and waits to be stopped.
func fed(t *testing.T, latest bool, sizes ...int) (s *Subscription, sent chan struct{}) {
	s = &Subscription{arrived: make(chan struct{}, 1), emptied: make(chan struct{}, 1), latest: latest}
	s.graph, s.done, sent = pipeline.New("consumer"), make(chan struct{}), make(chan struct{})
	s.sink = s.graph.From(pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
		for _, size := range sizes {
			out := testenv.Must(env.NewOutput(pipeline.OutputConfig{Format: pipeline.Format{Size: size}, Slots: 2}))
			if err := errors.Join(testenv.Must(out.Claim(ctx)).Send(size), out.Flush(ctx)); err != nil {
				return err
			}
		}
		close(sent)
		<-ctx.Done()
		return nil
	})).To(s).Named("caller")
	s.opened = make(chan struct{})
	s.settle(func() {}, nil)
	go func() {
		defer close(s.done)
		s.err = s.graph.Run(context.Background())
	}()
	t.Cleanup(func() { _ = s.End("", patience) })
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
