package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/cenkalti/backoff/v7"
	"github.com/nats-io/nats.go"
	"golang.org/x/sync/errgroup"
	"golang.org/x/time/rate"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/stream/control"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
)

// The steps of a test between two hosts, named from the client's side. The client is the host that runs --peer.
const (
	stepHello   = "hello"
	stepSend    = "send"
	stepReceive = "receive"
	stepEcho    = "echo"
	stepBye     = "bye"
	stepAlive   = "alive" // sent while another step runs
)

const (
	verbDoctor = "doctor"
	// MaxName limits a test's name, so that the session and the step fit in a stream name.
	MaxName = 150
	// stepTimeout is long enough for every route that the rdma link may try, and then for the stream.
	stepTimeout = time.Minute
	echoBytes   = 4096
)

var errPeerGone = errors.New("the other host's doctor went away during the test")

// Peer is the outcome of a test with another host.
type Peer struct {
	Name     string
	Host     string       `json:",omitempty"`
	SameHost bool         `json:",omitempty"`
	Error    string       `json:",omitempty"` // why the test could not run
	Steps    []StepResult `json:"Legs"`
}

// A StepResult is the outcome of one step on one link.
type StepResult struct {
	Step, Link string
	Error      string      `json:",omitempty"`
	Path       stages.Path `json:",omitzero"`
	Frames     uint64
	Bytes      uint64
	Seconds    float64
	// P50 and P99 are half the round trip of an echo, so they need no common clock.
	P50, P99 time.Duration `json:",omitempty"`
}

// An End is one host's side of a test. It runs ordinary streams, so the test shows what a user's streams will do.
type End struct {
	Conn    *nats.Conn
	Name    string
	GPU     *gpu.Device // nil for rings in host memory
	NoRDMA  string      // if set, the reason why libibverbs must not be called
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
	From   control.Process `json:"from"`
	Result StepResult      `json:"leg"`
}

func (e *End) subjects() control.Stream { return control.Stream{Conn: e.Conn, Name: e.Name} }

// Test streams to and from the host that serves the End's name. It uses rdma, and then tcp if rdma fails. It waits up to
// timeout for that host to appear.
func (e *End) Test(ctx context.Context, timeout time.Duration) *Peer {
	p := &Peer{Name: e.Name}
	q := request{Session: control.NewID(), From: control.Self(), Step: stepHello}
	hello, err := backoff.Retry(ctx, func() (hello reply, err error) {
		err = e.subjects().Request(ctx, 2*time.Second, verbDoctor, &q, &hello)
		if errors.Is(err, control.ErrUnanswered) || hello.Refusal != nil && hello.Refusal.Code == control.Busy {
			return hello, err
		}
		return hello, backoff.Permanent(err)
	}, backoff.WithBackOff(backoff.NewConstantBackOff(100*time.Millisecond)), backoff.WithMaxElapsedTime(max(timeout, 1))) // 0 means no limit
	if err != nil {
		p.Error = backoff.AsRetryError(err).LastErr.Error()
		if errors.Is(err, control.ErrUnanswered) {
			p.Error = fmt.Sprintf("nobody serves %q on this NATS server, after waiting for %v", e.Name, timeout)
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
			result, err := e.runStep(ctx, q)
			if errors.Is(err, errPeerGone) {
				p.Error = errPeerGone.Error()
				return p
			}
			result.Step, result.Link, result.Error = q.Step, q.Link, errorText(err)
			p.Steps, failed = append(p.Steps, result), failed || err != nil
		}
		if !failed {
			break
		}
	}
	q.Step = stepBye
	_ = e.subjects().Request(context.WithoutCancel(ctx), 2*time.Second, verbDoctor, &q, &reply{}) // if this is lost, the session expires
	return p
}

// runStep runs one step on both hosts. The side that fails first has the real reason, and cancels the other.
func (e *End) runStep(ctx context.Context, q request) (StepResult, error) {
	var ours StepResult
	var theirs reply
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go e.watchPeer(ctx, q, cancel)
	watched := ctx
	both, ctx := errgroup.WithContext(ctx)
	both.Go(func() (err error) {
		if ours, err = e.runLocalSide(ctx, q, true); err != nil {
			return fmt.Errorf("here: %w", err)
		}
		return nil
	})
	both.Go(func() error {
		if err := e.subjects().Request(ctx, stepTimeout+5*time.Second, verbDoctor, new(q), &theirs); errors.Is(err, control.ErrUnanswered) {
			return errPeerGone
		} else if err != nil {
			return fmt.Errorf("on the other host: %w", err)
		}
		return nil
	})
	if err := both.Wait(); err != nil {
		return StepResult{}, cmp.Or(context.Cause(watched), err)
	}
	if q.Step == stepSend { // the consumer has the counts
		return theirs.Result, nil
	}
	return ours, nil
}

// watchPeer detects that the server has gone, so that the step need not wait for its timeout.
func (e *End) watchPeer(ctx context.Context, q request, gone func(error)) {
	q.Step = stepAlive
	for limiter := rate.NewLimiter(rate.Every(500*time.Millisecond), 1); limiter.Wait(ctx) == nil; {
		if errors.Is(e.subjects().Request(ctx, 20*time.Second, verbDoctor, &q, &reply{}), control.ErrUnanswered) {
			gone(errPeerGone)
		}
	}
}

// runLocalSide runs this host's side of a step.
func (e *End) runLocalSide(ctx context.Context, q request, client bool) (StepResult, error) {
	if q.Link == link.RDMA && e.NoRDMA != "" {
		return StepResult{}, errors.New(e.NoRDMA)
	}
	ctx, cancel := context.WithTimeoutCause(ctx, stepTimeout, fmt.Errorf("the step did not end within %v", stepTimeout))
	defer cancel()
	stream := fmt.Sprintf("%s.%x-%s-%s", e.Name, uint64(q.Session), q.Link, q.Step)
	publish := append([]stages.PublishOption{stages.OverLink(q.Link)}, e.Publish...)
	subscribe := []stages.SubscribeOption{stages.OverLink(q.Link), stages.Lossless(), stages.Slots(4)}
	for _, o := range e.Options {
		publish, subscribe = append(publish, o), append(subscribe, o)
	}
	pattern := stages.PatternConfig{FrameBytes: 1 << 20, Slots: 4, Verifiable: true}
	if e.GPU != nil { // use larger frames, so that kernel launches do not limit the rate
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
