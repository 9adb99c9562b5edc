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
	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/stream/control"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
)

// A Publication sends arrays as a stream. It is safe for concurrent use.
type Publication struct {
	end
	publisher *stages.Publisher
	meaning   pipeline.Format // all but the type and shape
	live      bool
	failure   atomic.Pointer[string]

	// The source's goroutine sets these, and then gives the first turn.
	env      *pipeline.Env
	stopping context.Context
	turn     chan struct{} // holds a token while nobody is sending
	opens    chan *opening

	// These belong to whoever has the turn.
	current *opening
	packer  *packer
	next    uint64 // a frame that is dropped takes a number too
}

// An opening is the making of an output, which waits for consumers, and so may outlast a call.
type opening struct {
	config pipeline.OutputConfig
	done   chan struct{}
	output *pipeline.Output // nil if it failed
}

// A Header is what travels with an array.
type Header struct {
	Sequence uint64
	Numbered bool // else Sequence is one more than the last
	// The zero Time leaves each to its default: see [pipeline.Draft].
	Captured, Ingested time.Time
	IngestedNow        bool // it is when the array has been copied, after any wait for a slot
	Flags              pipeline.Flags
	Metadata           []byte // up to pipeline.MaxMetadata
	Trace              trace.SpanContext
}

// Publish connects to NATS. The stream is offered with its first array, which gives the format.
func Publish(stream string, options []string, getenv func(string) string) (*Publication, error) {
	p := &Publication{turn: make(chan struct{}, 1), opens: make(chan *opening, 1)}
	var own []stages.PublishOption
	p.register()
	p.registerMeaning()
	p.number("wait", 0, flow.MaxMembers, func(n int) { own = append(own, stages.WaitFor(n)) })
	p.text("listen", func(v string) { own = append(own, stages.Listen(v)) })
	p.text("advertise", func(v string) { own = append(own, stages.Advertise(v)) })
	grace := flow.DefaultGrace
	p.seconds("grace", func(d time.Duration) { grace = d })
	p.toggle("live", func() { p.live = true })
	if err := p.parse(stream, options); err != nil {
		return nil, err
	}
	if grace < control.MinGrace || grace > control.MaxGrace {
		return nil, Mistaken("a grace period of %v: it must be from %v to %v", grace, control.MinGrace, control.MaxGrace)
	}
	if err := p.connect("producer", getenv); err != nil {
		return nil, err
	}
	for _, o := range p.shared {
		own = append(own, o)
	}
	p.publisher = stages.Publish(p.conn, stream, append(own, stages.Grace(grace))...)
	p.graph.From(p).Named("caller").To(p.publisher)
	p.start()
	return p, nil
}

func (p *Publication) registerMeaning() {
	m := &p.meaning
	m.Attrs = map[string]string{}
	p.text("kind", func(v string) { m.Kind = v })
	p.choice("clock", []string{"realtime", string(pipeline.TAI), string(pipeline.DeviceClock)}, func(v string) {
		m.Clock = pipeline.Clock(strings.TrimPrefix(v, "realtime"))
	})
	p.flags.Func("attr", "", func(v string) error {
		name, value, ok := strings.Cut(v, "=")
		if m.Attrs[name] = value; !ok {
			return errors.New("write attr=NAME=VALUE")
		}
		return nil
	})
	p.flags.Func("rate", "", func(v string) error {
		r, ok := new(big.Rat).SetString(v)
		if !ok || r.Sign() <= 0 || r.Num().BitLen() > 31 || r.Denom().BitLen() > 31 {
			return errors.New("give frames a second, such as 25, 12.5 or 30000/1001")
		}
		m.Rate = pipeline.Rate{Num: int(r.Num().Int64()), Den: int(r.Denom().Int64())}
		return nil
	})
}

// Produce implements [pipeline.Source].
func (p *Publication) Produce(ctx context.Context, env *pipeline.Env) (err error) {
	stopping, stop := context.WithCancel(ctx)
	p.env, p.stopping = env, stopping
	p.turn <- struct{}{}
	for err == nil && ctx.Err() == nil {
		select {
		case o := <-p.opens:
			o.output, err = env.NewOutput(o.config)
			close(o.done)
		case <-ctx.Done():
		}
	}
	stop()
	<-p.turn // for good
	p.packer.close()
	if reason := p.failure.Load(); err == nil && reason != nil && *reason != "" {
		err = callerFailure(*reason)
	}
	return err
}

type callerFailure string

func (f callerFailure) Error() string { return string(f) }

// errOver says that the pipeline is ending, and will say why.
var errOver = errors.New("over")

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
	ctx, cancel := within(context.Background(), timeout)
	defer cancel()
	if err = receive(ctx, p.turn, p.done); err == nil {
		err = p.send(ctx, a, n, stream, h)
		p.turn <- struct{}{}
	}
	if !errors.Is(err, errOver) {
		return err
	}
	if p.failure.Load() != nil {
		return Mistaken("the stream has been ended")
	}
	if err = receive(ctx, p.done, nil); err != nil {
		return err
	}
	return p.err
}

// receive takes from ready if it can. Else it waits for that, for the end of ctx, or for over.
func receive(ctx context.Context, ready, over <-chan struct{}) error {
	if closed(ready) {
		return nil
	} else if closed(over) { // which a timeout of 0 must not hide
		return errOver
	}
	select {
	case <-ready:
		return nil
	case <-over:
		return errOver
	case <-ctx.Done():
		return ErrTimeout
	}
}

func (p *Publication) send(ctx context.Context, a Array, n int, stream uintptr, h Header) error {
	if p.stopping.Err() != nil {
		return errOver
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
		if err := receive(context.Background(), written, p.stopping.Done()); err != nil {
			return err
		} else if failed != nil {
			return failed
		}
	}
	d, ok := out.TryClaim()
	if !ok && p.live {
		p.env.Drop(pipeline.SourceOverrun, 1)
		p.next = h.after(p.next)
		return nil
	} else if !ok {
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
	p.next = h.after(p.next)
	d.SetSequence(p.next - 1)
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
	_ = d.SetMetadata(h.Metadata) // it is bounded
	return d.Send(n)
}

// after returns the number of the frame after this one.
func (h Header) after(next uint64) uint64 {
	if h.Numbered {
		return h.Sequence + 1
	}
	return next + 1
}

func (p *Publication) claim(ctx context.Context, out *pipeline.Output) (pipeline.Draft, error) {
	either, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(p.stopping, cancel)()
	d, err := out.Claim(either)
	switch {
	case err != nil && p.stopping.Err() != nil:
		err = errOver
	case err != nil && ctx.Err() != nil:
		err = ErrTimeout
	}
	return d, err
}

// outputFor returns an output that the array fits, as a full frame or as its first rows.
func (p *Publication) outputFor(ctx context.Context, a Array) (*pipeline.Output, error) {
	memory := gpu.Host
	if a.GPU >= 0 {
		device, err := openGPU(a.GPU)
		if err != nil {
			return nil, err
		}
		if memory = device.Memory(); p.packer == nil || p.packer.stream.Device() != device {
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
			if err := receive(ctx, o.done, p.stopping.Done()); err != nil {
				return nil, err
			} else if o.output == nil || p.stopping.Err() != nil {
				return nil, errOver
			}
			f := o.config.Format
			if o.config.Memory == memory && f.Type == a.Type && a.Shape[0] <= f.Shape[0] && slices.Equal(f.Shape[1:], a.Shape[1:a.Rank]) {
				return o.output, nil
			}
		}
		f := p.meaning
		f.Type, f.Shape = a.Type, slices.Clone(a.Shape[:a.Rank])
		f.Shape[0] = max(f.Shape[0], 1)
		f, err := f.Complete()
		if err != nil {
			return nil, ArgumentError{err}
		}
		p.current = &opening{config: pipeline.OutputConfig{Format: f, Memory: memory, Slots: p.slots, Live: p.live}, done: make(chan struct{})}
		p.opens <- p.current
	}
}

// End ends the stream, as a failure if there is a reason, and waits until the consumers have had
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
