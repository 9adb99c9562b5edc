package bridge

import (
	"context"
	"errors"
	"math/big"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/config"
	"github.com/penstock-go/penstock/internal/config/stageopts"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
)

// A Publication sends arrays as a stream. It is safe for concurrent use.
type Publication struct {
	end
	publisher *stages.Publisher
	format    pipeline.Format // without the type and shape, which come from the arrays
	live      bool
	failure   atomic.Pointer[string] // nil until End or Close; empty for a clean end

	// Produce sets env and stopping, and only then releases sendLock for the first time.
	env      *pipeline.Env
	stopping context.Context
	sendLock chan struct{} // a lock that can time out: it holds a token while nobody is sending
	requests chan *outputRequest

	// These are guarded by sendLock.
	current *outputRequest
	packer  *packer
	next    uint64 // the next sequence number; a dropped frame uses one too
}

// An outputRequest asks Produce to create an output. That waits for consumers and has no timeout, so it may outlast
// the call of Send that asked for it.
type outputRequest struct {
	config pipeline.OutputConfig
	done   chan struct{}
	output *pipeline.Output // nil if it failed
}

// A Header is what travels with an array.
type Header struct {
	Sequence uint64
	Numbered bool // if false, Sequence is ignored, and the frame gets the next number
	// A zero Time selects the default: see [pipeline.Draft].
	Captured, Ingested time.Time
	IngestedNow        bool // use the time at which the array has been copied, after any wait for a slot
	Flags              pipeline.Flags
	Metadata           []byte // up to pipeline.MaxMetadata
	Trace              trace.SpanContext
}

// The options that only a publication in C or Python has. All but the first describe its format.
var (
	liveOption  = &config.Option{Name: "live", Switch: true}
	kindOption  = &config.Option{Name: "kind"}
	clockOption = &config.Option{Name: "clock", Choices: []string{"realtime", string(pipeline.TAI), string(pipeline.DeviceClock)}}
	attrOption  = &config.Option{Name: "attr", Parser: func(_ config.Syntax, text string) (any, error) {
		if !strings.Contains(text, "=") {
			return nil, errors.New("write attr=NAME=VALUE")
		}
		return text, nil
	}}
	rateOption = &config.Option{Name: "rate", Parser: func(_ config.Syntax, text string) (any, error) {
		r, ok := new(big.Rat).SetString(text)
		if !ok || r.Sign() <= 0 || r.Num().BitLen() > 31 || r.Denom().BitLen() > 31 {
			return nil, errors.New("give frames a second, such as 25, 12.5 or 30000/1001")
		}
		return pipeline.Rate{Num: int(r.Num().Int64()), Den: int(r.Denom().Int64())}, nil
	}}
)

var publishOptions = slices.Concat(sharedOptions, config.ProducerOptions, []*config.Option{liveOption, kindOption, clockOption, attrOption, rateOption})

// Publish connects to NATS. The stream is announced when the first array is sent, as that gives the format.
func Publish(stream string, options []string, getenv func(string) string) (*Publication, error) {
	p := &Publication{sendLock: make(chan struct{}, 1), requests: make(chan *outputRequest, 1)}
	if err := p.parse(stream, options, publishOptions); err != nil {
		return nil, err
	}
	p.live = config.Get[bool](p.values, liveOption)
	p.format = pipeline.Format{
		Kind: config.Get[string](p.values, kindOption), Rate: config.Get[pipeline.Rate](p.values, rateOption),
		Clock: pipeline.Clock(strings.TrimPrefix(config.Get[string](p.values, clockOption), "realtime")), // which is the zero Clock
		Attrs: map[string]string{},
	}
	for _, attr := range config.All[string](p.values, attrOption) {
		name, value, _ := strings.Cut(attr, "=")
		p.format.Attrs[name] = value
	}
	if err := p.connect("producer", getenv); err != nil {
		return nil, err
	}
	p.publisher = stages.Publish(p.conn, stream, stageopts.Publish(p.values)...)
	p.graph.From(p).Named("caller").To(p.publisher)
	p.start()
	return p, nil
}

// Produce implements [pipeline.Source]. It only creates outputs: Send fills their slots, on the caller's thread.
func (p *Publication) Produce(ctx context.Context, env *pipeline.Env) (err error) {
	stopping, stop := context.WithCancel(ctx)
	p.env, p.stopping = env, stopping
	p.sendLock <- struct{}{}
	for err == nil && ctx.Err() == nil {
		select {
		case o := <-p.requests:
			o.output, err = env.NewOutput(o.config)
			close(o.done)
		case <-ctx.Done():
		}
	}
	stop()
	<-p.sendLock // and never release it
	p.packer.close()
	if reason := p.failure.Load(); err == nil && reason != nil && *reason != "" {
		err = callerFailure(*reason)
	}
	return err
}

// A callerFailure is the reason that the caller gave to End.
type callerFailure string

func (f callerFailure) Error() string { return string(f) }

// Send copies an array into a slot, and sends that. An array on a GPU is read after the work so far
// on the CUDA stream. When Send returns, the array is no longer in use.
func (p *Publication) Send(a Array, stream uintptr, h Header, timeout time.Duration) error {
	if a.Rank == 0 {
		a.Rank, a.Shape[0] = 1, 1
	}
	n, err := a.check()
	if err != nil {
		return err
	}
	ctx, cancel := withTimeout(timeout)
	defer cancel()
	if err = waitFor(ctx, p.sendLock, p.done); err == nil {
		err = p.send(ctx, a, n, stream, h)
		p.sendLock <- struct{}{}
	}
	if !errors.Is(err, errEnding) {
		return err
	}
	if p.failure.Load() != nil {
		return config.Errorf("the stream has been ended")
	}
	if err = waitFor(ctx, p.done, nil); err != nil {
		return err
	}
	return p.err
}

func (p *Publication) send(ctx context.Context, a Array, n int, stream uintptr, h Header) error {
	if p.stopping.Err() != nil {
		return errEnding
	}
	out, err := p.outputFor(ctx, a)
	if err != nil {
		return err
	}
	if a.GPU >= 0 && n > 0 {
		var failed error
		written := make(chan struct{})
		p.packer.fence.after(stream, func(err error) { failed = err; close(written) })
		// No timeout here: a second try would wait for later work too, and might never catch up.
		if err := waitFor(context.Background(), written, p.stopping.Done()); err != nil {
			return err
		}
		if failed != nil {
			return failed
		}
	}
	d, ok := out.TryClaim()
	if !ok && p.live {
		p.env.Drop(pipeline.SourceOverrun, 1)
		p.takeSequence(h)
		return nil
	}
	if !ok {
		if d, err = p.claim(ctx, out); err != nil {
			return err
		}
	}
	if a.GPU < 0 {
		a.packOnHost(d.Data().Bytes()[:n])
	} else if n > 0 {
		if err := p.packer.pack(d.Data().Slice(0, n), a); err != nil {
			d.Discard()
			return err
		}
	}
	d.SetSequence(p.takeSequence(h))
	if !h.Captured.IsZero() {
		d.SetCaptured(h.Captured)
	}
	if h.IngestedNow {
		d.SetIngested(time.Now())
	} else if !h.Ingested.IsZero() {
		d.SetIngested(h.Ingested)
	}
	d.SetFlags(h.Flags)
	d.SetTrace(h.Trace)
	_ = d.SetMetadata(h.Metadata) // the caller has checked its length
	return d.Send(n)
}

// takeSequence returns a frame's sequence number, and sets the default for the next frame.
func (p *Publication) takeSequence(h Header) uint64 {
	if h.Numbered {
		p.next = h.Sequence
	}
	p.next++
	return p.next - 1
}

func (p *Publication) claim(ctx context.Context, out *pipeline.Output) (pipeline.Draft, error) {
	either, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(p.stopping, cancel)()
	d, err := out.Claim(either)
	switch {
	case err != nil && p.stopping.Err() != nil:
		err = errEnding
	case err != nil && ctx.Err() != nil:
		err = ErrTimeout
	}
	return d, err
}

// outputFor returns an output whose frames can hold the array, whole or as their first rows. It creates one if the
// current output cannot.
func (p *Publication) outputFor(ctx context.Context, a Array) (*pipeline.Output, error) {
	memory := gpu.Host
	if a.GPU >= 0 {
		device, err := openGPU(a.GPU)
		if err != nil {
			return nil, err
		}
		memory = device.Memory()
		if p.packer == nil || p.packer.stream.Device() != device {
			packer, err := newPacker(device)
			if err != nil {
				return nil, err
			}
			p.packer.close()
			p.packer = packer
		}
	}
	for {
		if o := p.current; o != nil {
			if err := waitFor(ctx, o.done, p.stopping.Done()); err != nil {
				return nil, err
			}
			if o.output == nil || p.stopping.Err() != nil {
				return nil, errEnding
			}
			f := o.config.Format
			if o.config.Memory == memory && f.Type == a.Type && a.Shape[0] <= f.Shape[0] && slices.Equal(f.Shape[1:], a.Shape[1:a.Rank]) {
				return o.output, nil
			}
		}
		f := p.format
		f.Type, f.Shape = a.Type, slices.Clone(a.Shape[:a.Rank])
		f.Shape[0] = max(f.Shape[0], 1)
		f, err := f.Complete()
		if err != nil {
			return nil, config.Errorf("%v", err)
		}
		slots := config.Get[int](p.values, config.Slots)
		p.current = &outputRequest{config: pipeline.OutputConfig{Format: f, Memory: memory, Slots: slots, Live: p.live}, done: make(chan struct{})}
		p.requests <- p.current
	}
}

// End ends the stream, as a failure if there is a reason, and waits until the consumers have received
// every frame. Only the first call's reason counts.
func (p *Publication) End(reason string, timeout time.Duration) error {
	p.failure.CompareAndSwap(nil, &reason)
	p.graph.Drain()
	err := p.await(timeout)
	if _, own := errors.AsType[callerFailure](err); own {
		return nil
	}
	return err
}

// Close stops at once. Unless End has finished, the consumers find that their producer was lost.
func (p *Publication) Close() {
	p.failure.CompareAndSwap(nil, new(string))
	p.cancel()
	<-p.done
}

// Report returns a [stages.ProducerReport].
func (p *Publication) Report() any { return p.publisher.Report() }
