// Package bench implements `penstock bench`. One process sends test patterns on request (serve.go), and another receives and
// times them (measure.go). Both use the public pipeline API. chart.go draws the results, and compare.go
// repeats the measurement in each RDMA mode.
package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/config"
	"github.com/penstock-go/penstock/internal/config/stageopts"
	"github.com/penstock-go/penstock/internal/host/cputime"
	"github.com/penstock-go/penstock/internal/stream/control"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
)

const (
	verb = "bench"
	// peerTimeout is how long each end waits for the other.
	peerTimeout = time.Minute
)

// An End is the sending or the receiving end of a benchmark.
type End struct {
	// Stream carries the requests, and then the frames.
	Stream  control.Stream
	GPU     *gpu.Device   // nil for a ring in host memory
	Options config.Values // those of config.PathOptions apply to every pass
	Logger  *slog.Logger

	modes Modes // of the variant that Compare is measuring
}

// A passRequest asks the server to stream frames until the consumer leaves. With no FrameBytes, it is only a ping.
type passRequest struct {
	control.Header
	FrameBytes int     `json:"frame_bytes"`
	FPS        float64 `json:"fps"` // 0 for no limit
	Verifiable bool    `json:"verifiable"`
	RDMAMode   string  `json:"rdma_mode,omitempty"`
}

// A passReply answers a passRequest when the stream has ended.
type passReply struct {
	control.Header
	Cores     float64 `json:"cores"`      // the server's CPU use while frames flowed
	HasChoice bool    `json:"has_choice"` // the server obeys a request's RDMAMode
}

// Serve handles requests until ctx ends. Each ends the pass before it, whose consumer may have failed without ever joining.
func (e End) Serve(ctx context.Context) error {
	requests := make(chan *nats.Msg, 8)
	sub, err := e.Stream.Conn.ChanSubscribe(e.Stream.Subject(verb), requests)
	if err != nil {
		return err
	}
	defer func() { _ = sub.Unsubscribe() }() // it fails only on a closed connection
	var running sync.WaitGroup
	defer running.Wait()
	for stop := func(error) {}; ; {
		select {
		case <-ctx.Done():
			return nil
		case m := <-requests:
			stop(errReplaced)
			running.Wait()
			pass, cancel := context.WithCancelCause(ctx)
			stop = cancel
			running.Go(func() { e.answer(pass, m); cancel(nil) })
		}
	}
}

var errReplaced = errors.New("another benchmark has started: run one --peer at a time")

func (e End) answer(ctx context.Context, m *nats.Msg) {
	var request passRequest
	reply := passReply{HasChoice: e.hasChoice()}
	err := control.Decode(m.Data, &request)
	if err == nil && request.FrameBytes != 0 {
		reply.Cores, err = e.produce(ctx, request)
	}
	if err != nil {
		reply.Refusal = &control.Refusal{Code: control.Denied, Reason: fmt.Sprint("the benchmark server failed: ", cmp.Or(context.Cause(ctx), err))}
		if errors.Is(err, stages.ErrNoPath) {
			reply.Refusal.Code = control.NoLink
		}
		if ctx.Err() == nil {
			e.Logger.Warn("a pass failed", "error", err.Error())
		}
	}
	e.Stream.Reply(m, &reply)
}

func (e End) produce(ctx context.Context, request passRequest) (cores float64, err error) {
	options := append(stageopts.Publish(e.Options), stages.Timeout(peerTimeout), stages.PauseWhenAlone())
	if request.RDMAMode != "" && e.hasChoice() {
		options = append(options, stages.RDMAMode(request.RDMAMode))
	}
	publisher := stages.Publish(e.Stream.Conn, e.Stream.Name, options...)
	p := pipeline.New("bench", pipeline.WithLogger(e.Logger))
	source := p.From(stages.Pattern(stages.PatternConfig{FrameBytes: request.FrameBytes, Memory: e.GPU.Memory(), Slots: config.Get[int](e.Options, config.Slots), Verifiable: request.Verifiable}))
	if request.FPS != 0 {
		source.Pace(request.FPS)
		if config.Get[bool](e.Options, config.BusyPoll) {
			source.BusyWait()
		}
	}
	source.To(publisher)
	err = runAndDrain(ctx, p, func(ctx context.Context) {
		waitUntil(ctx, func() bool { return publisher.Report().Frames > 0 })
		readMeter := startCPUMeter()
		waitUntil(ctx, func() bool {
			consumers := publisher.Report().Consumers
			return len(consumers) > 0 && consumers[0].State != "streaming"
		})
		_, cores = readMeter()
	})
	return cores, err
}

// runAndDrain runs a pipeline, and drains it when watch returns. The context of watch ends with the pipeline.
func runAndDrain(ctx context.Context, p *pipeline.Pipeline, watch func(context.Context)) error {
	var watcher sync.WaitGroup
	defer watcher.Wait()
	running, cancel := context.WithCancel(ctx)
	defer cancel()
	watcher.Go(func() {
		watch(running)
		p.Drain()
	})
	return p.Run(ctx)
}

func waitUntil(ctx context.Context, condition func() bool) {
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

// startCPUMeter returns a function that gives the time since this call, and the cores that the process used in it.
func startCPUMeter() func() (seconds, cores float64) {
	start, before := time.Now(), cputime.Used()
	return func() (seconds, cores float64) {
		seconds = time.Since(start).Seconds()
		return seconds, (cputime.Used() - before).Seconds() / seconds
	}
}
