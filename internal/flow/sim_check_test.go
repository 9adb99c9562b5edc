package flow

import "math/bits"

// A ledger is the simulation's own book for one subscription or group.
type ledger struct {
	members   []*simConsumer
	open      bool   // it has a member that new frames can go to
	closedAt  uint64 // otherwise, the number of the first frame that it was not offered
	offered   uint64
	waiting   uint64 // for credit, at the last step
	delivered uint64 // a bit for each frame
}

func (p *simProducer) enrol(c *simConsumer) {
	for _, other := range p.consumers {
		if c.group != "" && other.group == c.group {
			c.ledger = other.ledger
		}
	}
	if c.ledger == nil {
		c.ledger = &ledger{}
		p.ledgers = append(p.ledgers, c.ledger)
	}
	c.member, c.next = p.flow.members[c.id], p.offered-c.ledger.waiting
	c.ledger.members, p.consumers = append(c.ledger.members, c), append(p.consumers, c)
}

// subscribe notes a member's arrival. One that returns to an empty group is owed an account of the
// frames that went by; a newcomer is not.
func (g *ledger) subscribe(offered uint64, returning bool) {
	if !g.open && returning {
		g.offered += offered - g.closedAt
	}
	g.open = true
}

// checkFrame checks a frame as it is handed over.
func (c *simConsumer) checkFrame(sequence uint64, data payload) {
	w := c.w
	switch {
	case data != payloadOf(c.p.epoch, sequence):
		w.fail("a torn frame: consumer %d has %x as frame %d", c.id, data, sequence)
	case c.ledger.delivered&(1<<sequence) != 0:
		w.fail("a duplicate: consumer %d has frame %d", c.id, sequence)
	case sequence < c.next:
		w.fail("out of order: consumer %d has frame %d, and expects %d or later", c.id, sequence, c.next)
	case sequence > c.next && c.promisedAll():
		w.fail("a gap: lossless consumer %d has frame %d in place of %d", c.id, sequence, c.next)
	}
	c.ledger.delivered |= 1 << sequence
	c.next = sequence + 1
}

// check runs after every step.
func (p *simProducer) check() {
	w := p.w
	for _, g := range p.ledgers {
		p.checkLedger(g)
	}
	for _, c := range p.consumers {
		m := c.member
		// Heartbeats would paper over a missing wake-up, so look for work that nobody is coming for.
		backlog := m.group.waiting.Len() > 0
		switch {
		case m.link != up:
		case m.sendable() && !w.links[m.connection-1].awake:
			w.fail("a missing wake-up: link %d has a frame to write", m.connection)
		case backlog && m.hasCredit() && !m.leaving:
			w.fail("a missing wake-up: a frame waits although consumer %d has credit", c.id)
		case (m.leaving || p.ending && !backlog) && !m.ended && p.timer.due > w.now:
			w.fail("a missing wake-up: consumer %d is owed END", c.id)
		}
	}
	if p.blocked {
		p.checkWait()
	}
	if p.ending && p.flow.Idle() {
		w.logf("the producer exits")
		p.finished = true
		p.exit()
	}
}

// checkWait checks that a producer without a free slot has a lossless consumer to blame.
func (p *simProducer) checkWait() {
	lossless, lossySlots := false, uint(0)
	for _, c := range p.consumers {
		m := c.member
		if c.policy == Lossless {
			lossless = lossless || m.outcome == Streaming || m.link != down
			continue
		}
		for i := range m.queue.Len() {
			lossySlots |= 1 << (*m.queue.At(i)).handle
		}
	}
	if !lossless || bits.OnesCount(lossySlots) == len(p.slots) {
		p.w.fail("the producer waits for lossy consumers, which hold slots %b", lossySlots)
	}
}

// checkLedger checks the accounting equation, and the producer's counts against the consumers'.
func (p *simProducer) checkLedger(g *ledger) {
	w, open, counted := p.w, false, uint64(0)
	for _, c := range g.members {
		a := c.member.account()
		open = open || a.Outcome == Streaming && !c.member.leaving
		counted += a.Received + a.Dropped.Total() + a.Unconfirmed + a.UnderWay
		received, dropped := c.flow.Counts()
		switch {
		case received < a.Received || received > a.Received+a.Unconfirmed+a.UnderWay:
			w.fail("the counts disagree: consumer %d has %d frames, and its account is %+v", c.id, received, a)
		case a.Unconfirmed > 0 && a.Outcome != Evicted:
			w.fail("frames are unconfirmed without an eviction: %+v", a)
		case c.policy == Lossless && !c.evicted && a.Dropped.Total() > 0:
			w.fail("a lossless consumer has drops: %+v", a)
		case dropped.Total() > a.Dropped.Total():
			w.fail("the counts disagree: consumer %d has drops %v, and its account is %+v", c.id, dropped, a)
		}
	}
	if g.open && !open { // frames still waiting when the last member leaves were never its own
		g.offered, g.closedAt = g.offered-g.waiting, p.offered-g.waiting
	}
	g.open, g.waiting = open, uint64(g.members[0].member.group.waiting.Len())
	if counted+g.waiting != g.offered {
		w.fail("the accounts do not add up: consumer %d's subscription was offered %d frames, %d wait and %d are counted",
			g.members[0].id, g.offered, g.waiting, counted)
	}
}

// checkEnd runs when nothing is left to happen.
func (p *simProducer) checkEnd() {
	w := p.w
	if !p.finished {
		w.fail("the stream does not end, and nothing is scheduled: %+v", p.flow.Accounts())
	}
	for slot, s := range p.slots {
		if s.busy {
			w.fail("source slot %d is never released", slot)
		}
	}
	for i, a := range p.flow.Accounts() {
		c := p.consumers[i]
		received, dropped := c.flow.Counts()
		switch {
		case a.Outcome == Streaming || a.UnderWay != 0:
			w.fail("the stream is over, but not for %+v", a)
		case !c.harmed && (a.Outcome != Ended || c.evicted):
			w.fail("consumer %d met no fault, and did not end cleanly: %+v", c.id, a)
		case a.Outcome == Ended && (!c.finished || a.Received != received || a.Summary != c.flow.Summary),
			c.finished && (a.Received+a.Unconfirmed != received || a.Dropped != dropped):
			w.fail("the counts disagree: consumer %d ends with %d frames and drops %v, and its account is %+v", c.id, received, dropped, a)
		}
		for cause, n := range a.Dropped {
			w.reached[Cause(cause).String()] += int(n)
		}
		w.reached["unconfirmed"] += int(a.Unconfirmed)
		if a.Outcome == Ended && c.member.leaving {
			w.reached["left"]++
		} else if a.Outcome == Ended {
			w.reached["ended"]++
		}
	}
}
