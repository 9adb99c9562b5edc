package stream

import (
	"context"
	"math/rand/v2"
	"time"

	"github.com/penstock-go/penstock/internal/base/shared"
	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/stream/control"
)

// This file does the I/O for a flow.Session's trials of a better path, and for the handover that follows one.

const (
	// trialPause is the least time for which a trial that fails holds up the next one in its queue.
	trialPause = time.Second
	// A path that has never carried the stream may never work, as on a site whose NICs do not reach each other. A trial of it
	// registers the ring and waits for seconds, so its failure holds up the queue for this many times as long as it took.
	unprovenPause = 20
)

// trialSpeedup divides the waits for trials. Tests raise it, before any stream starts.
var trialSpeedup time.Duration = 1

// Streams that come from one process over one kind of link share their outages. So they make their trials one at a time, in the
// order in which those fell due: 500 of them fail no more than one trial a second, and still return in quick succession.
var trialQueues shared.Map[trialQueue, chan struct{}]

// deadRoutes has one entry, which all of the process's consumers share.
var deadRoutes shared.Map[struct{}, *link.DeadRoutes]

type trialQueue struct {
	producer control.Process
	link     string
	proven   bool // they wait for a route that has carried them
}

// A trialTurn is a stream's place at the head of its queue.
type trialTurn struct {
	leave  func()
	began  time.Time
	proven bool
	failed bool
}

// end lets the next stream have its turn. t may be nil.
func (t *trialTurn) end() {
	switch {
	case t == nil:
	case t.failed:
		time.AfterFunc(t.pause(time.Since(t.began))/trialSpeedup, t.leave)
	default:
		t.leave()
	}
}

// pause returns how long the queue waits after a trial that failed in the given time.
func (t *trialTurn) pause(took time.Duration) time.Duration {
	if t.proven {
		return trialPause
	}
	return max(trialPause, unprovenPause*min(took, 3*link.SetupTimeout))
}

// awaitTurn waits in the background for the given time, and then in the queue. For a time of 0, no turn comes.
func (s *consumerSession) awaitTurn(ctx context.Context, after time.Duration) (_ <-chan *trialTurn, stop func()) {
	if after == 0 {
		return nil, func() {}
	}
	turns, key := make(chan *trialTurn), trialQueue{s.sub.producer, s.conn.path.Link, s.broken.Link != ""}
	return turns, background(ctx, func(ctx context.Context) {
		select {
		case <-time.After((after - rand.N(after/4)) / trialSpeedup): // with jitter, so that consumers do not try together
		case <-ctx.Done():
			return
		}
		head, release := trialQueues.Use(key, func() (chan struct{}, func()) { return make(chan struct{}, 1), nil })
		select {
		case head <- struct{}{}:
		case <-ctx.Done():
			release()
			return
		}
		turn := &trialTurn{leave: func() { <-head; release() }, began: time.Now(), proven: key.proven}
		select {
		case turns <- turn:
		case <-ctx.Done():
			turn.end()
		}
	})
}

// giveWay returns the context for a step. In a trial, it ends as soon as receive has something to do, so that dead routes delay
// neither the end of the stream, nor a new ring, nor a reconnection.
func (s *consumerSession) giveWay(ctx context.Context, step flow.Step) (_ context.Context, stop func()) {
	if !step.Trial {
		return ctx, func() {}
	}
	ctx, cancel := context.WithCancel(ctx)
	sub, conn := s.sub, s.conn
	return ctx, background(ctx, func(ctx context.Context) {
		defer cancel()
		for {
			if ending, _, mustMove := sub.progress(); ending != flow.Running || mustMove {
				return
			}
			select {
			case <-sub.changed: // receive looks at the progress before it waits
			case <-conn.ctx.Done():
				return
			case <-ctx.Done():
				return
			}
		}
	})
}

// drain pauses the open connection, and waits for its last frame. It does so even if the consumer is leaving, which it then does
// on the new connection.
func (s *consumerSession) drain(ctx context.Context) (flow.Step, error) {
	sub, conn := s.sub, s.conn
	var paused control.Paused
	if err := conn.request(s.leaveCtx, control.KindPause, &control.Header{Epoch: sub.epoch}, &paused); err != nil {
		return s.failed(ctx, flow.Unanswered, err)
	}
	setDraining := func(draining bool) {
		sub.mu.Lock()
		defer sub.mu.Unlock()
		sub.draining = draining
	}
	setDraining(true)
	defer setDraining(false)
	for sub.received() < paused.Transfers {
		select {
		case <-sub.changed:
		case <-conn.ctx.Done():
			return s.failed(ctx, flow.Unanswered, context.Cause(conn.ctx))
		case <-s.leaveCtx.Done():
			return flow.Step{}, s.consumer.env.Context().Err()
		}
	}
	return s.machine.Done(s.poll(ctx)), nil
}

// retire stops a drained connection's credits and ignores its messages, so that another can start before it is closed.
func (c *consumerConn) retire() {
	c.fail(errClosed)
	c.workers.Wait()
	c.sub.mu.Lock()
	defer c.sub.mu.Unlock()
	c.retired = true
}
