package bench

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/penstock-go/penstock/internal/observe/histogram"
	"github.com/penstock-go/penstock/internal/stream/control"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
)

// A Plan says what to measure.
type Plan struct {
	Sizes []int
	// Pass is how long each of a size's passes lasts, after a fifth of that to warm up.
	Pass time.Duration
	// FPS is the offered rate for latency. At 0 it is half the size's own rate, up to 1,000.
	FPS float64
	// Kernel adds a pass for the latency to the end of a kernel. Both ends must share a clock.
	Kernel bool
	// Progress is told of each pass as it starts.
	Progress func(done, total int, pass string)
}

// A Result holds the figures for one size.
type Result struct {
	FrameBytes      int          `json:"frame_bytes"`
	Path            *stages.Path `json:"path"`
	FramesPerSecond float64      `json:"frames_per_second"`
	BytesPerSecond  float64      `json:"bytes_per_second"`
	// CPUPerGB is in seconds, of both ends together.
	CPUPerGB float64 `json:"cpu_seconds_per_gb"`
	// Latency runs from when a frame was due until it was handed over, at the Offered rate.
	Offered float64                   `json:"offered_frames_per_second"`
	Latency stages.Latency            `json:"latency_us"`
	Phases  map[string]stages.Latency `json:"phases_us"`
	// KernelLatency runs on until a kernel of the consumer's has read every byte.
	KernelLatency *stages.Latency `json:"kernel_latency_us,omitempty"`
	Verified      uint64          `json:"verified_frames"`
}

// Measure runs the plan against the end that serves the stream. After an error, it returns the
// sizes that it had finished.
func (e End) Measure(ctx context.Context, plan Plan) (results []Result, err error) {
	if err := e.awaitServer(ctx); err != nil {
		return nil, err
	}
	passes := []struct {
		name string
		run  func(context.Context, Plan, *Result) error
	}{{"rate", e.rate}, {"latency", e.latency}, {"verifying", e.verify}, {"latency to a kernel's end", e.kernelLatency}}
	if !plan.Kernel || e.GPU == nil {
		passes = passes[:3]
	}
	for i, size := range plan.Sizes {
		r := Result{FrameBytes: size}
		for j, pass := range passes {
			plan.Progress(i*len(passes)+j, len(plan.Sizes)*len(passes), pass.name)
			if err := pass.run(ctx, plan, &r); err != nil {
				return results, fmt.Errorf("frames of %d bytes, %s: %w", size, pass.name, err)
			}
		}
		results = append(results, r)
	}
	return results, nil
}

func (e End) awaitServer(ctx context.Context) error {
	for start := time.Now(); ; sleep(ctx, 50*time.Millisecond) {
		err := e.Stream.Request(ctx, time.Second, verb, &order{}, &receipt{})
		if !errors.Is(err, control.ErrUnanswered) {
			return err
		}
		if time.Since(start) > patience {
			return fmt.Errorf("nobody served %s within %v: start `penstock bench --serve` with that name on the other host", e.Stream.Name, patience)
		}
	}
}

// A sample is what one pass saw after warming up. Its report covers the warm-up too.
type sample struct {
	stages.ConsumerReport
	perSecond, cores float64
}

var discard = pipeline.SinkFunc(func(context.Context, pipeline.Frame) error { return nil })

func (e End) pass(ctx context.Context, length time.Duration, o order, sink pipeline.Sink) (s sample, err error) {
	options := []stages.SubscribeOption{stages.Timeout(patience), stages.Slots(e.Slots)}
	for _, option := range e.Options {
		options = append(options, option)
	}
	if e.GPU != nil {
		options = append(options, stages.OnGPU(e.GPU.Info().Index))
	}
	subscriber := stages.Subscribe(e.Stream.Conn, e.Stream.Name, options...)
	p := pipeline.New("bench", pipeline.WithLogger(e.Logger))
	p.From(subscriber).To(sink)
	frames := func() uint64 { return subscriber.Report().Frames }

	group, ctx := errgroup.WithContext(ctx)
	var theirs receipt
	group.Go(func() error { return e.Stream.Request(ctx, 2*length+10*patience, verb, &o, &theirs) })
	group.Go(func() error {
		return supervise(ctx, p, func(ctx context.Context) {
			until(ctx, func() bool { return frames() > 0 })
			sleep(ctx, length/5)
			before, m := frames(), startMeter()
			sleep(ctx, length)
			until(ctx, func() bool { return frames() > before })
			n := frames() - before
			seconds, cores := m.read()
			s.perSecond, s.cores = float64(n)/seconds, cores
		})
	})
	err = group.Wait()
	s.ConsumerReport, s.cores = subscriber.Report(), s.cores+theirs.Cores
	if err == nil && (s.perSecond == 0 || s.Reconnects > 0) {
		err = fmt.Errorf("the stream was disturbed, so its figures would mislead: %d frames, %d reconnections", s.Frames, s.Reconnects)
	}
	return s, err
}

func (e End) rate(ctx context.Context, plan Plan, r *Result) error {
	s, err := e.pass(ctx, plan.Pass, order{FrameBytes: r.FrameBytes}, discard)
	r.Path, r.FramesPerSecond, r.BytesPerSecond = s.Path, s.perSecond, s.perSecond*float64(r.FrameBytes)
	r.CPUPerGB = s.cores / (r.BytesPerSecond / 1e9)
	return err
}

func (e End) latency(ctx context.Context, plan Plan, r *Result) error {
	if r.Offered = plan.FPS; r.Offered == 0 {
		r.Offered = math.Ceil(min(r.FramesPerSecond/2, 1000))
	}
	s, err := e.pass(ctx, plan.Pass, order{FrameBytes: r.FrameBytes, FPS: r.Offered}, discard)
	r.Latency, r.Phases = s.Latency, s.Phases
	return err
}

func (e End) verify(ctx context.Context, plan Plan, r *Result) error {
	s, err := e.pass(ctx, plan.Pass/2, order{FrameBytes: r.FrameBytes, Verifiable: true}, stages.Verify())
	r.Verified = s.Frames
	return err
}

func (e End) kernelLatency(ctx context.Context, plan Plan, r *Result) error {
	sink := &timedKernel{}
	_, err := e.pass(ctx, plan.Pass, order{FrameBytes: r.FrameBytes, FPS: r.Offered, Verifiable: true}, sink)
	micros := func(d time.Duration) float64 { return math.Round(float64(d)/100) / 10 }
	r.KernelLatency = &stages.Latency{P50: micros(sink.Quantile(0.5)), P99: micros(sink.Quantile(0.99)), Max: micros(sink.Max())}
	return err
}

// A timedKernel is the verifier, but waits for each frame's kernel.
type timedKernel struct{ histogram.Histogram }

func (k *timedKernel) OpenSink(ctx context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	verify, err := stages.Verify().OpenSink(ctx, env)
	if err != nil {
		return nil, err
	}
	stream, err := env.Stream(env.Inputs()[0].Memory.Device())
	return func(ctx context.Context, f pipeline.Frame) error {
		err := errors.Join(verify(ctx, f), stream.Sync(ctx))
		k.Add(time.Since(f.Ingested()))
		return err
	}, err
}
