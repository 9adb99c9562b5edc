package pipeline_test

import (
	"context"
	"encoding/binary"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/penstock-go/penstock/internal/host/cputime"
	"github.com/penstock-go/penstock/pipeline"
)

const (
	chainSlots = 256
	chainBytes = 64
)

// bothWays runs a benchmark with ordinary stages, and with inline ones. mark makes a stage the one or the other.
func bothWays(b *testing.B, prefix string, run func(b *testing.B, mark marker)) {
	b.Run(prefix+"ordinary", func(b *testing.B) { run(b, ordinary) })
	b.Run(prefix+"inline", func(b *testing.B) { run(b, (*pipeline.Node).Inline) })
}

type marker func(*pipeline.Node) *pipeline.Node

func ordinary(n *pipeline.Node) *pipeline.Node { return n }

// BenchmarkChain passes small frames from a source, through a stage that copies each into a ring of
// its own, to a sink. It does the same with bare channels, in turns, and reports the ratio of the rates.
func BenchmarkChain(b *testing.B) { bothWays(b, "", benchmarkChain) }

func benchmarkChain(b *testing.B, mark marker) {
	const turn = 100_000
	var ours, bare time.Duration
	for b.Loop() {
		start := time.Now()
		if sum := chainOfStages(b, turn, mark); sum != turn*(turn-1)/2 {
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

var chainConfig = pipeline.OutputConfig{Format: pipeline.Format{Size: chainBytes}, Slots: chainSlots}

// numbers sends the numbers below n. It calls claimed, if that is not nil, as soon as it has each slot.
func numbers(n int, claimed func()) pipeline.SourceFunc {
	return func(ctx context.Context, env *pipeline.Env) error {
		out, err := env.NewOutput(chainConfig)
		for i := 0; i < n && err == nil; i++ {
			var d pipeline.Draft
			if d, err = out.Claim(ctx); err == nil {
				if claimed != nil {
					claimed()
				}
				binary.LittleEndian.PutUint64(d.Data().Bytes(), uint64(i))
				err = d.Send(chainBytes)
			}
		}
		return err
	}
}

// busyCopy keeps a core busy for a time, and copies the frame.
func busyCopy(work time.Duration) pipeline.ProcessorFunc {
	return func(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
		out, err := env.NewOutput(chainConfig)
		return func(ctx context.Context, f pipeline.Frame) error {
			if work > 0 {
				for start := time.Now(); time.Since(start) < work; {
				}
			}
			d, err := out.Claim(ctx)
			if err != nil {
				return err
			}
			return d.Send(copy(d.Data().Bytes(), f.Data().Bytes()))
		}, err
	}
}

func chainOfStages(t testing.TB, n int, mark marker) (sum uint64) {
	p := pipeline.New("chain")
	mark(mark(p.From(numbers(n, nil)).Then(busyCopy(0))).To(pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
		sum += binary.LittleEndian.Uint64(f.Data().Bytes())
		return nil
	})))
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

// BenchmarkBusyChain saturates four stages that each work on every frame, and so could use four cores.
func BenchmarkBusyChain(b *testing.B) {
	for _, work := range []time.Duration{200, time.Microsecond, 5 * time.Microsecond, 50 * time.Microsecond} {
		bothWays(b, work.String()+"/", func(b *testing.B, mark marker) {
			p := pipeline.New("chain")
			n := p.From(numbers(b.N, nil))
			for range 4 {
				n = mark(n.Then(busyCopy(work)))
			}
			mark(n.To(ignore))
			if err := p.Run(b.Context()); err != nil {
				b.Fatal(err)
			}
		})
	}
}

// BenchmarkPacedChain measures how long after a frame was due the source has its slot, and the sink, two stages on, has it.
func BenchmarkPacedChain(b *testing.B) {
	for _, rate := range []float64{60, 1000} {
		bothWays(b, fmt.Sprint(rate, "/"), func(b *testing.B, mark marker) {
			claimed, due, taken := make([]time.Time, 0, b.N), make([]time.Time, 0, b.N), make([]time.Time, 0, b.N)
			p := pipeline.New("chain")
			source := p.From(numbers(b.N, func() { claimed = append(claimed, time.Now()) })).Pace(rate)
			mark(mark(source.Then(busyCopy(0))).To(pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
				taken, due = append(taken, time.Now()), append(due, f.Captured())
				return nil
			})))
			before := cputime.Used()
			if err := p.Run(b.Context()); err != nil {
				b.Fatal(err)
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(float64(cputime.Used()-before)/1e3/float64(b.N), "cpu-µs/frame")
			for name, times := range map[string][]time.Time{"claim": claimed, "sink": taken} {
				var late []float64
				for i, at := range times {
					late = append(late, float64(at.Sub(due[i]))/1e3)
				}
				slices.Sort(late)
				b.ReportMetric(late[b.N/2], name+"-p50-µs")
				b.ReportMetric(late[b.N*9/10], name+"-p90-µs")
			}
		})
	}
}
