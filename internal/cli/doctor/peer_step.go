package doctor

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/gpudirect"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
)

// runLocalSide runs this host's side of a step.
func (e *End) runLocalSide(ctx context.Context, q request, client bool) (StepResult, error) {
	if crash := e.Facts.Verbs.Crash; q.Link == link.RDMA && crash != "" { // it would crash this process too
		return StepResult{}, errors.New("libibverbs was asked for its NICs, and " + crash)
	}
	onGPU, options := e.GPU != nil && q.Mode != link.Host, e.Options
	if onGPU && q.Mode != "" {
		if chosen := e.Facts.Choice.RDMAMode; !gpudirect.Allows(chosen, q.Mode) {
			return StepResult{}, errors.New("--rdma-mode is " + chosen)
		}
		options = append(slices.Clip(options), stages.RDMAMode(q.Mode))
	}
	ctx, cancel := context.WithTimeoutCause(ctx, stepTimeout, fmt.Errorf("the step did not end within %v", stepTimeout))
	defer cancel()
	stream := fmt.Sprintf("%s.%x-%s-%s", e.Name, uint64(q.Session), q.Link+q.Mode, q.Step)
	publish := append([]stages.PublishOption{stages.OverLink(q.Link)}, e.Publish...)
	subscribe := []stages.SubscribeOption{stages.OverLink(q.Link), stages.Lossless(), stages.Slots(4)}
	for _, o := range options {
		publish, subscribe = append(publish, o), append(subscribe, o)
	}
	pattern := stages.PatternConfig{FrameBytes: 1 << 20, Slots: 4, Verifiable: true}
	if onGPU { // use larger frames, so that kernel launches do not limit the rate
		pattern.Memory, pattern.FrameBytes = e.GPU.Memory(), 4<<20
		subscribe = append(subscribe, stages.OnGPU(e.GPU.Info().Index))
	}

	// Discard the log, because the reasons for any fallback are also in the path.
	p := pipeline.New("doctor", pipeline.WithLogger(slog.New(slog.DiscardHandler)))
	var subscriber *stages.Subscriber
	var trips []time.Duration
	switch {
	case q.Step == stepEcho && client:
		back := make(chan struct{}, 1)
		p.From(e.pings(pattern.Memory, back, &trips)).To(stages.Publish(e.Conn, stream, publish...))
		p.From(stages.Subscribe(e.Conn, stream+"-back", subscribe...)).To(pipeline.SinkFunc(func(context.Context, pipeline.Frame) error {
			select {
			case back <- struct{}{}:
				return nil
			default:
				return errors.New("an unexpected echo arrived")
			}
		}))
	case q.Step == stepEcho:
		p.From(stages.Subscribe(e.Conn, stream, subscribe...)).To(stages.Publish(e.Conn, stream+"-back", publish...))
	case client == (q.Step == stepSend):
		publisher := stages.Publish(e.Conn, stream, publish...)
		p.From(stages.Pattern(pattern)).To(publisher)
		go e.drainAfterWindow(ctx, p, publisher)
	default:
		subscriber = stages.Subscribe(e.Conn, stream, subscribe...)
		p.From(subscriber).To(stages.Verify())
	}
	err := p.Run(ctx)
	if stage, ok := errors.AsType[*pipeline.StageError](err); ok {
		err = stage.Unwrap()
	}
	var result StepResult
	if subscriber != nil && err == nil {
		r := subscriber.Report()
		if r.Path == nil || r.Frames < 2 {
			return result, fmt.Errorf("only %d frames arrived", r.Frames)
		}
		result = StepResult{Path: *r.Path, Frames: r.Frames, Bytes: r.Bytes, Seconds: r.Seconds}
	}
	slices.Sort(trips)
	if len(trips) > 0 {
		result = StepResult{Frames: uint64(len(trips)), P50: trips[len(trips)/2] / 2, P99: trips[len(trips)*99/100] / 2}
	}
	return result, err
}

// drainAfterWindow ends the stream one Window after the consumer has received its first frames.
func (e *End) drainAfterWindow(ctx context.Context, p *pipeline.Pipeline, publisher *stages.Publisher) {
	for ctx.Err() == nil && !slices.ContainsFunc(publisher.Report().Consumers, func(r stages.ConsumerReport) bool { return r.Frames > 1 }) {
		time.Sleep(10 * time.Millisecond)
	}
	time.AfterFunc(e.Window, p.Drain)
}

// pings sends one small frame at a time, and records how long each takes to come back.
func (e *End) pings(memory gpu.Memory, back <-chan struct{}, trips *[]time.Duration) pipeline.Source {
	return pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
		out, err := env.NewOutput(pipeline.OutputConfig{Format: pipeline.Format{Size: echoBytes}, Memory: memory, Slots: 4})
		if err != nil {
			return err
		}
		// GPU memory is not zeroed, so clear each slot before use. Otherwise its old contents would leak to the peer.
		zeros, cleared := gpu.WrapBytes(make([]byte, echoBytes)).Span(), make([]bool, out.Slots())
		var deadline time.Time
		for len(*trips) == 0 || time.Now().Before(deadline) {
			draft, err := out.Claim(ctx)
			if err != nil {
				return err
			}
			if !cleared[draft.Slot()] {
				cleared[draft.Slot()] = true
				if err := gpu.Copy(draft.Data(), zeros); err != nil {
					draft.Discard()
					return err
				}
			}
			sent := time.Now()
			if err := draft.Send(echoBytes); err != nil {
				return err
			}
			select {
			case <-back:
			case <-ctx.Done():
				return context.Cause(ctx)
			}
			if deadline.IsZero() { // the first trip includes setting up both streams, so it does not count
				deadline = time.Now().Add(e.Window / 2)
			} else {
				*trips = append(*trips, time.Since(sent))
			}
		}
		return nil
	})
}
