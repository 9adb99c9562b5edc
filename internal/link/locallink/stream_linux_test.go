package locallink_test

import (
	"context"
	"encoding/binary"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/penstock-go/penstock/internal/link/locallink"
	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
)

// The source sends no burst until the last has arrived, and no heartbeat sends an open batch. So a batch that was forgotten
// stops the stream. The sink keeps the link's goroutine awake while a burst is sent, so that its frames gather on any machine.
func TestNoGatheredFrameIsLeftBehind(t *testing.T) {
	for name, option := range map[string]stages.SubscribeOption{"lossless": stages.Lossless(), "drop": stages.Drop(), "shared": stages.SharedRing()} {
		t.Run(name, func(t *testing.T) {
			locallink.GatherAtAnyRate(t)
			nc, log := proctest.Connect(t, proctest.NATS(t)), pipeline.WithLogger(slog.New(slog.DiscardHandler))
			ctx, cancel := context.WithTimeout(t.Context(), proctest.Patience)
			defer cancel()
			b := &bursts{begun: make(chan struct{}, 1), sent: make(chan struct{}, 1), arrived: make(chan struct{}, 1)}
			for random := rand.New(rand.NewPCG(1, 2)); len(b.lengths) < 40; {
				b.lengths = append(b.lengths, 2+random.IntN(100))
			}
			producer, consumer := pipeline.New("producer", log), pipeline.New("consumer", log)
			producer.From(b).To(proctest.Publish(t, nc, "s"))
			consumer.From(proctest.Subscribe(t, nc, "s", option, stages.OverLink("local"))).To(pipeline.SinkFunc(b.take)).Inline()
			group, ctx := errgroup.WithContext(ctx)
			group.Go(func() error { return producer.Run(ctx) })
			group.Go(func() error { return consumer.Run(ctx) })
			testenv.NoError(t, group.Wait())
			if b.burst != len(b.lengths) {
				t.Errorf("%d of %d bursts arrived", b.burst, len(b.lengths))
			}
		})
	}
}

// bursts is a source, and a sink that keeps in step with it. Each frame holds its sequence number. Some bursts change the format
// half way, and the last ends the stream at once.
type bursts struct {
	lengths              []int
	begun, sent, arrived chan struct{}

	// For the sink.
	burst, inBurst int
	next           uint64
}

func await(ctx context.Context, c <-chan struct{}) error {
	select {
	case <-c:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (b *bursts) Produce(ctx context.Context, env *pipeline.Env) error {
	out, err := env.NewOutput(pipeline.OutputConfig{Format: pipeline.Format{Size: 64}})
	sequence := uint64(0)
	for burst, length := range b.lengths {
		time.Sleep(2 * time.Millisecond) // a consumer starts to gather at most once a millisecond
		for i := 0; i < length && err == nil; i++ {
			if burst%8 == 7 && i == length/2 {
				err = out.SetFormat(pipeline.Format{Size: 8 + burst})
			}
			d, err := out.Claim(ctx)
			if err != nil {
				return err
			}
			binary.LittleEndian.PutUint64(d.Data().Bytes(), sequence)
			sequence++
			if err = d.Send(8); err == nil && i == 0 {
				err = await(ctx, b.begun)
			}
			if err != nil {
				return err
			}
		}
		if b.sent <- struct{}{}; err == nil && burst < len(b.lengths)-1 {
			err = await(ctx, b.arrived)
		}
		if err != nil {
			return fmt.Errorf("burst %d: %w", burst, err)
		}
	}
	return nil
}

func (b *bursts) take(ctx context.Context, f pipeline.Frame) error {
	if got := binary.LittleEndian.Uint64(f.Data().Bytes()); got != b.next || f.Sequence() != b.next {
		return fmt.Errorf("frame %d came with %d in it, in place of %d", f.Sequence(), got, b.next)
	}
	b.next, b.inBurst = b.next+1, b.inBurst+1
	switch b.inBurst {
	case 1:
		b.begun <- struct{}{}
		return await(ctx, b.sent)
	case b.lengths[b.burst]:
		b.burst, b.inBurst = b.burst+1, 0
		b.arrived <- struct{}{}
	}
	return nil
}
