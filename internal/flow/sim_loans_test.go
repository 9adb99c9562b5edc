package flow

// A link that lends is simulated as one that copies, and its consumer also watches the source slot for as long as it holds
// the frame.

// borrow is called for each frame that arrives. It returns a function to call when the consumer releases the frame.
func (l *simLink) borrow(sequence uint64) (giveBack func()) {
	if !l.lends {
		return func() {}
	}
	w, source := l.w, l.transfers[l.arrived].source
	read := func() {
		if source.data != payloadOf(l.p.epoch, sequence) {
			w.fail("a lent slot is reused: subscription %d finds %x in place of frame %d", l.sub.id, source.data, sequence)
		} else if !source.busy {
			w.reached["read from a retired ring"]++
		}
	}
	read()
	w.reached["borrowed"]++
	l.onLoan++
	return func() {
		read()
		l.onLoan--
	}
}

// settleLoans gives the consumer of a fenced link a moment to let go of the ring, and otherwise retires the ring.
func (p *simProducer) settleLoans(l *simLink) {
	w := p.w
	if p.flow.Stranded(l.id) == 0 {
		return
	}
	w.at(w.now+w.upTo(Heartbeat), &p.process, func() {
		if l.sub.c.dead || l.receiverClosed && l.onLoan == 0 {
			w.reached["borrower let go"]++
		} else {
			w.reached["ring retired"]++
			w.logf("ring %d is retired", l.source)
			p.retired[l.source] = true
		}
		p.flow.Reclaim(l.id)
	})
}

// retireAll is for a producer that is about to exit, and does not wait.
func (p *simProducer) retireAll() {
	for _, l := range p.w.links {
		if l.p == p && p.flow.Stranded(l.id) > 0 {
			p.retired[l.source] = true
			p.flow.Reclaim(l.id)
		}
	}
}

// addLoans adds the slots of the current ring that lossy consumers have borrowed. It reports whether a lossless one has
// stranded any.
func (p *simProducer) addLoans(lossySlots map[*sourceSlot]bool) (lossless bool) {
	add := func(l *loans[*sourceSlot]) {
		for _, f := range l.byToken {
			if f != nil && l.lossy && f.ring == p.ring {
				lossySlots[f.handle] = true
			}
		}
	}
	for _, s := range p.members {
		add(&s.member.loans)
	}
	for _, l := range p.flow.stranded {
		add(l)
		lossless = lossless || !l.lossy
	}
	return lossless
}

// checkLoans checks that a free token is not kept back, and notes a consumer that keeps too many frames.
func (p *simProducer) checkLoans() {
	for _, s := range p.members {
		if l := s.link(); l != nil && l.lends && !s.c.dead && s.flow.free.Len() > 0 && !s.flow.ringRetired && s.timer.due > p.w.now {
			p.w.fail("a missing wake-up: subscription %d keeps a slot that it has released", s.id)
		}
		if budget, share := p.flow.lossyLimits(p.flow.lossy); s.member.link == closing && p.flow.hoards(p.w.now, s.member, budget, share) {
			p.w.reached["hoarded"]++
		}
	}
}
