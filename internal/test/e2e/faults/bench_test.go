//go:build linux

package faults

import (
	"context"
	"log/slog"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
)

// BenchmarkLatestOnASlowLink offers 52 Mbit/s to a link of 10. It gives the frames' age in transfer times, and the
// share of the time for which the link was busy.
func BenchmarkLatestOnASlowLink(b *testing.B) {
	const size, perByte = 64 << 10, 800 * time.Nanosecond
	nc, err := stages.Connect(proctest.NATS(b))
	if err != nil {
		b.Fatal(err)
	}
	defer nc.Close()
	x := newRelay(b)
	x.pace = perByte
	for b.Loop() {
		quiet := pipeline.WithLogger(slog.New(slog.DiscardHandler))
		producer, consumer, subscriber := pipeline.New("producer", quiet), pipeline.New("consumer", quiet), stages.Subscribe(nc, stream, stages.OverLink("tcp"), stages.Latest())
		producer.From(stages.Pattern(stages.PatternConfig{FrameBytes: size, Frames: 500})).Pace(100).
			To(stages.Publish(nc, stream, stages.Listen(x.behind), stages.Advertise(x.front)))
		consumer.From(subscriber).To(pipeline.SinkFunc(func(context.Context, pipeline.Frame) error { return nil }))
		all, ctx := errgroup.WithContext(b.Context())
		all.Go(func() error { return producer.Run(ctx) })
		all.Go(func() error { return consumer.Run(ctx) })
		if err := all.Wait(); err != nil {
			b.Fatal(err)
		}
		r, transfer := subscriber.Report(), (size * perByte).Seconds()
		b.ReportMetric(0, "ns/op")
		b.ReportMetric(r.Latency.P50/1e6/transfer, "p50-transfers")
		b.ReportMetric(r.Latency.Max/1e6/transfer, "max-transfers")
		b.ReportMetric(float64(r.Frames-1)*transfer/r.Seconds, "link-busy")
	}
}
