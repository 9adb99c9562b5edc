package stream

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/host/openfiles"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/observe/bytecount"
	"github.com/penstock-go/penstock/internal/observe/clock"
	"github.com/penstock-go/penstock/internal/stream/control"
	"github.com/penstock-go/penstock/rdma"
)

const maxRequests = 4 // that one connection may have waiting for an answer

// A producerConn is the producer's end of one connection to a consumer, from the join until the link is closed.
type producerConn struct {
	session  *producerSession
	ring     *sourceRing
	id       uint64
	join     *control.Join
	consumer string
	ctx      context.Context
	cancel   context.CancelFunc
	expiry   *time.Timer
	beats    *heartbeats
	wake     chan struct{}
	requests chan struct{} // a token for each that is being answered
	rejoins  bool          // the consumer has been admitted before

	// Set before the link starts.
	sender link.Sender
	inBand *control.InBand

	// Under the session's lock.
	gatherer     link.Gatherer // nil unless frames may gather for it
	awaitingMail bool          // it has asked the mailbox for a wake-up, which has yet to come

	// Under the session's lock. Only paused and status change after the consumer is admitted.
	admitted   bool
	paused     bool
	mailbox    link.Mailbox // nil unless the link has one
	status     []byte
	attributes *spanAttributes // nil for a preview
	counter    bytecount.Flow

	writer
	sending []byte // only for tickLoop
}

// newProducerConn is called with the session's lock held.
func newProducerConn(s *producerSession, join *control.Join) *producerConn {
	c := &producerConn{
		session: s, ring: s.ring, id: uint64(join.Connection), join: join, consumer: join.Consumer.String(),
		wake: make(chan struct{}, 1), requests: make(chan struct{}, maxRequests),
	}
	c.ring.users.Add(1)
	c.addTransfer = c.add
	c.beats = newHeartbeats(join.Consumer, s.origin, s.config.grace())
	c.ctx, c.cancel = context.WithCancel(s.ctx)
	c.expiry = time.AfterFunc(link.SetupTimeout, func() {
		c.cancel()
		c.logFailedJoin(fmt.Errorf("it did not finish joining by %s within %v", join.Link, link.SetupTimeout))
	})
	return c
}

// run is the connection's goroutine. It accepts the link too, because that can be slow, and must not block the
// handler of the join.
func (c *producerConn) run(from requester) {
	s := c.session
	defer c.cleanUp()
	if !c.rejoins { // the spare files are there so that a consumer can reconnect
		if err := openfiles.CheckRoom(); err != nil {
			s.refuse(from, control.Denied, err)
			return
		}
	}
	if c.join.Borrows {
		if err := c.checkLending(); err != nil {
			s.refuse(from, control.NoLink, err)
			return
		}
	}
	layout := gpuring.Layout{Slots: c.join.Slots, SlotSize: c.join.SlotBytes, Stride: c.join.Stride}
	sender, reply, err := c.ring.listeners[c.join.Link].Accept(c.join.Request, layout)
	if err != nil {
		s.refuse(from, control.NoLink, err)
		c.failOnFault(err)
		return
	}
	// Only Close can end a blocked write, so it must run on another goroutine.
	closed := make(chan struct{})
	context.AfterFunc(c.ctx, func() {
		s.closeMailbox(c)
		sender.Close()
		close(closed)
	})
	defer func() {
		c.cancel()
		<-closed
	}()
	c.sender, c.inBand = sender, control.NewProducerInBand(sender)
	c.eager, _ = sender.(link.EagerSender)
	text, err := json.Marshal(reply)
	if err != nil {
		s.refuse(from, control.NoLink, err)
		return
	}
	from.reply(&control.Accept{Header: control.Header{Epoch: s.epoch}, Reply: text})
	if err := sender.Establish(c.ctx); err != nil {
		if c.ctx.Err() == nil {
			c.logFailedJoin(err)
		}
		c.failOnFault(err)
		return // the link tells the consumer why, and the consumer falls back
	}
	sender.Start(c)
	if err := c.writeLoop(); err != nil {
		c.Broken(err)
	}
}

func (c *producerConn) logFailedJoin(reason error) {
	if !c.join.Trial {
		c.session.logRefusal(c.consumer, reason)
	}
}

func (c *producerConn) releaseRing() {
	if err := c.ring.release(); err != nil {
		c.session.fail(err)
	}
}

// cleanUp is called once the link is closed.
func (c *producerConn) cleanUp() {
	s := c.session
	c.cancel()
	c.expiry.Stop()
	c.beats.close()
	if c.join.Borrows {
		c.ring.users.Add(1)
		defer c.releaseRing()
	}
	defer c.settleLoans() // once it is fenced
	c.releaseRing()
	s.mu.Lock()
	defer s.mu.Unlock()
	if c.admitted {
		s.flow.Vouch(c.id, c.beats.vouched())
		s.flow.Broken(c.id)
		s.flow.Fenced(c.id)
	} else {
		s.halfOpen--
	}
	delete(s.conns, c.id)
	s.notify()
}

// Message implements link.Events.
func (c *producerConn) Message(message []byte) {
	s := c.session
	if clock.IsPing(message) {
		c.sender.Send(clock.Pong(message, time.Now().UnixNano()))
		return
	}
	packet, err := c.inBand.Receive(message)
	if err == nil && packet != nil {
		err = c.serve(packet)
	}
	if err == nil {
		s.mu.Lock()
		now := s.now()
		c.beats.heard(now, message)
		err = s.flow.Message(now, c.id, message)
		s.mu.Unlock()
	}
	if err != nil {
		s.logRefusal(c.consumer, err)
		c.cancel()
	}
}

// serve answers a request on a goroutine of its own, as a link's events must not block.
func (c *producerConn) serve(p *control.Packet) error {
	s := c.session
	s.mu.Lock()
	admitted := c.admitted
	s.mu.Unlock()
	if !admitted && p.Kind != control.KindReady {
		return fmt.Errorf("%w: a request of kind %q before it was admitted", flow.ErrProtocol, p.Kind)
	}
	select {
	case c.requests <- struct{}{}:
	default:
		return fmt.Errorf("%w: more than %d requests at once", flow.ErrProtocol, maxRequests)
	}
	from := requester{name: c.consumer, onLink: true, reply: func(answer control.Message) {
		_ = c.inBand.Send(c.ctx, control.KindAnswer, p.Number, answer) // it fails only if the link has
	}}
	s.workers.Go(func() {
		defer func() { <-c.requests }()
		switch p.Kind {
		case control.KindDescribe:
			s.onDescribe(p.JSON, from)
		case control.KindJoin:
			s.onJoin(p.JSON, from)
		case control.KindPause:
			s.onPause(c, from)
		case control.KindReady:
			s.onReady(c, p.JSON, from)
		default:
			s.refuse(from, control.Denied, fmt.Errorf("%w: a request of kind %q", flow.ErrProtocol, p.Kind))
		}
	})
	return nil
}

// failOnFault fails the session if the ring's GPU has faulted, because no link can read the ring any more. A ring in
// host memory can still be sent by another link.
func (c *producerConn) failOnFault(err error) {
	if errors.Is(err, gpu.ErrFault) && c.ring.memory().OnDevice() {
		c.session.fail(err)
	}
}

// Broken implements link.Events.
func (c *producerConn) Broken(err error) {
	s := c.session
	c.failOnFault(err)
	s.mu.Lock()
	defer s.mu.Unlock()
	if moving := c.ring != s.ring; c.admitted && !moving && c.ctx.Err() == nil && !s.ending && s.failed.Err() == nil {
		s.log.Warn("link broken: the consumer has the grace period to come back",
			"consumer", c.consumer, "reason", err.Error(), "grace", s.config.grace())
	}
	// The NIC has retried for seconds, and the consumer needs the whole grace period to try its other routes.
	if errors.Is(err, rdma.RetryExceeded) {
		s.flow.Vouch(c.id, s.now())
	}
	s.flow.Broken(c.id)
	c.cancel()
}
