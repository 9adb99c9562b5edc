package flow

import (
	"errors"
	"time"
)

// A simProducer is one producer process. It calls its machine only when something has happened, or
// when the machine has asked for it.
type simProducer struct {
	process
	w     *world
	epoch int
	flow  *Producer[int]
	timer alarm

	slots           []sourceSlot
	frames, offered uint64
	pace            time.Duration
	blocked, ending bool
	finished        bool // it ended the stream, and saw Idle

	consumers []*simConsumer // those ever admitted
	ledgers   []*ledger
}

type sourceSlot struct {
	data    payload
	busy    bool
	readers int // transfers that links have been given, and have not finished reading
}

var (
	errOtherProducer = errors.New("the epoch is another producer's")
	errClosed        = errors.New("the connection is closed")
)

func (w *world) startProducer() {
	p := &simProducer{w: w, epoch: 1, frames: w.rng.Uint64N(simFrames + 1)}
	if w.producer != nil {
		p.epoch = w.producer.epoch + 1
	}
	w.producer = p
	p.slots = make([]sourceSlot, pick(w, 2, 3, 4, 8, 16))
	p.flow = NewProducer(p, len(p.slots), simGrace)
	p.timer = alarm{&p.process, p.tick, never}
	p.pace = 3 * max(w.calm-w.now, 50*ms) / time.Duration(p.frames+1)
	w.logf("producer %d has %d slots and %d frames", p.epoch, len(p.slots), p.frames)
	w.at(w.now+w.upTo(30*ms), &p.process, p.produce)
}

func (p *simProducer) exit() {
	p.dead = true
	for _, l := range p.w.links {
		if l.p == p {
			l.closeSender()
		}
	}
}

// produce offers the next frame, in a burst with the last or after a pause.
func (p *simProducer) produce() {
	w := p.w
	if p.offered == p.frames {
		w.logf("End")
		p.ending = true
		p.flow.End(w.now, pick(w, Finished, Reopening, Failed), "reason")
		return
	}
	slot := 0
	for slot < len(p.slots) && p.slots[slot].busy {
		slot++
	}
	if p.blocked = slot == len(p.slots); p.blocked {
		return
	}
	p.slots[slot].busy, p.slots[slot].data = true, payloadOf(p.epoch, p.offered)
	if w.log != nil {
		w.logf("Offer frame %d from slot %d", p.offered, slot)
	}
	for _, g := range p.ledgers {
		if g.open {
			g.offered++
		}
	}
	p.flow.Offer(slot, &Descriptor{Sequence: p.offered, Length: words})
	p.offered++
	next := w.now + w.upTo(ms/4)
	switch {
	case w.now < w.healed && w.chance(4): // so that there is still a stream to come back to
		next = w.healed + w.upTo(2*Heartbeat)
	case w.faulty() && w.chance(50):
		next += w.upTo(p.pace)
	}
	w.at(next, &p.process, p.produce)
}

func (p *simProducer) tick() {
	if p.flow.Tick(p.w.now); p.timer.due <= p.w.now {
		p.w.fail("a busy loop: Tick asks for Tick")
	}
}

func (p *simProducer) Schedule(at time.Duration) { p.timer.set(p.w, at) }

func (p *simProducer) Release(slot int) {
	s := &p.slots[slot]
	switch {
	case !s.busy:
		p.w.fail("source slot %d is released twice", slot)
	case s.readers > 0:
		p.w.fail("source slot %d is released while a link reads it", slot)
	}
	s.busy, s.data = false, payload{}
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
	p.flow.Take(l.id, 1+w.rng.IntN(4), func(source, slot int, d *Descriptor) {
		if w.log != nil {
			w.logf("link %d takes frame %d as transfer %d, for slot %d", l.id, d.Sequence, d.Transfer, slot)
		}
		if l.senderClosed {
			w.fail("link %d is given a frame after it was closed", l.id)
		}
		if bit := uint64(1) << d.Sequence; l.c.taken&bit == 0 {
			l.c.taken |= bit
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
		p.slots[t.source].readers--
	}
	l.sent += n
	p.flow.Sent(l.id, n)
}

func (p *simProducer) Send(connection uint64, message []byte) {
	l := p.w.links[connection-1]
	l.send(&l.c.process, message, func(b []byte) { l.c.message(l, b) })
}

func (p *simProducer) message(l *simLink, message []byte) {
	if !l.admitted || l.senderClosed {
		return
	}
	p.logCredit("the link", message)
	if !l.closing {
		l.c.heard = p.w.now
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

// Disconnect takes its time, and the link goes on reading meanwhile.
func (p *simProducer) Disconnect(connection uint64) {
	w, l := p.w, p.w.links[connection-1]
	w.logf("link %d is closing", l.id)
	l.closing = true
	w.at(w.now+w.upTo(pick(w, ms, 50*ms)), &p.process, func() {
		w.logf("link %d is fenced", l.id)
		l.closeSender()
		p.flow.Fenced(l.id)
	})
}

// ready answers a request to be admitted.
func (p *simProducer) ready(l *simLink, r Request) error {
	w, c := p.w, l.c
	switch {
	case l.p != p:
		return errOtherProducer
	case l.senderClosed:
		return errClosed
	case l.admitted:
		return nil
	}
	returning := c.member != nil && c.member.outcome == Evicted
	subscribes := c.member == nil || returning && !c.member.leaving
	err := p.flow.Admit(w.now, l.id, r)
	w.logf("Admit consumer %d on link %d: %v", c.id, l.id, err)
	switch {
	case errors.Is(err, ErrFencing):
		w.reached["told to wait for the fence"]++
		c.heard = w.now
		return err
	case errors.Is(err, errStale) && l != c.link:
		w.reached["stale request"]++
		return err
	case errors.Is(err, ErrEnding) && c.member == nil, errors.Is(err, ErrEvicted) && returning && c.promisedAll():
		return err
	case errors.Is(err, ErrEvicted) && c.member != nil && c.member.outcome == Ended:
		return err
	case err != nil:
		w.fail("an honest consumer is refused: %v", err)
	case c.member == nil:
		p.enrol(c)
	case returning:
		w.reached["readmitted"]++
	default:
		w.reached["resumed"]++
	}
	if subscribes {
		c.ledger.subscribe(p.offered, returning)
	}
	l.admitted, c.heard = true, w.now
	return nil
}

func (p *simProducer) Gone(a Account) {
	w, c := p.w, p.w.consumers[a.Member-1]
	w.logf("consumer %d is gone: %+v", c.id, a)
	if a.Outcome != Evicted {
		return
	}
	w.reached["evicted"]++
	c.evicted, c.ledger.waiting = true, 0
	if w.now-c.heard < simGrace {
		w.fail("consumer %d is evicted after only %v of silence", c.id, w.now-c.heard)
	}
}
