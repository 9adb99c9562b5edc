package e2e

import (
	"math"
	"strconv"
	"strings"
	"testing"
	"time"

	"gonum.org/v1/gonum/stat"

	"github.com/penstock-go/penstock/internal/test/otlptest"
	"github.com/penstock-go/penstock/internal/test/proctest"
)

// BenchmarkTracingCost streams flat out between two processes, with default tracing and without, in
// turns. It reports the mean loss of throughput over the pairs of runs, and its standard error. The
// runs last a second, so the sample's first burst makes them trace twice as much as a long one would.
func BenchmarkTracingCost(b *testing.B) {
	for _, size := range []int{1 << 10, 1 << 20} {
		b.Run(strconv.Itoa(size), func(b *testing.B) {
			url, r := proctest.NATS(b), otlptest.StartCounter(b)
			rate := func(variables []string) float64 {
				consumer := proctest.Consumer(b, url, "s", "--memory", "host").Env(variables...).Start()
				proctest.Producer(b, url, "s", "pattern", "--memory", "host", "--frame-bytes", strconv.Itoa(size), "--duration", "1s").Env(variables...).Start().Exits(0)
				report := consumer.Exits(0).Report()
				return float64(report.Frames) / report.Seconds
			}
			var plain, losses []float64
			for i := 0; b.Loop(); i++ {
				var rates [2]float64
				for _, on := range []int{i % 2, 1 - i%2} {
					rates[on] = rate([][]string{nil, r.Variables}[on])
				}
				plain, losses = append(plain, rates[0]), append(losses, 100*math.Log(rates[0]/rates[1]))
			}
			loss, spread := stat.MeanStdDev(losses, nil)
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(stat.Mean(plain, nil), "frames/s")
			b.ReportMetric(loss, "%loss")
			b.ReportMetric(stat.StdErr(spread, float64(len(losses))), "±%")
			b.ReportMetric(float64(r.Count())/float64(b.N), "spans/run")
		})
	}
}

// BenchmarkTracingEveryFrame traces 10,000 frames a second. It fails if a span is lost. The CPU time,
// of both processes together, and the lag, until they have exited, are beyond those of a run untraced.
func BenchmarkTracingEveryFrame(b *testing.B) {
	const frames = 30_000
	tracedPair(b, 1, nil) // which builds the commands
	for b.Loop() {
		r := otlptest.StartCounter(b)
		cpu := func(variables []string) (used time.Duration, rate float64) {
			producer, consumer := tracedPair(b, frames, variables, "--fps", "10000")
			for _, p := range []*proctest.Process{producer, consumer} {
				used += p.Cmd.ProcessState.UserTime() + p.Cmd.ProcessState.SystemTime()
			}
			return used, frames / consumer.Report().Seconds
		}
		began := time.Now()
		plain, _ := cpu(nil)
		between := time.Now()
		traced, rate := cpu(append(r.Variables, "OTEL_TRACES_SAMPLER=always_on"))
		if want := frames * len(strings.Fields(strings.ReplaceAll(wholeTrace, "(", " "))); r.Count() != want {
			b.Errorf("%d spans came, of %d", r.Count(), want)
		}
		b.ReportMetric(0, "ns/op")
		b.ReportMetric(rate, "frames/s")
		b.ReportMetric(float64((time.Since(between) - between.Sub(began)).Milliseconds()), "lag-ms")
		b.ReportMetric(float64(r.Count()), "spans")
		b.ReportMetric(float64((traced-plain).Microseconds())/frames, "cpu-µs/frame")
	}
}
