package flow

import (
	"bytes"
	"errors"
	"time"
)

// A simConsumer is a process that carries out its Session's steps, as the product's driver does.
type simConsumer struct {
	process
	w       *world
	number  int
	policy  Policy
	group   string
	preview bool
	config  SessionConfig
	usable  []bool        // which links can work
	outage  time.Duration // until when the second link is out of service
	detour  time.Duration // until when it lacks its best route
	hold    time.Duration // the longest that it keeps a frame

	session *Session
	step    Step
	turn    int // counts the steps, so that a late result is ignored
	asking  bool
	offer   simOffer
	sub     *simSubscription
	link    *simLink // the open connection
	dialed  *simLink // the one that is to take its place
	drained *simLink // the one whose place it is taking
	drainAt uint64   // Drain: the paused connection's last transfer, or noMove until that is known

	leaving, failing bool
	hurried          bool // it leaves without waiting for a key frame
	stopped          bool
	err              error

	// For the checks.
	hadFault  bool // a fault that could justify an eviction or a reconnection
	uncounted bool
	lastTrial time.Duration
	had       map[*simProducer]bool   // a frame from each producer
	next      map[*simProducer]uint64 // the next frame that it should get from each producer
}

type simOffer struct {
	Offer
	p     *simProducer
	slots int
}

var (
	errUnanswered = errors.New("no answer")
	errNoLink     = errors.New("no link works")
	errBroken     = errors.New("the link broke")
)

func (w *world) startConsumer() {
	c := &simConsumer{
		w: w, number: len(w.consumers) + 1, policy: pick(w, w.policies...), hold: pick(w, ms, 30*ms, simGrace),
		config: SessionConfig{Follow: w.chance(w.following), Timeout: pick(w, 0, 0, 0, 2*simGrace), Unfenced: []bool{true, false, false}},
		usable: []bool{w.chance(25), w.chance(50), w.chance(98)}, hadFault: w.producer.frozenUntil > w.now, next: map[*simProducer]uint64{},
	}
	c.had, c.hurried = map[*simProducer]bool{}, w.keyFrames > 0 && w.chance(30)
	if w.chance(w.outages) {
		*pick(w, &c.outage, &c.detour) = w.now + w.upTo(pick(w, firstTrial, 4*firstTrial))
	}
	if w.chance(w.grouped) {
		c.group = string(c.policy)
	} else {
		c.preview = c.policy == Drop && w.chance(10)
	}
	c.usable[0] = c.usable[0] || w.chance(w.borrowing)
	w.logf("consumer %d starts: %s, group %q, %+v, links %v", c.number, c.policy, c.group, c.config, c.usable)
	w.consumers = append(w.consumers, c)
	c.session, c.step = NewSession(w.now, c.config)
	c.execute(c.step)
	if w.producer.finished {
		c.leave()
	}
}

// result returns a function that reports the current step's result. Only the first report counts.
func (c *simConsumer) result() func(report func() Step) {
	turn := c.turn
	return func(report func() Step) {
		if turn != c.turn {
			return
		}
		if c.leaving {
			c.session.Leave()
		}
		c.execute(report())
	}
}

func (c *simConsumer) done() Step { return c.session.Done(c.w.now) }

func (c *simConsumer) failure(failure Failure, err error) func() Step {
	return func() Step {
		c.w.logf("consumer %d: step %d fails with %d: %v", c.number, c.step.Do, failure, err)
		c.w.reach(transition{c.step.Do, failure})
		return c.session.Failed(c.w.now, failure, err)
	}
}

func (c *simConsumer) execute(step Step) {
	w := c.w
	w.logf("consumer %d: %+v", c.number, step)
	c.turn, c.asking, c.drainAt = c.turn+1, false, noMove
	c.step, c.uncounted = step, c.uncounted || step.Uncounted
	c.close(&c.drained)
	if step.Do != Ready && step.Do != Drain {
		c.close(&c.dialed)
	}
	if step.Do == Ready && step.Trial {
		c.drained, c.link = c.link, nil
		c.drained.failed, c.drained.retired = true, true
	} else if !step.OnLink || step.Do == Ready {
		c.close(&c.link)
	}
	if c.sub != nil && c.sub.number != step.Subscription {
		c.sub = nil
	}
	action := [...]func(){c.describe, c.openRing, c.dial, c.drain, c.ready, c.receive, c.stop}[step.Do]
	w.at(w.now+step.After, &c.process, action)
	if step.Do == Receive {
		c.awaitTrial()
	}
}

// awaitTrial starts the trial that Receive asks for. It checks that there is one exactly if it could be of use.
func (c *simConsumer) awaitTrial() {
	w, result, l := c.w, c.result(), c.link
	useful := c.usable[1] && (l.kind == 2 || l.detour)
	switch after := c.step.TrialAfter; {
	case after == 0 && useful && !c.leaving && c.session.ending == Running:
		w.fail("no return: consumer %d stays on link %d for good", c.number, l.id)
	case after == 0:
	case !useful:
		w.fail("a useless trial: consumer %d has no better path than link %d", c.number, l.id)
	default:
		w.at(w.now+after, &c.process, func() {
			if c.mustReceive() {
				return
			}
			result(func() Step {
				if w.now-c.lastTrial < firstTrial {
					w.fail("a flood of trials: consumer %d", c.number)
				}
				c.lastTrial = w.now
				l.p.hurry()
				if w.faulty() && w.chance(30) {
					w.at(w.now+w.upTo(5*ms), nil, pick(w, l.cutOrStall, c.leave, w.freezeConsumer, w.freezeProducer))
				}
				return c.session.StartTrial(w.now)
			})
		})
	}
}

// mustReceive reports whether something has happened that only Receive deals with.
func (c *simConsumer) mustReceive() bool {
	if c.link == nil {
		return true
	}
	ending, _ := c.sub.flow.Ending()
	return ending != Running || c.sub.flow.MustMove() || c.link.failed
}

// poll is called whenever something has changed.
func (c *simConsumer) poll() {
	switch {
	case c.step.Do == Receive:
		c.receive()
	case c.step.Do == Drain && c.sub.flow.Received() == c.drainAt:
		c.result()(c.done)
	case c.step.Trial && c.asking && c.mustReceive():
		c.w.reached["a trial gave way"]++
		c.result()(c.failure(Unanswered, errUnanswered))
	}
}

func (c *simConsumer) drain() {
	l, result, turn := c.link, c.result(), c.turn
	if c.w.faulty() && c.w.chance(20) {
		l.cutOrStall()
	}
	l.request(func() {
		transfers, err := l.p.flow.Pause(l.id)
		if err != nil {
			c.w.fail("an honest consumer is refused: %v", err)
		}
		if transfers > c.sub.flow.Received() {
			c.w.reached["paused with frames in flight"]++
		}
		l.answer(func() {
			if turn == c.turn {
				c.drainAt = transfers
				c.poll()
			}
		})
	}, func() { result(c.failure(Unanswered, errBroken)) })
}

func (c *simConsumer) close(l **simLink) {
	if *l != nil {
		(*l).closeReceiver()
	}
	*l = nil
}

// ask has a producer handle a request, and reports its answer: by NATS, or on the open connection.
func (c *simConsumer) ask(handle func(p *simProducer) (answer func() Step)) {
	w, result := c.w, c.result()
	c.asking = true
	if l := c.link; c.step.OnLink {
		w.reached["asked on the link"]++
		l.request(func() {
			if answer := handle(l.p); answer != nil {
				l.answer(func() { result(answer) })
			}
		}, func() { result(c.failure(Unanswered, errBroken)) })
		return
	}
	p := w.producer
	if p.dead {
		w.byNATS(&c.process, func() { result(c.failure(NoProducer, errUnanswered)) })
	}
	w.byNATS(&p.process, func() {
		if answer := handle(p); answer != nil {
			w.byNATS(&c.process, func() { result(answer) })
		}
	})
	w.at(w.now+pick(w, 60*ms, 400*ms), &c.process, func() { result(c.failure(Unanswered, errUnanswered)) })
}

func (c *simConsumer) describe() {
	c.ask(func(p *simProducer) func() Step {
		offer := simOffer{Offer{uint64(p.epoch), p.ring, simGrace}, p, len(p.slots)}
		return func() Step {
			c.offer = offer
			return c.session.Offered(c.w.now, offer.Offer)
		}
	})
}

// openRing waits, as a pipeline does, until the old ring's frames have been handled.
func (c *simConsumer) openRing() {
	w := c.w
	if c.sub == nil {
		c.sub = c.subscribe()
	}
	s, result := c.sub, c.result()
	if w.faulty() && w.chance(w.borrowing/10) { // it asks for the producer's ring in vain
		c.hadFault = true
		result(c.failure(pick(w, TryAgain, Unanswered), errUnanswered))
		return
	}
	s.flow.NewRing(0, 0)
	s.whenReleased(func() {
		s.ring = make(simRing, pick(w, 1, 2, 3, 8, 16))
		if s.borrows = c.usable[0] && w.chance(w.borrowing); s.borrows {
			s.ring = s.ring[:min(len(s.ring), Tokens(c.policy, c.offer.slots))]
		}
		s.flow.NewRing(len(s.ring), c.offer.slots)
		if s.borrows {
			s.flow.Borrow()
		}
		for slot := range s.ring {
			s.flow.Free(w.now, slot)
		}
		result(c.done)
	})
}

func (c *simConsumer) dial() {
	w, step, offer, s := c.w, c.step, c.offer, c.sub
	if !c.usable[step.Link] {
		c.result()(c.failure(LinkUnusable, errNoLink))
		return
	}
	if step.Link == 1 && (w.now < c.outage || w.now < c.detour && step.Trial && c.link.detour) {
		c.result()(c.failure(LinkOutage, errNoLink))
		return
	}
	c.ask(func(p *simProducer) func() Step {
		switch {
		case p != offer.p:
			return nil
		case p.ring != offer.Ring:
			return c.failure(TryAgain, errMoved)
		case w.faulty() && w.chance(w.slowSetups):
			c.hadFault = c.hadFault || !step.Trial
			return c.failure(SetupExpired, errNoLink)
		}
		return func() Step {
			c.dialed = w.newLink(p, s, offer.Ring, c.config.Unfenced[step.Link])
			if step.Link > 0 && c.usable[0] {
				w.reached["fell back after stalls"]++
			}
			c.dialed.kind, c.dialed.detour = step.Link, step.Link == 1 && w.now < c.detour
			if c.dialed.detour {
				return c.session.Detoured(w.now)
			}
			return c.done()
		}
	})
}

func (c *simConsumer) ready() {
	w, s, result := c.w, c.sub, c.result()
	l := c.dialed
	c.link, c.dialed = l, nil
	s.flow.Connect(w.now, l.id, l.source)
	l.grants = s.flow.Grant(w.now, nil)
	first, _, _ := s.flow.Credit(w.now)
	r := Request{
		Member: s.id, Resume: c.step.Resume, Follow: c.config.Follow, Policy: c.policy, Group: c.group, Preview: c.preview,
		Ring: l.source, Slots: len(s.ring), Credit: bytes.Clone(first), Borrows: l.lends,
	}
	unanswered := func() {
		result(func() Step {
			if s.flow.Received() > 0 {
				c.session.SawFrames(w.now)
			}
			return c.failure(Unanswered, errBroken)()
		})
	}
	l.request(func() {
		l.p.ready(l, r, func(err error) {
			answer := func() Step { l.started = true; s.arm(); return c.done() }
			switch {
			case errors.Is(err, ErrEnding):
				answer = c.failure(StreamEnding, err)
			case errors.Is(err, ErrEvicted):
				answer = c.failure(WasEvicted, err)
			}
			l.answer(func() { result(answer) })
		})
	}, unanswered)
	w.at(w.now+simGrace/2, &c.process, unanswered)
}

// receive is called again whenever something has changed.
func (c *simConsumer) receive() {
	w, s, l := c.w, c.sub, c.link
	if c.step.Do != Receive || s.finished {
		return
	}
	if c.failing {
		s.flow.Fail()
	} else if c.leaving && c.hurried {
		s.flow.LeaveNow()
	} else if c.leaving {
		s.flow.Leave()
	}
	switch ending, reason := s.flow.Ending(); {
	case ending != Running:
		c.session.SawEnd(ending, reason)
		if c.policy != Lossless || ending == Failed || s.held == 0 {
			c.finish()
		} else if l.failed {
			c.result()(c.failure(LinkBroken, errBroken))
		}
	case l.failed:
		c.result()(c.failure(LinkBroken, errBroken))
	case s.flow.MustMove() && s.held == 0:
		w.reached["moved"]++
		c.result()(func() Step { return c.session.MustMove(w.now) })
		if w.faulty() && w.chance(2) {
			c.leave()
		}
	}
	s.arm()
}

// finish acknowledges END, and keeps sending credits for a few heartbeats, or until the link closes.
func (c *simConsumer) finish() {
	w, s, result := c.w, c.sub, c.result()
	s.finished, s.handled = true, s.arrived
	s.flow.Finish()
	ended := func() { result(func() Step { return c.session.Ended(w.now) }) }
	c.link.onFailure = ended
	w.at(w.now+4*Heartbeat, &c.process, ended)
}

func (c *simConsumer) stop() {
	c.stopped, c.err = true, c.step.Err
	c.w.reach(stopped{errors.Is(c.err, ErrProducerLost), errors.Is(c.err, ErrNoPeer), errors.Is(c.err, errNoLink)})
}

func (c *simConsumer) leave() {
	c.w.logf("consumer %d leaves; failing: %v", c.number, c.failing)
	c.leaving = true
	c.w.soon(&c.process, func() {
		if c.asking { // it does not wait for the answer
			c.w.reached["left while asking"]++
			c.result()(c.failure(Unanswered, errUnanswered))
		} else if c.link != nil && c.link.started {
			c.receive()
		}
	})
}
