package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/penstock-go/penstock/internal/config/stageopts"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/observe/histogram"
	"github.com/penstock-go/penstock/internal/stream/control"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
)

// A Plan says what to measure.
type Plan struct {
	Sizes []int
	// Pass is how long each pass measures. A warm-up of a fifth of that time comes first.
	Pass time.Duration
	// FPS is the frame rate of the latency pass. 0 means half of the measured maximum rate, up to 1,000.
	FPS float64
	// Kernel adds a pass that measures latency until a GPU kernel has finished. Both ends must share a clock.
	Kernel bool
	// Only, if set, names the one pass to run: rate, latency, verify or kernel. The other figures are then 0.
	Only string
	// Progress is called at the start of each pass.
	Progress func(done, total int, pass string)
}

// A Result holds the figures for one size.
type Result struct {
	FrameBytes      int          `json:"frame_bytes"`
	Path            *stages.Path `json:"path"`
	FramesPerSecond float64      `json:"frames_per_second"`
	BytesPerSecond  float64      `json:"bytes_per_second"`
	// CPUPerGB is the CPU time of both ends together, in seconds.
	CPUPerGB float64 `json:"cpu_seconds_per_gb"`
	// Offered is the frame rate at which Latency was measured. Latency is from when a frame was due until the sink got it.
	Offered float64                   `json:"offered_frames_per_second"`
	Latency stages.Latency            `json:"latency_us"`
	Phases  map[string]stages.Latency `json:"phases_us"`
	// KernelLatency also includes a kernel in the consumer that reads every byte.
	KernelLatency *stages.Latency `json:"kernel_latency_us,omitempty"`
	Verified      uint64          `json:"verified_frames"`
}

// Measure runs the plan against the server. With an error, it also returns the results of the sizes that it finished.
func (e End) Measure(ctx context.Context, plan Plan) (results []Result, err error) {
	if _, err := e.awaitServer(ctx); err != nil {
		return nil, err
	}
	type pass struct {
		key, name string
		run       func(context.Context, Plan, *Result) error
	}
	passes := []pass{{"rate", "rate", e.rate}, {"latency", "latency", e.latency}, {"verify", "verifying", e.verify}}
	if plan.Kernel && e.GPU != nil {
		passes = append(passes, pass{"kernel", "latency to a kernel's end", e.kernelLatency})
	}
	if passes = slices.DeleteFunc(passes, func(p pass) bool { return plan.Only != "" && p.key != plan.Only }); len(passes) == 0 {
		return nil, fmt.Errorf("there is no pass %q: choose rate, latency, verify or, with a GPU on one host, kernel", plan.Only)
	}
	for i, size := range plan.Sizes {
		r := Result{FrameBytes: size, Offered: plan.FPS}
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

func (e End) awaitServer(ctx context.Context) (reply passReply, err error) {
	for start := time.Now(); ; sleep(ctx, 50*time.Millisecond) {
		err = e.Stream.Request(ctx, time.Second, verb, &passRequest{}, &reply)
		if !errors.Is(err, control.ErrUnanswered) {
			return reply, err
		}
		if time.Since(start) > peerTimeout {
			return reply, fmt.Errorf("no benchmark server answered for %s within %v: start `penstock bench --serve` with that name on the other host", e.Stream.Name, peerTimeout)
		}
	}
}

// A sample is the result of one pass. The report includes the warm-up, but perSecond and cores do not.
type sample struct {
	stages.ConsumerReport
	perSecond, cores float64
}

var discard = pipeline.SinkFunc(func(context.Context, pipeline.Frame) error { return nil })

func (e End) runPass(ctx context.Context, length time.Duration, request passRequest, sink pipeline.Sink) (s sample, err error) {
	options := append(stageopts.Subscribe(e.Options), stages.Timeout(peerTimeout))
	if e.GPU != nil {
		options = append(options, stages.OnGPU(e.GPU.Info().Index))
	}
	if e.modes != (Modes{}) {
		options, request.RDMAMode = append(options, stages.OverLink(link.RDMA)), e.modes.Producer
	}
	if e.modes.Consumer != "" {
		options = append(options, stages.RDMAMode(e.modes.Consumer))
	}
	subscriber := stages.Subscribe(e.Stream.Conn, e.Stream.Name, options...)
	p := pipeline.New("bench", pipeline.WithLogger(e.Logger))
	p.From(subscriber).To(sink).Inline()
	frames := func() uint64 { return subscriber.Report().Frames }

	group, ctx := errgroup.WithContext(ctx)
	var reply passReply
	group.Go(func() error { return e.Stream.Request(ctx, 2*length+10*peerTimeout, verb, &request, &reply) })
	group.Go(func() error {
		return runAndDrain(ctx, p, func(ctx context.Context) {
			waitUntil(ctx, func() bool { return frames() > 0 })
			sleep(ctx, length/5)
			before, readMeter := frames(), startCPUMeter()
			sleep(ctx, length)
			waitUntil(ctx, func() bool { return frames() > before })
			n := frames() - before
			seconds, cores := readMeter()
			s.perSecond, s.cores = float64(n)/seconds, cores
		})
	})
	err = group.Wait()
	s.ConsumerReport, s.cores = subscriber.Report(), s.cores+reply.Cores
	if err == nil && (s.perSecond == 0 || s.Reconnects > 0) {
		err = fmt.Errorf("the stream stalled or reconnected, so the measurement is not valid: %d frames, %d reconnections", s.Frames, s.Reconnects)
	}
	return s, err
}

func (e End) rate(ctx context.Context, plan Plan, r *Result) error {
	s, err := e.runPass(ctx, plan.Pass, passRequest{FrameBytes: r.FrameBytes}, discard)
	r.Path, r.FramesPerSecond, r.BytesPerSecond = s.Path, s.perSecond, s.perSecond*float64(r.FrameBytes)
	r.CPUPerGB = s.cores / (r.BytesPerSecond / 1e9)
	return err
}

func (e End) latency(ctx context.Context, plan Plan, r *Result) error {
	if r.Offered == 0 {
		r.Offered = math.Ceil(min(r.FramesPerSecond/2, 1000))
	}
	s, err := e.runPass(ctx, plan.Pass, passRequest{FrameBytes: r.FrameBytes, FPS: r.Offered}, discard)
	r.Latency, r.Phases = s.Latency, s.Phases
	return err
}

func (e End) verify(ctx context.Context, plan Plan, r *Result) error {
	s, err := e.runPass(ctx, plan.Pass/2, passRequest{FrameBytes: r.FrameBytes, Verifiable: true}, stages.Verify())
	r.Verified, r.Path = s.Frames, cmp.Or(r.Path, s.Path)
	return err
}

func (e End) kernelLatency(ctx context.Context, plan Plan, r *Result) error {
	sink := &timedKernel{}
	s, err := e.runPass(ctx, plan.Pass, passRequest{FrameBytes: r.FrameBytes, FPS: r.Offered, Verifiable: true}, sink)
	if r.Phases == nil { // there was no latency pass
		r.Phases = s.Phases
	}
	micros := func(d time.Duration) float64 { return math.Round(float64(d)/100) / 10 }
	sink.mu.Lock()
	defer sink.mu.Unlock()
	h := &sink.latency
	r.KernelLatency = &stages.Latency{P50: micros(h.Quantile(0.5)), P99: micros(h.Quantile(0.99)), Max: micros(h.Max())}
	return err
}

// A timedKernel verifies each frame, and records the latency when the verifying kernel has ended.
type timedKernel struct {
	mu      sync.Mutex
	latency histogram.Histogram
}

func (k *timedKernel) OpenSink(ctx context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	verify, err := stages.Verify().OpenSink(ctx, env)
	if err != nil {
		return nil, err
	}
	stream, err := env.Stream(env.Inputs()[0].Memory.Device())
	return func(ctx context.Context, f pipeline.Frame) error {
		err, due := verify(ctx, f), f.Ingested()
		stream.Record().Notify(func(error) { // the verifier reports a failure
			k.mu.Lock()
			defer k.mu.Unlock()
			k.latency.Add(time.Since(due))
		})
		return err
	}, err
}
