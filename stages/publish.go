package stages

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/penstock-go/penstock/internal/control"
	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/observe"
	"github.com/penstock-go/penstock/internal/status"
	"github.com/penstock-go/penstock/pipeline"
)

// A Publisher is the sink from [Publish].
type Publisher struct {
	stream   control.Stream
	settings settings
	monitor  monitor
	owner    atomic.Pointer[observe.Stage]

	mu        sync.Mutex // guards what follows, and all the state of the publication
	current   *publication
	past      []ConsumerReport // the consumers of earlier formats
	returning int              // how many of them are expected back
	opened    bool
	address   string // by which NATS was last reached; only open touches it
	frames    uint64
	bytes     uint64
	unheard   uint64 // frames that had no consumer
	first     time.Time
	last      time.Time
}

// Publish returns a sink that offers its frames to the consumers of a stream, straight from the slots
// that it is handed. A stream's name is tokens of letters, digits, "-" and "_", joined by dots, and it
// has one producer at a time.
//
// The connection should reconnect for ever ([nats.MaxReconnects] of -1). Frames flow without it, but
// consumers cannot join. Close it only after the pipeline has returned. A Publisher serves one stage,
// and runs once.
func Publish(nc *nats.Conn, stream string, options ...PublishOption) *Publisher {
	p := &Publisher{stream: control.Stream{Conn: nc, Name: stream}, settings: settings{grace: flow.DefaultGrace, waitFor: 1}}
	for _, o := range options {
		o.applyToPublish(&p.settings)
	}
	return p
}

// Name returns the stage's name.
func (p *Publisher) Name() string { return "publish" }

// OpenSink implements [pipeline.Sink]. It returns when the consumers that it waits for have joined.
func (p *Publisher) OpenSink(ctx context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	if err := p.settings.check(p.stream); err != nil {
		return nil, err
	}
	if stage := observe.StageOf(env.Context()); !p.owner.CompareAndSwap(nil, stage) && p.owner.Load() != stage {
		return nil, errors.New("this Publisher is another stage's already: call Publish for each")
	}
	p.monitor.prepare(env, p.stream.Name, publisherView{p})
	s, err := p.open(ctx, env)
	if err != nil {
		return nil, err
	}
	env.OnEnd(s.end)

	p.mu.Lock()
	again, returning := p.opened, p.returning
	p.opened = true
	p.mu.Unlock()
	switch {
	case again: // in a new format: those who had the old one must miss nothing
		patience, cancel := context.WithTimeout(ctx, p.settings.grace)
		defer cancel()
		if err = s.await(patience, func() bool { return s.audience() >= returning }); errors.Is(err, context.DeadlineExceeded) {
			s.log.Warn("going on in the new format without some consumers: they did not come back", "grace", p.settings.grace)
			err = ctx.Err()
		}
	case p.settings.waitChosen || !s.offer.Live:
		if p.settings.waitFor > 0 {
			s.log.Info("waiting for consumers", "count", p.settings.waitFor)
		}
		err = s.awaitConsumers(ctx, p.settings.waitFor)
	}
	if err != nil && errors.Is(context.Cause(ctx), pipeline.ErrDrain) {
		err = nil // no frame will come, but those who have joined are owed END
	}
	s.stopping = ctx.Done()
	return s.handle, err
}

// awaitConsumers waits until there are n consumers, or the stage's timeout has passed.
func (s *publication) awaitConsumers(ctx context.Context, n int) error {
	if d := s.settings.timeout; d > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, d, fmt.Errorf("%w: %d consumers did not join %s within %v", ErrNoPeer, n, s.stream.Name, d))
		defer cancel()
	}
	if err := s.await(ctx, func() bool { return s.audience() >= n }); err != nil {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		return err
	}
	return nil
}

// handle offers a frame. It does not wait for credit: the frame keeps its slot meanwhile, and so it
// is the stage that owns the ring that waits.
func (s *publication) handle(ctx context.Context, f pipeline.Frame) error {
	now := time.Now()
	d := s.describe(f, now)

	s.mu.Lock()
	defer s.mu.Unlock()
	for s.settings.pause && s.audience() == 0 && s.failure == nil {
		if !s.sleep(s.stopping) {
			break
		}
	}
	if s.frames == 0 {
		s.first = now
	}
	s.frames, s.bytes, s.last = s.frames+1, s.bytes+uint64(d.Length), now
	if s.audience() == 0 {
		s.unheard++
		if s.traceUnheard(); len(s.previews) == 0 {
			return ctx.Err()
		}
	}
	s.flow.Offer(f.Retain(), &d)
	return nil
}

// end sends END to each consumer after its last frame, and waits until all have answered or been evicted.
func (s *publication) end(ctx context.Context, end pipeline.End) error {
	ending, reason := flow.Finished, ""
	if end.Err != nil {
		ending, reason = flow.Failed, end.Err.Error()
	} else if end.Reopening {
		ending = flow.Reopening
	}
	s.mu.Lock()
	s.returning, s.ending = s.audience(), true
	s.flow.End(s.now(), ending, reason)
	s.mu.Unlock()
	return s.await(ctx, s.flow.Idle)
}

// Report returns the stream's counts so far. It may be called at any time, from any goroutine.
func (p *Publisher) Report() ProducerReport {
	p.mu.Lock()
	defer p.mu.Unlock()
	r := ProducerReport{
		Frames: p.frames, Bytes: p.bytes, Seconds: p.last.Sub(p.first).Seconds(),
		Dropped: map[string]uint64{}, Consumers: append([]ConsumerReport{}, p.past...),
	}
	if p.unheard > 0 {
		r.Dropped[causeNoConsumer] = p.unheard
	}
	if p.current != nil {
		r.Consumers = append(r.Consumers, p.current.reports()...)
	}
	return r
}

// reports is called with the lock held.
func (s *publication) reports() (all []ConsumerReport) {
	for _, a := range s.flow.Accounts() {
		if status.IsPreview(a.Group) {
			continue
		}
		who, summary := s.consumers[a.Member], a.Summary
		superseded := min(summary.Superseded, a.Received)
		all = append(all, ConsumerReport{
			Consumer: who.process.String(), Policy: string(a.Policy), Group: a.Group, State: string(a.Outcome),
			Frames: a.Received - superseded, Bytes: summary.Bytes, Seconds: summary.Elapsed.Seconds(),
			Dropped: dropsOf(a.Dropped, superseded), Unconfirmed: a.Unconfirmed, Reconnects: who.connections - 1,
			Path:    publicPath(who.path),
			Latency: newLatency(summary.P50, summary.P99, summary.Max, summary.ClockError),
		})
	}
	return all
}

// retire moves a closed publication's accounts into the publisher's past. The caller holds the lock.
func (p *Publisher) retire() {
	p.past = append(p.past, p.current.reports()...)
	p.past = slices.Delete(p.past, 0, max(len(p.past)-flow.MaxMembers, 0))
	p.current = nil
}
