package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/cenkalti/backoff/v7"
	"github.com/nats-io/nats.go"
	"golang.org/x/sync/errgroup"
	"golang.org/x/time/rate"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/stream/control"
	"github.com/penstock-go/penstock/stages"
)

// The steps of a test between two hosts, named from the client's side. The client is the host that runs --peer.
const (
	stepHello   = "hello"
	stepFacts   = "facts"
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
	factsPage   = 4096
)

// testModes lists the modes that a thorough test forces on both hosts, if either has a GPU. The last puts the rings in host
// memory, which shows what the network alone can do.
var testModes = []string{link.DMABuf, link.PeerMem, link.Staged, link.Host}

var errPeerGone = errors.New("the other host's doctor went away during the test")

// Peer is the outcome of a test with another host.
type Peer struct {
	Name     string
	Host     string       `json:",omitempty"`
	SameHost bool         `json:",omitempty"`
	Error    string       `json:",omitempty"` // why the test could not run
	Steps    []StepResult `json:"Legs"`
	// A thorough test asks for the other host's facts, and has either them or the reason why not.
	Facts      *Facts `json:",omitempty"`
	FactsError string `json:",omitempty"`
}

// A StepResult is the outcome of one step on one link.
type StepResult struct {
	Step, Link string
	Mode       string      `json:",omitempty"` // one of testModes, or empty if the streams chose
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
	Conn  *nats.Conn
	Name  string
	Facts *Facts      // of this host
	GPU   *gpu.Device // nil for rings in host memory
	// Thorough makes Test try every mode and link, and fetch the other host's facts.
	Thorough bool
	Options  []stages.Option
	Publish  []stages.PublishOption
	Window   time.Duration // how long each stream runs
	Log      *slog.Logger
}

type request struct {
	control.Header
	Session control.ID      `json:"session"`
	From    control.Process `json:"from"`
	Step    string          `json:"step"`
	Link    string          `json:"link,omitempty"`
	Mode    string          `json:"mode,omitempty"`
	Offset  int             `json:"offset,omitempty"` // of the page of facts
}

type reply struct {
	control.Header
	From   control.Process `json:"from"`
	GPU    bool            `json:"gpu"` // the server's rings are on one
	Result StepResult      `json:"leg"`
	Facts  []byte          `json:"facts,omitempty"` // one page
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

	if e.Thorough {
		p.Facts, err = e.fetchFacts(ctx, q)
		p.FactsError = errorText(err)
	}
	works := e.testLink(ctx, p, q, link.RDMA, "")
	if e.Thorough && (e.GPU != nil || hello.GPU) {
		for _, mode := range testModes {
			if works || mode == link.Host { // otherwise the streams have tried it, and said why it failed
				e.testLink(ctx, p, q, link.RDMA, mode)
			}
		}
	}
	if e.Thorough || !works {
		e.testLink(ctx, p, q, link.TCP, "")
	}
	if p.Error == "" {
		q.Step = stepBye
		_ = e.subjects().Request(context.WithoutCancel(ctx), 2*time.Second, verbDoctor, &q, &reply{}) // if this is lost, the session expires
	}
	return p
}

// fetchFacts asks for a page at a time, as a large server's facts do not fit in a message.
func (e *End) fetchFacts(ctx context.Context, q request) (*Facts, error) {
	var text []byte
	for q.Step = stepFacts; len(text) <= maxFactsBytes; q.Offset = len(text) {
		var page reply
		if err := e.subjects().Request(ctx, stepTimeout, verbDoctor, &q, &page); err != nil {
			return nil, err
		}
		if text = append(text, page.Facts...); len(page.Facts) < factsPage {
			break
		}
	}
	return parse(text)
}

// testLink runs the steps of one link and mode, adds their results to p, and reports whether all passed.
func (e *End) testLink(ctx context.Context, p *Peer, q request, name, mode string) (passed bool) {
	q.Link, q.Mode, passed = name, mode, true
	for _, q.Step = range []string{stepSend, stepReceive, stepEcho} {
		if ctx.Err() != nil || p.Error != "" || !passed && q.Step == stepEcho {
			return false
		}
		e.logStep(p.Host, q)
		result, err := e.runStep(ctx, q)
		if errors.Is(err, errPeerGone) {
			p.Error, err = errPeerGone.Error(), errPeerGone
		}
		result.Step, result.Link, result.Mode, result.Error = q.Step, q.Link, q.Mode, errorText(err)
		p.Steps, passed = append(p.Steps, result), passed && err == nil
	}
	return passed
}

func (e *End) logStep(peer string, q request) {
	e.Log.Info("testing", "peer", peer, "link", q.Link, "mode", cmp.Or(q.Mode, modeAuto), "step", q.Step)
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
