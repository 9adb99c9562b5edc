// Package bench is `penstock bench`. One process serves test patterns on request, and another takes
// and times them, both through the public pipeline API.
package bench

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/host/cputime"
	"github.com/penstock-go/penstock/internal/stream/control"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
)

const (
	verb = "bench"
	// patience bounds how long either end waits for the other.
	patience = time.Minute
)

// An End is what both ends of a benchmark are told.
type End struct {
	// Stream carries the requests, and then the frames.
	Stream  control.Stream
	GPU     *gpu.Device // nil for a ring in host memory
	Slots   int
	Options []stages.Option
	Logger  *slog.Logger
}

// An order asks for a stream, which lasts until its consumer leaves. One with no size asks only
// whether the server is there.
type order struct {
	control.Header
	FrameBytes int     `json:"frame_bytes"`
	FPS        float64 `json:"fps"` // 0 for flat out
	Verifiable bool    `json:"verifiable"`
}

// A receipt answers an order when its stream has ended.
type receipt struct {
	control.Header
	Cores float64 `json:"cores"` // in use while frames flowed
}

// Serve fills orders, one at a time, until ctx ends.
func (e End) Serve(ctx context.Context) error {
	orders := make(chan *nats.Msg, 8)
	sub, err := e.Stream.Conn.ChanSubscribe(e.Stream.Subject(verb), orders)
	if err != nil {
		return err
	}
	defer func() { _ = sub.Unsubscribe() }() // it fails only on a closed connection
	for {
		select {
		case <-ctx.Done():
			return nil
		case m := <-orders:
			var o order
			var r receipt
			err := control.Decode(m.Data, &o)
			if err == nil && o.FrameBytes != 0 {
				r.Cores, err = e.produce(ctx, o)
			}
			if err != nil {
				e.Logger.Warn("a pass failed", "error", err.Error())
				r.Refusal = &control.Refusal{Code: control.Denied, Reason: fmt.Sprint("at the serving end: ", err)}
			}
			e.Stream.Reply(m, &r)
		}
	}
}

func (e End) produce(ctx context.Context, o order) (cores float64, err error) {
	options := []stages.PublishOption{stages.Timeout(patience), stages.PauseWhenAlone()}
	for _, option := range e.Options {
		options = append(options, option)
	}
	publisher := stages.Publish(e.Stream.Conn, e.Stream.Name, options...)
	p := pipeline.New("bench", pipeline.WithLogger(e.Logger))
	source := p.From(stages.Pattern(stages.PatternConfig{FrameBytes: o.FrameBytes, Memory: e.GPU.Memory(), Slots: e.Slots, Verifiable: o.Verifiable}))
	if o.FPS != 0 {
		source.Pace(o.FPS)
	}
	source.To(publisher)
	err = supervise(ctx, p, func(ctx context.Context) {
		until(ctx, func() bool { return publisher.Report().Frames > 0 })
		m := startMeter()
		until(ctx, func() bool {
			consumers := publisher.Report().Consumers
			return len(consumers) > 0 && consumers[0].State != "streaming"
		})
		_, cores = m.read()
	})
	return cores, err
}

// supervise runs a pipeline, and drains it when watch returns. Watch's context ends with the pipeline.
func supervise(ctx context.Context, p *pipeline.Pipeline, watch func(context.Context)) error {
	running, ended := context.WithCancel(ctx)
	watched := make(chan struct{})
	go func() {
		defer close(watched)
		watch(running)
		p.Drain()
	}()
	err := p.Run(ctx)
	ended()
	<-watched
	return err
}

func until(ctx context.Context, condition func() bool) {
	for !condition() && sleep(ctx, 10*time.Millisecond) {
	}
}

// sleep reports false if ctx ends first.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

type meter struct {
	start time.Time
	cpu   time.Duration
}

func startMeter() meter { return meter{time.Now(), cputime.Used()} }

func (m meter) read() (seconds, cores float64) {
	seconds = time.Since(m.start).Seconds()
	return seconds, (cputime.Used() - m.cpu).Seconds() / seconds
}
