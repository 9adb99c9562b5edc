package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"golang.org/x/sync/errgroup"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/stream/control"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
)

// The steps of a test between two hosts, named from the side of the one that asks.
const (
	stepHello   = "hello"
	stepSend    = "send"
	stepReceive = "receive"
	stepEcho    = "echo"
	stepBye     = "bye"
	stepAlive   = "alive" // asked while another runs
)

const (
	verbDoctor = "doctor"
	// MaxName leaves room in a stream's name for the session and the step.
	MaxName = 150
	// stepLimit covers every route that the rdma link may try, and then the stream.
	stepLimit = time.Minute
	echoBytes = 4096
)

var errGone = errors.New("the other host's doctor went away during the test")

// Peer is the outcome of a test with another host.
type Peer struct {
	Name     string
	Host     string `json:",omitempty"`
	SameHost bool   `json:",omitempty"`
	Error    string `json:",omitempty"` // why there was no test
	Legs     []Leg
}

// A Leg is the outcome of one step on one link.
type Leg struct {
	Step, Link string
	Error      string      `json:",omitempty"`
	Path       stages.Path `json:",omitzero"`
	Frames     uint64
	Bytes      uint64
	Seconds    float64
	// P50 and P99 are half the round trip of an echo, so they need no common clock.
	P50, P99 time.Duration `json:",omitempty"`
}

// An End is one host's part in a test. It runs ordinary streams, so it proves what they will do.
type End struct {
	Conn    *nats.Conn
	Name    string
	GPU     *gpu.Device // nil for rings in host memory
	NoRDMA  string      // why libibverbs must not be called, if it must not
	Options []stages.Option
	Publish []stages.PublishOption
	Window  time.Duration // how long each stream runs
	Log     *slog.Logger
}

type request struct {
	control.Header
	Session control.ID      `json:"session"`
	From    control.Process `json:"from"`
	Step    string          `json:"step"`
	Link    string          `json:"link,omitempty"`
}

type reply struct {
	control.Header
	From control.Process `json:"from"`
	Leg  Leg             `json:"leg"`
}

func (e *End) subjects() control.Stream { return control.Stream{Conn: e.Conn, Name: e.Name} }

// Test streams to and from the host that serves the end's name, by rdma, and by tcp if that fails.
// It waits for that host for as long as patience.
func (e *End) Test(ctx context.Context, patience time.Duration) *Peer {
	p := &Peer{Name: e.Name}
	q := request{Session: control.NewID(), From: control.Self(), Step: stepHello}
	var hello reply
	for deadline := time.Now().Add(patience); ; time.Sleep(100 * time.Millisecond) {
		hello = reply{}
		err := e.subjects().Request(ctx, 2*time.Second, verbDoctor, &q, &hello)
		if err == nil {
			break
		}
		unanswered := errors.Is(err, control.ErrUnanswered)
		if busy := hello.Refusal != nil && hello.Refusal.Code == control.Busy; (unanswered || busy) && time.Now().Before(deadline) {
			continue
		}
		if p.Error = err.Error(); unanswered {
			p.Error = fmt.Sprintf("nobody serves %q on this NATS server, after %v", e.Name, patience)
		}
		return p
	}
	q.Epoch, p.Host, p.SameHost = hello.Epoch, control.Printable(hello.From.Host, 64), hello.From.Kernel == q.From.Kernel

	for _, q.Link = range []string{link.RDMA, link.TCP} {
		failed := false
		for _, q.Step = range []string{stepSend, stepReceive, stepEcho} {
			if ctx.Err() != nil || failed && q.Step == stepEcho {
				break
			}
			e.Log.Info("testing", "peer", p.Host, "link", q.Link, "step", q.Step)
			leg, err := e.lead(ctx, q)
			if errors.Is(err, errGone) {
				p.Error = errGone.Error()
				return p
			}
			leg.Step, leg.Link, leg.Error = q.Step, q.Link, errorText(err)
			p.Legs, failed = append(p.Legs, leg), failed || err != nil
		}
		if !failed {
			break
		}
	}
	q.Step = stepBye
	_ = e.subjects().Request(context.WithoutCancel(ctx), 2*time.Second, verbDoctor, &q, &reply{}) // else the session expires
	return p
}

// lead runs one step on both hosts. The first to fail knows the reason, and ends the wait for the other.
func (e *End) lead(ctx context.Context, q request) (Leg, error) {
	var ours Leg
	var theirs reply
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go e.watch(ctx, q, cancel)
	watched := ctx
	both, ctx := errgroup.WithContext(ctx)
	both.Go(func() (err error) {
		if ours, err = e.play(ctx, q, true); err != nil {
			return fmt.Errorf("here: %w", err)
		}
		return nil
	})
	both.Go(func() error {
		if err := e.subjects().Request(ctx, stepLimit+5*time.Second, verbDoctor, new(q), &theirs); errors.Is(err, control.ErrUnanswered) {
			return errGone
		} else if err != nil {
			return fmt.Errorf("on the other host: %w", err)
		}
		return nil
	})
	if err := both.Wait(); err != nil {
		return Leg{}, cmp.Or(context.Cause(watched), err)
	}
	if q.Step == stepSend { // the consumer has the counts
		return theirs.Leg, nil
	}
	return ours, nil
}

// watch notices a server that has gone, whose answer to a step would otherwise be awaited to the limit.
func (e *End) watch(ctx context.Context, q request, gone func(error)) {
	for q.Step = stepAlive; ctx.Err() == nil; {
		select {
		case <-time.After(500 * time.Millisecond):
		case <-ctx.Done():
		}
		if errors.Is(e.subjects().Request(ctx, 20*time.Second, verbDoctor, &q, &reply{}), control.ErrUnanswered) {
			gone(errGone)
		}
	}
}

// play runs this host's side of a step.
func (e *End) play(ctx context.Context, q request, leader bool) (Leg, error) {
	if q.Link == link.RDMA && e.NoRDMA != "" {
		return Leg{}, errors.New(e.NoRDMA)
	}
	ctx, cancel := context.WithTimeoutCause(ctx, stepLimit, fmt.Errorf("the step did not end within %v", stepLimit))
	defer cancel()
	stream := fmt.Sprintf("%s.%x-%s-%s", e.Name, uint64(q.Session), q.Link, q.Step)
	publish := append([]stages.PublishOption{stages.OverLink(q.Link)}, e.Publish...)
	subscribe := []stages.SubscribeOption{stages.OverLink(q.Link), stages.Lossless(), stages.Slots(4)}
	for _, o := range e.Options {
		publish, subscribe = append(publish, o), append(subscribe, o)
	}
	pattern := stages.PatternConfig{FrameBytes: 1 << 20, Slots: 4, Verifiable: true}
	if e.GPU != nil { // larger, so that the launches of the pattern's kernels do not set the rate
		pattern.Memory, pattern.FrameBytes = e.GPU.Memory(), 4<<20
		subscribe = append(subscribe, stages.OnGPU(e.GPU.Info().Index))
	}

	// The reasons for stepping down come back in the path.
	p := pipeline.New("doctor", pipeline.WithLogger(slog.New(slog.DiscardHandler)))
	var subscriber *stages.Subscriber
	var trips []time.Duration
	switch {
	case q.Step == stepEcho && leader:
		back := make(chan struct{}, 1)
		p.From(e.pings(pattern.Memory, back, &trips)).To(stages.Publish(e.Conn, stream, publish...))
		p.From(stages.Subscribe(e.Conn, stream+"-back", subscribe...)).To(pipeline.SinkFunc(func(context.Context, pipeline.Frame) error {
			select {
			case back <- struct{}{}:
				return nil
			default:
				return errors.New("an echo came that nobody waits for")
			}
		}))
	case q.Step == stepEcho:
		p.From(stages.Subscribe(e.Conn, stream, subscribe...)).To(stages.Publish(e.Conn, stream+"-back", publish...))
	case leader == (q.Step == stepSend):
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
	var leg Leg
	if subscriber != nil && err == nil {
		r := subscriber.Report()
		if r.Path == nil || r.Frames < 2 {
			return leg, fmt.Errorf("only %d frames arrived", r.Frames)
		}
		leg = Leg{Path: *r.Path, Frames: r.Frames, Bytes: r.Bytes, Seconds: r.Seconds}
	}
	if slices.Sort(trips); len(trips) > 0 {
		leg = Leg{Frames: uint64(len(trips)), P50: trips[len(trips)/2] / 2, P99: trips[len(trips)*99/100] / 2}
	}
	return leg, err
}

// drainAfterWindow ends a stream a window after its consumer has had its first frames.
func (e *End) drainAfterWindow(ctx context.Context, p *pipeline.Pipeline, publisher *stages.Publisher) {
	for ctx.Err() == nil && !slices.ContainsFunc(publisher.Report().Consumers, func(r stages.ConsumerReport) bool { return r.Frames > 1 }) {
		time.Sleep(10 * time.Millisecond)
	}
	time.AfterFunc(e.Window, p.Drain)
}

// pings sends one small frame at a time, and notes how long each takes to come back.
func (e *End) pings(memory gpu.Memory, back <-chan struct{}, trips *[]time.Duration) pipeline.Source {
	return pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
		out, err := env.NewOutput(pipeline.OutputConfig{Format: pipeline.Format{Size: echoBytes}, Memory: memory, Slots: 4})
		if err != nil {
			return err
		}
		// Device memory is not zeroed, and what it held is nobody else's business.
		zeros, cleared := gpu.WrapBytes(make([]byte, echoBytes)).Span(), make([]bool, out.Slots())
		var over atomic.Bool
		for first := true; !over.Load() || len(*trips) == 0; first = false {
			draft, err := out.Claim(ctx)
			if err != nil {
				return err
			}
			if !cleared[draft.Slot()] {
				if cleared[draft.Slot()], err = true, gpu.Copy(draft.Data(), zeros); err != nil {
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
			if first { // it waited for both streams to be set up
				time.AfterFunc(e.Window/2, func() { over.Store(true) })
			} else {
				*trips = append(*trips, time.Since(sent))
			}
		}
		return nil
	})
}
