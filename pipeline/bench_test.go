package pipeline_test

import (
	"context"
	"encoding/binary"
	"testing"
	"time"

	"github.com/penstock-go/penstock/pipeline"
)

const (
	chainSlots = 256
	chainBytes = 64
)

// BenchmarkChain passes small frames from a source, through a stage that copies each into a ring of
// its own, to a sink. It does the same with bare channels, in turns, and reports the ratio of the rates.
func BenchmarkChain(b *testing.B) {
	const turn = 100_000
	var ours, bare time.Duration
	for b.Loop() {
		start := time.Now()
		if sum := chainOfStages(b, turn); sum != turn*(turn-1)/2 {
			b.Fatalf("the stages' sum is %d", sum)
		}
		ours += time.Since(start)
		start = time.Now()
		if sum := chainOfChannels(turn); sum != turn*(turn-1)/2 {
			b.Fatalf("the channels' sum is %d", sum)
		}
		bare += time.Since(start)
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(float64(ours)/float64(b.N*turn), "ns/frame")
	b.ReportMetric(float64(bare)/float64(b.N*turn), "bare-ns/frame")
	b.ReportMetric(float64(bare)/float64(ours), "ratio")
}

func chainOfStages(t testing.TB, n int) (sum uint64) {
	config := pipeline.OutputConfig{Format: pipeline.Format{Size: chainBytes}, Slots: chainSlots}
	p := pipeline.New("chain")
	p.From(pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
		out, err := env.NewOutput(config)
		for i := 0; i < n && err == nil; i++ {
			var d pipeline.Draft
			if d, err = out.Claim(ctx); err == nil {
				binary.LittleEndian.PutUint64(d.Data().Bytes(), uint64(i))
				err = d.Send(chainBytes)
			}
		}
		return err
	})).Then(pipeline.ProcessorFunc(func(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
		out, err := env.NewOutput(config)
		return func(ctx context.Context, f pipeline.Frame) error {
			d, err := out.Claim(ctx)
			if err != nil {
				return err
			}
			return d.Send(copy(d.Data().Bytes(), f.Data().Bytes()))
		}, err
	})).To(pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
		sum += binary.LittleEndian.Uint64(f.Data().Bytes())
		return nil
	}))
	if err := p.Run(t.Context()); err != nil {
		t.Fatal(err)
	}
	return sum
}

// chainOfChannels has no cancellation, times, numbers or checks: only the buffers go round.
func chainOfChannels(n int) (sum uint64) {
	ring := func() (free, full chan []byte) {
		free, full = make(chan []byte, chainSlots), make(chan []byte, chainSlots)
		for range chainSlots {
			free <- make([]byte, chainBytes)
		}
		return free, full
	}
	free1, full1 := ring()
	free2, full2 := ring()
	go func() {
		for i := range n {
			b := <-free1
			binary.LittleEndian.PutUint64(b, uint64(i))
			full1 <- b
		}
		close(full1)
	}()
	go func() {
		for in := range full1 {
			out := <-free2
			copy(out, in)
			full2 <- out
			free1 <- in
		}
		close(full2)
	}()
	for b := range full2 {
		sum += binary.LittleEndian.Uint64(b)
		free2 <- b
	}
	return sum
}
