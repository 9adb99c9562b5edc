package flow

import (
	"bytes"
	"time"
)

// A simSubscription is a consumer's identity at one producer. It calls Grant and Credit only when Due says so.
type simSubscription struct {
	c      *simConsumer
	p      *simProducer
	number int
	id     uint64
	flow   *Consumer
	timer  timer

	ring     simRing
	borrows  bool
	held     int
	released func() // waits for held to be 0
	waiting  func() // releases the frame that a newer one would supersede
	finished bool

	// For the checks.
	evicted                 bool // ever
	present                 bool // in its group, at the last step
	emptied                 int  // its ledger's, when it was evicted
	heard                   time.Duration
	member                  *member[*sourceSlot]
	ledger                  *simLedger
	next                    uint64 // the lowest sequence number that may come
	taken, arrived, handled uint64 // a bit for each frame
}

func (c *simConsumer) subscribe() *simSubscription {
	w := c.w
	s := &simSubscription{c: c, p: c.offer.p, number: c.step.Subscription, id: uint64(len(w.subscriptions) + 1), flow: NewConsumer(c.policy, c.group != "")}
	s.timer = timer{&c.process, s.tick, never}
	w.subscriptions = append(w.subscriptions, s)
	if s.number > 1 {
		w.reached["followed"]++
	}
	return s
}

// link returns the connection that is sending credits, if there is one.
func (s *simSubscription) link() *simLink {
	if l := s.c.link; l != nil && l.sub == s && l.started && !l.failed {
		return l
	}
	return nil
}

func (s *simSubscription) arm() {
	if s.link() != nil {
		s.timer.set(s.c.w, min(s.flow.Due(), s.flow.LastHeard()+simGrace/2))
	}
}

func (s *simSubscription) tick() {
	w, l := s.c.w, s.link()
	if l == nil {
		return
	}
	if l.hasMailbox() && !l.mailbox.wake && s.id%2 == 0 {
		s.flow.Hurry()
	}
	if w.now >= s.flow.Due() {
		l.grants = s.flow.Grant(w.now, l.grants)
		if l.hasMailbox() {
			l.post(s.flow.Post(w.now))
		}
		s.send(s.flow.Credit(w.now))
		if s.flow.Due() <= w.now {
			w.fail("a busy loop: subscription %d is due again at once", s.id)
		}
	}
	if w.now >= s.flow.LastHeard()+simGrace/2 {
		l.fail()
	}
	s.arm()
}

func (s *simSubscription) send(message []byte, byNATS, byLink bool) {
	w, l := s.c.w, s.link()
	if l.hasMailbox() {
		byLink, byNATS = byLink || byNATS, byNATS && AcksEnd(message)
	}
	if byLink {
		if s.flow.Lagging(w.now) && !l.hasMailbox() {
			w.reached["credit on the link"]++
		}
		l.send(&l.p.process, message, func(b []byte) { l.p.message(l, b) })
	}
	if byNATS {
		p, b := w.producer, bytes.Clone(message)
		if w.byNATS(&p.process, func() { p.credit(b) }) && s.finished && w.chance(50) {
			w.soon(&s.c.process, l.onFailure) // NATS has the acknowledgement of END, so the consumer exits at once
		}
	}
}

func (s *simSubscription) message(l *simLink, message []byte) {
	w := s.c.w
	if l.receiverClosed || l.retired {
		return
	}
	if st := (status{}); w.log != nil && st.decode(message) == nil {
		w.logf("link %d brings a status: %+v", l.id, st)
	}
	if err := s.flow.Message(w.now, message); err != nil {
		w.fail("an honest producer is refused: %v", err)
	}
	s.poll()
}

func (s *simSubscription) arrive(l *simLink) {
	w := s.c.w
	if l.receiverClosed {
		return
	}
	for ; l.arrived < l.landed/words; l.arrived++ {
		var d Descriptor
		slot := l.grants[l.arrived]
		err := d.Decode(l.transfers[l.arrived].descriptor[:], words, 0)
		if err == nil {
			err = s.flow.Arrived(w.now, slot, &d)
		}
		if err != nil {
			w.fail("an honest producer is refused: %v", err)
		}
		if w.log != nil {
			w.logf("subscription %d has frame %d in slot %d", s.id, d.Sequence, slot)
		}
		s.checkFrame(&d, l.ring[slot].data)
		if l.arrived == 0 && s.p.kinds[d.Sequence] == Dependent {
			w.reached["chain outlived its link"]++
		}
		s.hold(l.ring, slot, d.Sequence, l.borrow(d.Sequence))
	}
	s.poll()
}

// hold keeps a frame for a random time, so that slots are freed in any order.
func (s *simSubscription) hold(ring simRing, slot int, sequence uint64, giveBack func()) {
	c, w, data, held := s.c, s.c.w, ring[slot].data, true
	ring[slot].held = true
	s.held++
	release := func() {
		if !held {
			return
		}
		if ring[slot].data != data {
			w.fail("a held frame changed: subscription %d, slot %d", s.id, slot)
		}
		giveBack()
		held, ring[slot].held = false, false
		s.held--
		if summary := &s.flow.Summary; !s.finished {
			s.handled |= 1 << sequence
			summary.Released++
			if w.chance(w.stageDrops) {
				*pick(w, &summary.Filtered, &summary.Abandoned, &summary.Stale, &summary.AwaitingKeyFrame, &summary.Undecodable)++
			}
		}
		if s.released == nil && &ring[0] == &s.ring[0] {
			s.flow.Free(w.now, slot)
		}
		s.whenReleased(s.released)
		s.poll()
	}
	if c.policy == Latest {
		if s.waiting != nil && w.chance(50) {
			s.waiting()
		}
		s.waiting = release
	}
	hold := ms
	if w.faulty() && w.chance(50) {
		hold = c.hold
	}
	s.flow.Summary.Bytes += words
	w.at(w.now+w.upTo(hold), &c.process, release)
}

func (s *simSubscription) whenReleased(do func()) {
	s.released = do
	if do != nil && s.held == 0 {
		s.released = nil
		do()
	}
}

func (s *simSubscription) poll() {
	s.arm()
	if s.c.sub == s && (s.c.step.Do == Receive || s.c.step.Trial) {
		s.c.w.at(s.c.w.now, &s.c.process, s.c.poll)
	}
}
