package stream

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/host/openfiles"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/stagekit"
	"github.com/penstock-go/penstock/internal/stream/control"
)

var (
	errSlowDial   = errors.New("joining was not finished in time")
	errSlowRedial = errors.New("it did not reconnect in time")
)

// canTry reports whether a link is worth trying. If skipping it is a fallback, why gives the reason.
func (s *consumerSession) canTry(kind link.Kind) (ok bool, why string) {
	config, offer := &s.consumer.config, s.offer
	switch {
	case !config.allows(kind):
		return false, ""
	case config.lacksEncryption(kind):
		return false, errUnencrypted.Error()
	case kind.Name == link.Local && !s.sub.clock.isOwn():
		if config.Link == link.Local || offer.Strict && len(offer.Links) == 1 && offer.Links[link.Local] != nil {
			why = "the producer is on another host"
		}
		return false, why
	case offer.Links[kind.Name] == nil:
		return false, "at the producer: " + control.Printable(offer.Missing[kind.Name], 2048)
	}
	return true, ""
}

// dial joins by one link.
func (s *consumerSession) dial(ctx context.Context, step flow.Step) (flow.Step, error) {
	c, kind := s.consumer, linkPreference[step.Link]
	s.why = s.why.about(linkPreference[:step.Link])
	if s.sub.unshared != "" {
		s.why = slices.Insert(s.why, 0, "no shared ring: "+s.sub.unshared)
	}
	unusable := func(failure flow.Failure, why string) (flow.Step, error) {
		if s.sub.ring.Borrowed() && (failure != flow.SetupExpired || !step.RetrySetup) {
			return s.stopSharing(ctx, why)
		}
		if why != "" {
			s.why.add(kind.Name, why)
		}
		if step.Trial {
			c.log.Debug("no better path", "reason", s.why.String())
		}
		return s.failed(ctx, failure, c.config.explainZeroCopy(s.why.err(c.config.strict() || s.offer.Strict), &s.offer.Format))
	}
	if ok, why := s.canTry(kind); !ok {
		return unusable(flow.LinkUnusable, why)
	}

	o, j := c.config.Options, &joiner{session: s, step: step, link: kind.Name, ring: s.sub.ring.Ring}
	o.OnFallback, o.Allocator = c.fallbacks.note, c.env.Alloc
	if o.Connections == 0 && (c.env.Node().Feed() != "" || stagekit.IsCompressed(&s.offer.Format)) {
		o.Connections = feedConnections(s.offer)
	}
	o.Rejoin = link.Rejoin{Broken: s.broken, Dead: s.dead, Trial: step.Trial}
	if step.OnLink {
		o.Rejoin.Open = s.conn.path
	}
	var modeFallbacks reasons // of a trial, which matter only if it works
	if step.Trial {
		o.OnFallback = func(reason string) { modeFallbacks = append(modeFallbacks, reason) }
	}
	dialing, cancel := s.dialContext(ctx, step)
	receiver, path, err := kind.Dial(dialing, s.offer.Links[kind.Name], j.join, s.sub.ring.Ring, o)
	outage := errors.As(err, new(link.Outage)) || dialing.Err() != nil
	cancel()
	isBack := err == nil && path.ProducerNIC == s.broken.ProducerNIC && path.ConsumerNIC == s.broken.ConsumerNIC
	if kind.Name == link.RDMA && (isBack || !outage && !path.Detour && (err == nil || step.Trial)) {
		s.broken = link.Path{}
	}
	switch {
	case err == nil:
	case errors.Is(err, gpu.ErrFault):
		return flow.Step{}, err
	case step.Trial && (outage || exhausted(err) || j.interrupted != nil):
		s.turn.failed = true
		return unusable(flow.LinkOutage, control.Printable(err.Error(), 2048))
	case step.Trial:
		return unusable(flow.LinkUnusable, control.Printable(err.Error(), 2048))
	case exhausted(err):
		return flow.Step{}, cmp.Or(openfiles.CheckRoom(), err)
	case ctx.Err() != nil:
		return s.requestFailed(ctx, err)
	case j.interrupted != nil:
		return s.requestFailed(ctx, j.interrupted)
	case errors.Is(err, errSlowRedial):
		return unusable(flow.LinkOutage, control.Printable(err.Error(), 2048))
	case errors.Is(err, link.ErrRejected) || errors.Is(err, errSlowDial) || j.expired():
		return unusable(flow.SetupExpired, control.Printable(err.Error(), 2048))
	case s.ringHasChanged(ctx, step):
		return s.failed(ctx, flow.TryAgain, err)
	case outage:
		return unusable(flow.LinkOutage, control.Printable(err.Error(), 2048))
	default:
		return unusable(flow.LinkUnusable, control.Printable(err.Error(), 2048))
	}
	for _, reason := range append(modeFallbacks, s.why...) {
		c.fallbacks.note(reason)
	}
	c.fallbacks.forget(kind.Name)
	path.Why = append(reasons{path.Why}, s.why...).String()
	s.dialed = newConsumerConn(s.sub, j.connection, receiver, path)
	if path.Detour {
		return s.machine.Detoured(s.poll(ctx)), nil
	}
	return s.machine.Done(s.poll(ctx)), nil
}

// dialContext limits the time for all of a link's joins, as it may try several routes and modes.
func (s *consumerSession) dialContext(ctx context.Context, step flow.Step) (context.Context, func()) {
	timeout, cause := 3*link.SetupTimeout, errSlowDial
	if step.Within > 0 && step.Within < timeout && s.canFallBack(step.Link) {
		timeout, cause = step.Within, errSlowRedial
	}
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, fmt.Errorf("%w (%v)", cause, timeout.Round(100*time.Millisecond)))
	ctx, stop := s.giveWay(ctx, step)
	return ctx, func() { stop(); cancel() }
}

// canFallBack reports whether any link after the given one is worth trying.
func (s *consumerSession) canFallBack(from int) bool {
	return !s.consumer.config.Options.RequireZeroCopy && slices.ContainsFunc(linkPreference[from+1:], func(kind link.Kind) bool {
		ok, _ := s.canTry(kind)
		return ok
	})
}

// ringHasChanged reports whether the producer has just replaced the ring that a dial was for. The dial then failed
// because the ring's listeners are gone, and the link itself may be fine.
func (s *consumerSession) ringHasChanged(ctx context.Context, step flow.Step) bool {
	offer, err := s.fetchOffer(ctx, step)
	if refusal, refused := errors.AsType[*control.Refusal](err); refused {
		return refusal.Code == control.Busy
	}
	return err == nil && (offer.Epoch != s.offer.Epoch || offer.Ring != s.offer.Ring)
}

// A joiner sends the joins of one dial.
type joiner struct {
	session *consumerSession
	step    flow.Step
	link    string
	ring    link.Ring

	connection  control.ID // in the newest join
	asked       time.Time  // when the newest join was sent
	interrupted error      // a join failed for a reason other than the link
}

func (j *joiner) expired() bool { return !j.asked.IsZero() && time.Since(j.asked) >= link.SetupTimeout }

// join implements link.Join. After a failure that was not caused by the link, it sends no more joins. Otherwise the
// link would fall back to a worse mode for no good reason.
func (j *joiner) join(ctx context.Context, request, reply any) error {
	if j.interrupted != nil {
		return j.interrupted
	}
	if j.step.RetrySetup && j.expired() {
		return link.ErrRejected
	}
	text, err := json.Marshal(request)
	if err != nil {
		return err
	}
	s := j.session
	j.connection, j.asked = control.NewID(), time.Now()
	layout := j.ring.Layout
	join := &control.Join{
		Header: control.Header{Epoch: s.offer.Epoch}, Consumer: control.Self(), Member: s.sub.member, Connection: j.connection,
		Ring: s.offer.Ring, Slots: layout.Slots, SlotBytes: layout.SlotSize, Stride: layout.Stride, Link: j.link, Request: text,
		Trial: j.step.Trial, Borrows: j.ring.Borrowed(),
	}
	var accept control.Accept
	if j.step.OnLink {
		err = s.conn.request(ctx, control.KindJoin, join, &accept)
	} else {
		err = s.consumer.stream.Request(ctx, joinTimeout, control.VerbJoin, join, &accept)
	}
	if err == nil {
		return json.Unmarshal(accept.Reply, reply)
	}
	if ctx.Err() != nil {
		return context.Cause(ctx) // dial works out the cause
	}
	if refusal, ok := errors.AsType[*control.Refusal](err); !ok || refusal.Code != control.NoLink {
		j.interrupted = err
	}
	return err
}
