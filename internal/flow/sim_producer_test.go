package flow

import (
	"errors"
	"slices"
	"time"
)

// A simProducer is one producer process. It calls its machine only when something has happened, or
// when the machine has asked for it.
type simProducer struct {
	process
	w     *world
	epoch int
	flow  *Producer[*sourceSlot]
	timer timer

	ring            uint32
	slots           []sourceSlot
	frames, offered uint64
	formats         []uint32 // by frame
	kinds           []Kind
	chained         bool            // the ring's frames are not Plain
	retired         map[uint32]bool // the rings that are never to be written again
	ringSince       time.Duration
	lost            SourceLosses
	pace            time.Duration
	pause           timer // until the next frame
	blocked         bool  // for a slot
	ending          bool
	endedAs         Ending
	finished        bool // it ended the stream, and saw Idle

	members  []*simSubscription // those ever admitted
	ledgers  []*simLedger
	released uint64 // a bit for each frame
}

type sourceSlot struct {
	ring     uint32
	sequence uint64
	data     payload
	busy     bool
	readers  int // transfers that links have been given, and have not finished reading
}

func (w *world) startProducer() {
	p := &simProducer{w: w, epoch: 1, frames: w.rng.Uint64N(simFrames + 1), retired: map[uint32]bool{}}
	if w.producer != nil {
		p.epoch = w.producer.epoch + 1
	}
	w.producer = p
	p.flow = NewProducer(p, simGrace)
	p.timer = timer{&p.process, p.tick, never}
	p.pause = timer{&p.process, p.produce, never}
	p.pace = 3 * max(w.faultsStop-w.now, 50*ms) / time.Duration(p.frames+1)
	p.newRing()
}

func (p *simProducer) newRing() {
	w := p.w
	p.slots = make([]sourceSlot, pick(w, 2, 3, 4, 8, 16))
	p.ring, p.ringSince, p.chained = p.flow.NewRing(w.now, len(p.slots)), w.now, w.keyFrames > 0 && w.chance(90)
	for _, s := range p.members {
		if m := s.member; m.link == up && m.assigned() > m.granted() && m.lossy() {
			w.reached["assigned without credit"]++
		}
	}
	w.logf("producer %d, of %d frames, has ring %d with %d slots", p.epoch, p.frames, p.ring, len(p.slots))
	w.at(w.now+w.upTo(pick(w, ms, 30*ms, 30*ms)), &p.process, p.produce)
}

func (p *simProducer) exit() {
	p.dead = true
	for _, l := range p.w.links {
		if l.p == p {
			l.closeSender()
		}
	}
}

// produce offers the next frame, in a burst with the last or after a pause. It may change the format first.
func (p *simProducer) produce() {
	w := p.w
	if p.offered == p.frames {
		p.ending, p.endedAs = true, pick(w, Finished, Finished, Failed)
		w.logf("End")
		p.lose()
		p.flow.End(w.now, p.endedAs, "reason")
		return
	}
	if w.chance(w.formatChanges) || p.retired[p.ring] {
		p.CheckDrained()
		return
	}
	i := slices.IndexFunc(p.slots, func(s sourceSlot) bool { return !s.busy })
	if p.blocked = i < 0; p.blocked {
		return
	}
	p.slots[i] = sourceSlot{ring: p.ring, sequence: p.offered, data: payloadOf(p.epoch, p.offered), busy: true}
	p.formats = append(p.formats, p.ring<<8+uint32(w.rng.IntN(2))) // one that fits the ring, or not
	lost := p.lost
	p.lose()
	kind := Plain
	if p.chained {
		kind = Dependent
		if p.offered == 0 || p.kinds[p.offered-1] == Plain || p.lost != lost || w.chance(w.keyFrames) {
			kind = Key
		}
	}
	p.kinds = append(p.kinds, kind)
	if w.log != nil {
		w.logf("Offer frame %d, of kind %d, from slot %d", p.offered, kind, i)
	}
	for _, g := range p.ledgers {
		if g.open {
			g.offered |= 1 << p.offered
		}
	}
	p.collectCredits(false)
	atOnce, drops := kind == Plain && p.flow.CanSendAtOnce(), p.drops()
	p.flow.Offer(&p.slots[i], &Descriptor{Sequence: p.offered, Length: words, Format: p.formats[p.offered]}, kind)
	waits := slices.ContainsFunc(p.flow.groups, func(g *group[*sourceSlot]) bool { return !g.preview && g.waiting.Len() > 0 })
	if atOnce && (waits || p.drops() != drops) {
		w.fail("frame %d was to be sent at once, but it waits or was dropped", p.offered)
	}
	p.collectCredits(true)
	p.offered++
	next := w.now + w.upTo(ms/4)
	switch {
	case w.outages > 0 && w.now < w.faultsOver+2*firstTrial && w.chance(10): // until hurry, or so that there is a trial
		next += firstTrial + w.upTo(firstTrial)
	case w.now < w.faultsOver && w.chance(4): // so that there is still a stream to come back to
		next = w.faultsOver + w.upTo(2*Heartbeat)
	case w.faulty() && w.chance(50):
		next += w.upTo(p.pace)
	}
	p.pause.set(w, next)
}

// hurry ends a pause between two frames within a few steps of a consumer.
func (p *simProducer) hurry() {
	if p.pause.due != never {
		p.pause.set(p.w, p.w.now+p.w.upTo(4*ms))
	}
}

// drops returns how many frames the subscriptions other than previews have dropped for want of room.
func (p *simProducer) drops() (n uint64) {
	for _, g := range p.flow.groups {
		if !g.preview {
			n += g.dropped[NoCredit] + g.dropped[LinkBusy] + g.dropped[LinkDown] + g.dropped[Superseded]
		}
	}
	return n
}

// lose sometimes makes the source lose a few frames.
func (p *simProducer) lose() {
	if w := p.w; w.chance(w.sourceLoss) {
		var lost SourceLosses
		kind := w.rng.IntN(len(lost))
		lost[kind], p.lost[kind] = 2, p.lost[kind]+2
		p.flow.SourceLost(lost)
	}
}

func (p *simProducer) tick() {
	p.flow.Tick(p.w.now)
	if p.timer.due <= p.w.now {
		p.w.fail("a busy loop: Tick asks for Tick")
	}
}

func (p *simProducer) CheckDrained() {
	p.w.soon(&p.process, func() {
		if p.flow.Drained(p.w.now) {
			p.newRing()
		} else if p.flow.awaitingMover {
			p.w.reached["waited for a mover"]++
		}
	})
}

func (p *simProducer) Schedule(at time.Duration) { p.timer.set(p.w, at) }

func (p *simProducer) Release(s *sourceSlot) {
	switch {
	case !s.busy:
		p.w.fail("frame %d is released twice", s.sequence)
	case s.readers > 0:
		p.w.fail("frame %d is released while a link reads it", s.sequence)
	}
	if s.busy = false; !p.retired[s.ring] {
		s.data = payload{} // as the next frame might
	}
	p.released |= 1 << s.sequence
	if p.blocked {
		p.blocked = false
		p.w.soon(&p.process, p.produce)
	}
}

func (p *simProducer) Wake(connection uint64) {
	l := p.w.links[connection-1]
	if l.awake {
		p.w.fail("link %d is woken while its writer is at work", l.id)
	}
	l.awake = true
	p.w.soon(&p.process, func() { p.take(l) })
}

func (p *simProducer) take(l *simLink) {
	w, before := p.w, len(l.transfers)
	p.flow.Take(l.id, 1+w.rng.IntN(4), func(source *sourceSlot, slot int, d *Descriptor) {
		if w.log != nil {
			w.logf("link %d takes frame %d as transfer %d, for slot %d", l.id, d.Sequence, d.Transfer, slot)
		}
		if l.senderClosed {
			w.fail("link %d is given a frame after it was closed", l.id)
		}
		if source.ring != l.source {
			w.fail("link %d is given a frame from a ring that it cannot read", l.id)
		}
		if bit := uint64(1) << d.Sequence; l.sub.taken&bit == 0 {
			l.sub.taken |= bit
		} else {
			w.reached["sent again"]++
		}
		l.write(source, slot, d)
	})
	if l.awake = len(l.transfers) > before; l.awake {
		w.soon(&p.process, func() { p.take(l) })
	}
}

func (p *simProducer) sent(l *simLink) {
	n := l.read/words - l.sent
	if n == 0 || l.senderClosed {
		return
	}
	for _, t := range l.transfers[l.sent:][:n] {
		t.source.readers--
	}
	l.sent += n
	p.flow.Sent(l.id, n)
}

func (p *simProducer) Send(connection uint64, message []byte) {
	l := p.w.links[connection-1]
	l.send(&l.sub.c.process, message, func(b []byte) { l.sub.message(l, b) })
}

func (p *simProducer) message(l *simLink, message []byte) {
	if !l.admitted || l.senderClosed {
		return
	}
	p.logCredit("the link", message)
	if !l.closing {
		l.sub.heard = p.w.now
	}
	if err := p.flow.Message(p.w.now, l.id, message); err != nil {
		p.w.fail("an honest consumer is refused: %v", err)
	}
}

func (p *simProducer) credit(message []byte) {
	p.logCredit("NATS", message)
	if _, err := p.flow.Credit(p.w.now, message); err != nil {
		p.w.fail("an honest consumer is refused: %v", err)
	}
}

func (p *simProducer) logCredit(way string, message []byte) {
	if c := (credit{}); p.w.log != nil && c.decode(message) == nil {
		p.w.logf("by %s, for link %d: credit %d, received %d, flags %d, runs % x", way, c.connection, c.serial, c.received, c.flags, c.runs)
	}
}

func (p *simProducer) broken(l *simLink) {
	if l.admitted {
		p.flow.Broken(l.id)
	} else {
		l.closeSender()
	}
}

// Disconnect closes the link after a delay, during which the link keeps reading.
func (p *simProducer) Disconnect(connection uint64) {
	w, l := p.w, p.w.links[connection-1]
	w.logf("link %d is closing", l.id)
	l.closing = true
	w.at(w.now+w.upTo(pick(w, ms, 50*ms)), &p.process, func() {
		w.logf("link %d is fenced", l.id)
		l.closeSender()
		p.flow.Fenced(l.id)
		p.settleLoans(l)
	})
}

// ready answers a request to be admitted, once any earlier connection has been fenced.
func (p *simProducer) ready(l *simLink, r Request, answer func(error)) {
	w, s := p.w, l.sub
	if l.senderClosed {
		return
	}
	returning := s.member != nil && s.member.outcome == Evicted
	subscribes := s.member == nil || returning && !s.member.leaving
	// Its group has been empty, so a lossless consumer may have missed frames.
	barred := returning && r.Policy == Lossless && !r.Follow && s.ledger.emptied > s.emptied
	handover := s.member != nil && s.member.link == up
	err := p.flow.Admit(w.now, l.id, r)
	if handover && err == nil {
		w.reached["handed over"]++
		if g := s.member.group; len(g.members) > 1 {
			w.reached["handed over in a group"]++
		} else if g.holder == s.member {
			w.reached["handed over within a chain"]++
		}
		if s.member.lossy() && s.member.queue.Len() > 0 {
			w.reached["lossy frames waited for a handover"]++
		}
	}
	w.logf("Admit subscription %d on link %d: %v", s.id, l.id, err)
	switch {
	case errors.Is(err, ErrFencing):
		w.reached["waited for the fence"]++
		s.heard = w.now
		w.at(w.now+w.upTo(20*ms), &p.process, func() { p.ready(l, r, answer) })
		return
	case errors.Is(err, errStale) && l.receiverClosed:
		w.reached["stale request"]++
		return
	case errors.Is(err, ErrEnding) && s.member == nil,
		errors.Is(err, ErrEvicted) && (barred || s.member != nil && s.member.outcome != Evicted && s.member.outcome != Streaming):
	case err != nil:
		w.fail("an honest consumer is refused: %v", err)
	case barred:
		w.fail("a gap: lossless subscription %d is readmitted, although its group has been empty", s.id)
	case s.member == nil:
		p.addMember(s)
		if p.ending {
			w.reached["took over a backlog"]++
		}
	case returning:
		w.reached["readmitted"]++
	case !r.Resume:
		w.reached["resumed without knowing"]++
	default:
		w.reached["resumed"]++
	}
	if err == nil {
		l.admitted, s.heard = true, w.now
		defer p.collectCredits(true)
		if subscribes {
			s.ledger.subscribe(p.offered, returning)
			s.present = true
		}
	}
	answer(err)
}

func (p *simProducer) Dropped(d *Descriptor, member uint64, cause Cause) {
	if p.kinds[d.Sequence] == Plain {
		return
	}
	s := p.w.subscriptions[member-1]
	switch {
	case cause == AwaitingKeyFrame:
		s.ledger.skipped |= 1 << d.Sequence
	case cause == Superseded && p.kinds[len(p.kinds)-1] != Key:
		p.w.fail("frame %d is superseded by one that is no key frame", d.Sequence)
	}
}

func (p *simProducer) Gone(a Account) {
	w, s := p.w, p.w.subscriptions[a.Member-1]
	w.logf("subscription %d is gone: %+v", s.id, a)
	if a.Outcome != Evicted {
		return
	}
	s.evicted, s.emptied = true, s.ledger.emptied
	if w.now-s.heard < simGrace && !p.flow.delaysEnd(w.now, s.member) {
		w.fail("subscription %d is evicted after only %v of silence", s.id, w.now-s.heard)
	}
}
