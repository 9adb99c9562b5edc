package flow

import (
	"errors"
	"math/bits"
)

// A simLedger is the simulation's independent record of one subscription or group. A set of frames has one bit for each frame.
type simLedger struct {
	members  []*simSubscription
	open     bool   // it has a member that new frames can go to
	lost     bool   // otherwise: its last member did not leave on purpose
	closedAt uint64 // and the number of the first frame that it was not offered
	emptied  int    // how often it has closed
	offered  uint64
	owed     uint64 // the frames that were offered while it was closed, and count as its drops
	waiting  uint64 // at the last step
	arrived  uint64
	starts   []uint64 // the first frames that it was offered, each time that it opened afresh
	skipped  uint64   // dropped as AwaitingKeyFrame
}

func below(n uint64) uint64 { return 1<<n - 1 }

func count(frames uint64) uint64 { return uint64(bits.OnesCount64(frames)) }

func (p *simProducer) addMember(s *simSubscription) {
	c := s.c
	for _, other := range p.members {
		if c.group != "" && other.c.group == c.group {
			s.ledger = other.ledger
		}
	}
	if s.ledger == nil {
		s.ledger = &simLedger{}
		p.ledgers = append(p.ledgers, s.ledger)
	}
	s.member, s.next = p.flow.members[s.id], p.offered-count(s.ledger.waiting)
	s.ledger.members, p.members = append(s.ledger.members, s), append(p.members, s)
	if _, known := c.next[p]; !known {
		c.next[p] = s.next
	}
}

// subscribe records a member's arrival. If the member is returning, or replaces one that was lost, the frames that its empty
// group missed count as drops.
func (g *simLedger) subscribe(offered uint64, returning bool) {
	if !g.open && (returning || g.lost) {
		g.owed |= below(offered) &^ below(g.closedAt)
	} else if !g.open {
		g.starts = append(g.starts, offered)
	}
	g.open = true
}

// firstUsable returns the first frame, from a given one on, that a consumer could start with.
func (p *simProducer) firstUsable(from uint64) uint64 {
	for from < uint64(len(p.kinds)) && p.kinds[from] == Dependent {
		from++
	}
	return from
}

// checkFrame checks a frame as it is handed over.
func (s *simSubscription) checkFrame(d *Descriptor, data payload) {
	c, w, sequence := s.c, s.c.w, d.Sequence
	alone := c.policy == Lossless && c.group == ""
	if !c.had[s.p] && s.p.firstUsable(c.next[s.p]) > c.next[s.p] {
		w.reached["joined between key frames"]++
		c.next[s.p] = s.p.firstUsable(c.next[s.p])
	}
	if s.arrived == 0 {
		s.next = s.p.firstUsable(s.next)
	}
	c.had[s.p] = true
	switch {
	case s.p.kinds[sequence] == Dependent && s.arrived&(1<<(sequence-1)) == 0:
		w.fail("a broken chain: subscription %d has frame %d without the one before", s.id, sequence)
	case data != payloadOf(s.p.epoch, sequence):
		w.fail("a torn frame: subscription %d has %x as frame %d", s.id, data, sequence)
	case d.Format != s.p.formats[sequence]:
		w.fail("frame %d has the wrong format", sequence)
	case s.ledger.arrived&(1<<sequence) != 0:
		w.fail("a duplicate: subscription %d has frame %d", s.id, sequence)
	case sequence < s.next:
		w.fail("out of order: subscription %d has frame %d, and expects %d or later", s.id, sequence, s.next)
	case alone && sequence > s.next && !s.evicted:
		w.fail("a gap: lossless subscription %d has frame %d in place of %d", s.id, sequence, s.next)
	case c.group == "" && sequence > c.next[s.p] && s.flow.Counts().Missing == 0 && !c.uncounted:
		w.fail("a silent gap: consumer %d has frame %d in place of %d, and does not know", c.number, sequence, c.next[s.p])
	}
	s.ledger.arrived |= 1 << sequence
	s.arrived |= 1 << sequence
	s.next, c.next[s.p] = sequence+1, sequence+1
}

// check runs after every step.
func (p *simProducer) check() {
	w := p.w
	var wanted uint64
	for _, g := range p.ledgers {
		p.checkLedger(g)
		if !g.members[0].c.preview {
			wanted |= g.offered
		}
	}
	if n := count(p.released &^ wanted); n != p.flow.DroppedNoConsumer() {
		w.fail("frames are in no count: %d went to nobody, and the producer counts %d", n, p.flow.DroppedNoConsumer())
	}
	for _, s := range p.members {
		m := s.member
		p.checkMailbox(m)
		// Heartbeats would hide a missing wake-up, so look for pending work that nothing is scheduled to do.
		backlog := m.group.waiting.Len() > 0
		switch {
		case m.link != up:
		case m.sendable() && !w.links[m.connection-1].awake:
			w.fail("a missing wake-up: link %d has a frame to write", m.connection)
		case backlog && (*m.group.waiting.At(0)).kind == Dependent && m.group.holder == nil:
			w.fail("a missing wake-up: a frame of a broken chain waits for subscription %d's group", s.id)
		case backlog && m.hasCredit(p.ring) && !m.lossy() && mayTake(m, *m.group.waiting.At(0)):
			w.fail("a missing wake-up: a frame waits although subscription %d has credit", s.id)
		case (m.leaving && m.group.holder != m || p.ending && !backlog) && !m.endSent && p.timer.due > w.now:
			w.fail("a missing wake-up: subscription %d is owed END", s.id)
		case m.group.policy == Latest && w.keyFrames == 0 && (m.assigned()-m.received > 2 || m.group.waiting.Len() > 1):
			w.fail("frames grow old on their way to subscription %d", s.id)
		case m.leaving && m.group.holder == m && m.sendable():
			w.reached["finished a chain while leaving"]++
		}
	}
	p.checkLoans()
	if p.blocked || p.flow.draining {
		p.checkWait()
	}
	if p.ending && p.flow.Idle() {
		p.retireAll()
		w.logf("the producer exits")
		p.finished = true
		p.exit()
		for _, c := range w.consumers {
			w.at(w.now+w.upTo(2*simGrace), nil, c.leave) // or a follower would wait for ever
		}
	}
}

func mayTake(m *member[*sourceSlot], f *frame[*sourceSlot]) bool {
	if f.kind == Dependent {
		return m.group.holder == m
	}
	return !m.leaving
}

// checkWait checks that a blocked producer is waiting for a lossless consumer, or briefly for a chain's move to its ring.
func (p *simProducer) checkWait() {
	if p.flow.awaitingMover && !p.blocked {
		if p.w.now > max(p.ringSince+moveTimeout, p.frozenUntil)+2*ms {
			p.w.fail("the producer waits for lossy consumers to move, since %v", p.ringSince)
		}
		return
	}
	lossless, lossySlots := false, map[*sourceSlot]bool{}
	for _, s := range p.members {
		m := s.member
		if !m.lossy() {
			lossless = lossless || m.outcome == Streaming || m.link != down
			continue
		}
		for i := range m.queue.Len() {
			if f := *m.queue.At(i); f.ring == p.ring {
				lossySlots[f.handle] = true
			}
		}
		for i := range m.group.waiting.Len() {
			lossySlots[(*m.group.waiting.At(i)).handle] = true
		}
	}
	lossless = p.addLoans(lossySlots) || lossless
	if !lossless || len(lossySlots) == len(p.slots) {
		p.w.fail("the producer waits for lossy consumers, which hold %d slots", len(lossySlots))
	}
}

func sum(c Counts) uint64 { return c.Delivered + c.Dropped.Total() + c.Unconfirmed + c.UnderWay }

func sourceDrops(d Drops) SourceLosses { return SourceLosses(d[SourceOverrun : SourceLost+1]) }

// beforeStages checks an account's filtered and abandoned frames against the consumer's own counts. It returns the
// account with those frames counted as delivered, which is how Consumer.Counts sees them.
func (s *simSubscription) beforeStages(a Account) Account {
	w, own := s.c.w, s.flow.Summary
	final := a.Outcome == Ended || a.Outcome == ConsumerFailed
	stages := a.Dropped[AwaitingKeyFrame]
	if a.Group == "" {
		stages -= s.member.group.dropped[AwaitingKeyFrame]
	}
	if stages > own.AwaitingKeyFrame || final && stages != own.AwaitingKeyFrame {
		w.fail("the counts disagree: subscription %d's stages dropped %+v, and its account is %+v", s.id, own, a)
	}
	a.Delivered, a.Dropped[AwaitingKeyFrame] = a.Delivered+stages, a.Dropped[AwaitingKeyFrame]-stages
	for i, want := range [...]uint64{own.Filtered, own.Abandoned, own.Stale, own.Undecodable} {
		cause := Filtered + Cause(i)
		if n := a.Dropped[cause]; n > want || final && n != want {
			w.fail("the counts disagree: subscription %d's stages dropped %+v, and its account is %+v", s.id, own, a)
		}
		a.Delivered, a.Dropped[cause] = a.Delivered+a.Dropped[cause], 0
	}
	return a
}

// checkLedger checks the accounting equation, and the producer's counts against the consumers'.
func (p *simProducer) checkLedger(g *simLedger) {
	w, open, evicted := p.w, false, false
	group := g.members[0].member.group
	all := Counts{Dropped: group.dropped}
	for _, s := range g.members {
		m, own := s.member, s.flow.Counts()
		a, c := s.beforeStages(m.account()), m.counts()
		all.Add(&c)
		open = open || a.Outcome == Streaming && !m.leaving
		if s.present && (a.Outcome != Streaming || m.leaving) { // it has gone in this step
			evicted, g.lost = a.Outcome == Evicted, a.Outcome == Evicted || m.failed
		}
		s.present = a.Outcome == Streaming && !m.leaving
		lost := sourceDrops(a.Dropped)
		switch {
		case a.Offered != sum(a.Counts):
			w.fail("the accounts do not add up: %+v", a)
		case a.Delivered > count(s.handled) || own.Received > a.Delivered+a.Unconfirmed+a.UnderWay:
			w.fail("the counts disagree: subscription %d has %d frames, has handled %d, and its account is %+v", s.id, own.Received, count(s.handled), a)
		case a.Unconfirmed > 0 && a.Outcome != Evicted:
			w.fail("frames are unconfirmed without an eviction: %+v", a)
		case a.Policy == Lossless && !s.evicted && a.Dropped.Total() > lost.total()+a.Dropped[AwaitingKeyFrame]:
			w.fail("a lossless consumer has drops: %+v", a)
		case own.Dropped.Total() > a.Dropped.Total() || own.Offered > a.Offered:
			w.fail("the counts disagree: subscription %d has %+v, and its account is %+v", s.id, own, a)
		}
	}
	if g.open && !open {
		g.closedAt, g.emptied = p.offered, g.emptied+1
		if !evicted { // the frames still waiting when the last member leaves were never its own
			g.offered, g.closedAt = g.offered&^g.waiting, p.offered-count(g.waiting)
		}
	}
	g.open, g.waiting = open, 0
	for i := range group.waiting.Len() {
		g.waiting |= 1 << (*group.waiting.At(i)).index
	}
	lost := sourceDrops(all.Dropped)
	if want := count((g.offered|g.owed)&^g.waiting) + lost.total(); sum(all) != want || group.offered != want {
		w.fail("the accounts do not add up: subscription %d's group was offered %d frames, and counts %d as %+v", g.members[0].id, want, group.offered, all)
	}
}

// checkEnd runs when nothing is left to happen.
func (p *simProducer) checkEnd() {
	w := p.w
	if !p.finished {
		w.fail("the stream does not end, and nothing is scheduled: %+v", p.flow.Accounts())
	}
	if p.released != below(p.offered) {
		w.fail("frames %b are never released", below(p.offered)&^p.released)
	}
	for _, c := range w.consumers {
		if !c.dead && !c.stopped {
			w.fail("consumer %d is stuck at %+v", c.number, c.step)
		}
	}
	for i, a := range p.flow.Accounts() {
		p.checkAccount(p.members[i], a)
	}
	for _, g := range p.flow.Groups() {
		if g.Offered != sum(g.Counts) {
			w.fail("the accounts do not add up: %+v", g)
		}
	}
	for _, g := range p.ledgers {
		p.checkLossIsReported(g)
		p.checkSkips(g)
	}
}

func (p *simProducer) checkAccount(s *simSubscription, a Account) {
	w, c, own, m := p.w, s.c, s.flow.Counts(), s.member
	answered, abandoned := a.Outcome == Ended || a.Outcome == ConsumerFailed, a.Dropped[Abandoned]
	w.reached["filtered"] += int(a.Dropped[Filtered])
	w.reached["abandoned"] += int(abandoned)
	a = s.beforeStages(a)
	switch {
	case c.policy == Lossless && (c.group != "" || a.Outcome != Ended) && p.flow.Missing() < abandoned:
		w.fail("a silent gap: subscription %d abandoned %d frames, and the producer does not count them as missing", s.id, abandoned)
	case a.Outcome == Streaming || a.UnderWay != 0:
		w.fail("the stream is over, but not for %+v", a)
	case !c.hadFault && (!answered || s.evicted || errors.Is(c.err, ErrProducerLost) && p.endedAs != Failed):
		w.fail("consumer %d met no fault, and did not end cleanly: %v, %+v", c.number, c.err, a)
	case !c.hadFault && c.group == "" && p.ring == 1 && a.Dropped[LinkDown] > 0: // only a move to a new ring has a gap between links
		w.fail("a needless drop: consumer %d met no fault, and lost frames with its link: %+v", c.number, a)
	case answered && (!s.finished || a.Delivered != own.Received || a.Summary.Bytes != s.flow.Summary.Bytes),
		s.finished && (a.Delivered+a.Unconfirmed != own.Received || a.Dropped != own.Dropped || a.Offered != own.Offered):
		w.fail("the counts disagree: subscription %d ends with %+v, and its account is %+v", s.id, own, a)
	case s.finished && c.group == "" && !m.leaving && s.ledger.offered&1 != 0 && sourceDrops(own.Dropped) != p.lost:
		w.fail("the source lost %v, and subscription %d counts %+v", p.lost, s.id, own)
	}
	for cause, n := range m.group.dropped {
		w.reached[Cause(cause).String()] += int(n)
	}
	w.reached["unconfirmed"] += int(a.Unconfirmed)
	w.reached[string(a.Outcome)]++
	if a.Outcome == Ended && m.leaving {
		w.reached["left"]++
	}
}

// checkSkips checks that no frame was skipped although a member that stayed could have used it.
func (p *simProducer) checkSkips(g *simLedger) {
	if n := g.members[0].member.group.dropped[AwaitingKeyFrame]; n != count(g.skipped) {
		p.w.fail("the accounts do not add up: %d frames awaited a key frame, and %d are counted", count(g.skipped), n)
	}
	for _, s := range g.members {
		if needless := g.skipped & (s.arrived << 1); needless != 0 && !s.evicted && !s.member.leaving {
			p.w.fail("a needless skip: subscription %d had the frames before %b", s.id, needless)
		}
	}
}

// checkLossIsReported checks that one end reports a loss if a lossless subscription missed a frame, and that no consumer
// reports a false one.
func (p *simProducer) checkLossIsReported(g *simLedger) {
	if g.members[0].c.policy != Lossless {
		return
	}
	due, told := g.offered|g.owed, p.flow.Missing()
	if !g.open && g.lost {
		due |= below(p.offered) &^ below(g.closedAt)
	}
	for _, from := range g.starts { // frames before the first key frame are not due, unless an eviction hid their kind
		due &^= below(p.firstUsable(from)) &^ below(from) &^ g.owed
	}
	var own uint64
	for _, s := range g.members {
		due &^= s.handled
		own += s.flow.Counts().Missing
	}
	switch {
	case due != 0 && told+own == 0:
		p.w.fail("a silent gap: neither end reports that subscription %d's group lacks frames %b", g.members[0].id, due)
	case due == 0 && own > 0 && p.lost.total() == 0:
		p.w.fail("a false alarm: subscription %d's group has every frame", g.members[0].id)
	}
}
