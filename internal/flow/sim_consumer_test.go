package flow

import (
	"bytes"
	"errors"
	"time"
)

// A simConsumer is one subscription in a process of its own. It calls Grant and Credit only when
// Due says so.
type simConsumer struct {
	process
	w        *world
	id       uint64
	p        *simProducer
	policy   Policy
	group    string
	unfenced bool
	lingers  bool          // after END, until the producer closes the link
	hold     time.Duration // the longest that it keeps a frame
	flow     *Consumer
	timer    alarm

	ring    simRing
	link    *simLink
	resume  bool
	lost    time.Duration // since when it has been trying to join, or never
	waiting func()        // releases the frame that a newer one would supersede

	// For the checks.
	finished, gaveUp bool
	harmed           bool // by a fault that could excuse an eviction or a reconnection
	evicted          bool // ever
	heard            time.Duration
	member           *member[int]
	ledger           *ledger
	next             uint64 // the lowest sequence number that may come
	taken            uint64 // a bit for each frame that has been sent to it
}

func (w *world) startConsumer() {
	c := &simConsumer{
		w: w, id: uint64(len(w.consumers) + 1), p: w.producer, policy: pick(w, w.policies...), lost: never,
		unfenced: w.chance(25), lingers: w.chance(50), hold: pick(w, ms, 30*ms, simGrace), ring: make(simRing, pick(w, 1, 2, 3, 8, 16)),
		harmed: w.producer.thaws > w.now,
	}
	if w.chance(w.grouped) {
		c.group = string(c.policy)
	}
	if c.p.dead {
		return
	}
	w.logf("consumer %d starts: %s, group %q, %d slots, unfenced %v", c.id, c.policy, c.group, len(c.ring), c.unfenced)
	w.consumers = append(w.consumers, c)
	c.flow = NewConsumer(c.policy, len(c.ring), len(c.p.slots))
	c.timer = alarm{&c.process, c.tick, never}
	c.freeAll()
	c.connect()
}

func (c *simConsumer) running() bool     { return !c.finished && !c.gaveUp }
func (c *simConsumer) promisedAll() bool { return c.policy == Lossless && c.group == "" }

func (c *simConsumer) freeAll() {
	for slot := range c.ring {
		c.flow.Free(c.w.now, slot)
	}
}

// connect fences the old link, or gives up the ring if it cannot, and asks for a new one.
func (c *simConsumer) connect() {
	w := c.w
	if c.lost = min(c.lost, w.now); w.now-c.lost >= simGrace {
		if c.lost >= w.healed && !c.p.dead {
			w.fail("consumer %d cannot rejoin, though nothing is wrong", c.id)
		}
		c.giveUp("the producer does not answer")
		return
	}
	if c.link != nil {
		c.link.closeReceiver()
		if c.unfenced {
			c.ring = make(simRing, len(c.ring))
			c.flow.Retire()
			c.freeAll()
		}
	}
	l := &simLink{w: w, id: uint64(len(w.links) + 1), p: c.p, c: c, ring: c.ring, senderClosed: c.p.dead}
	l.mover = pick(w, nil, &c.p.process, &c.process)
	w.links, c.link = append(w.links, l), l
	w.logf("consumer %d connects by link %d", c.id, l.id)
	if w.faulty() && c.harmed && w.chance(20) {
		l.doom() // trouble comes in runs
	}
	c.flow.Connect(w.now, l.id)
	l.grants = c.flow.Grant(w.now, nil)
	first, _, _ := c.flow.Credit(w.now)
	c.ask(l, Request{c.id, c.resume, c.policy, c.group, len(c.ring), bytes.Clone(first)}, 1+w.rng.IntN(4))
	c.arm()
}

// ask sends a request until it is answered, and after a few tries starts afresh.
func (c *simConsumer) ask(l *simLink, r Request, tries int) {
	w, p := c.w, c.w.producer
	c.byNATS(&p.process, func() {
		err := p.ready(l, r)
		c.byNATS(&c.process, func() { c.answered(l, err) })
	})
	w.at(w.now+pick(w, 60*ms, 400*ms), &c.process, func() {
		switch {
		case l != c.link || c.lost == never || !c.running():
		case tries > 1:
			c.ask(l, r, tries-1)
		default:
			c.connect()
		}
	})
}

// byNATS is for the messages that no heartbeat on the link can make up for.
func (c *simConsumer) byNATS(to *process, deliver func()) {
	if !c.w.byNATS(to, deliver) {
		c.harmed = true
	}
}

func (c *simConsumer) answered(l *simLink, err error) {
	switch {
	case l != c.link || c.lost == never || !c.running():
	case err == nil:
		c.resume, c.lost = true, never
	case errors.Is(err, ErrEvicted), errors.Is(err, ErrEnding), errors.Is(err, errOtherProducer):
		c.giveUp(err.Error())
	}
}

func (c *simConsumer) giveUp(why string) {
	c.w.logf("consumer %d gives up: %s", c.id, why)
	c.gaveUp = true
	c.link.closeReceiver()
	if c.p != c.w.producer {
		c.w.soon(nil, c.w.startConsumer) // it follows the stream to its next producer
	}
}

func (c *simConsumer) broken(l *simLink) {
	switch {
	case l != c.link:
	case c.running():
		c.connect()
	default:
		l.closeReceiver()
	}
}

func (c *simConsumer) leave() {
	c.w.logf("consumer %d leaves", c.id)
	c.flow.Leave()
	c.arm()
}

func (c *simConsumer) arm() {
	if !c.link.receiverClosed {
		c.timer.set(c.w, min(c.flow.Due(), c.flow.Heard()+simGrace/2))
	}
}

func (c *simConsumer) tick() {
	switch now := c.w.now; {
	case c.link.receiverClosed:
	case now >= c.flow.Heard()+simGrace/2:
		c.broken(c.link)
	case now >= c.flow.Due():
		c.link.grants = c.flow.Grant(now, c.link.grants)
		c.send(c.flow.Credit(now))
		if c.flow.Due() <= now {
			c.w.fail("a busy loop: consumer %d is due again at once", c.id)
		}
	}
	c.arm()
}

func (c *simConsumer) send(message []byte, byNATS, byLink bool) {
	w, l := c.w, c.link
	if byLink {
		if c.flow.Lagging(w.now) {
			w.reached["credit on the link"]++
		}
		l.send(&l.p.process, message, func(b []byte) { l.p.message(l, b) })
	}
	if byNATS {
		p, b := w.producer, bytes.Clone(message)
		if !w.byNATS(&p.process, func() { p.credit(b) }) && c.finished && !c.lingers {
			c.harmed = true // it has no second chance to answer END
		}
	}
}

func (c *simConsumer) message(l *simLink, message []byte) {
	if l.receiverClosed {
		return
	}
	if s := (status{}); c.w.log != nil && s.decode(message) == nil {
		c.w.logf("link %d brings a status: %+v", l.id, s)
	}
	if err := c.flow.Message(c.w.now, message); err != nil {
		c.w.fail("an honest producer is refused: %v", err)
	}
	c.carryOn()
}

func (c *simConsumer) arrive(l *simLink) {
	if l.receiverClosed {
		return
	}
	for ; l.arrived < l.landed/words; l.arrived++ {
		var d Descriptor
		slot := l.grants[l.arrived]
		err := d.Decode(l.transfers[l.arrived].descriptor[:], words)
		if err == nil {
			err = c.flow.Arrived(c.w.now, slot, &d)
		}
		if err != nil {
			c.w.fail("an honest producer is refused: %v", err)
		}
		if c.w.log != nil {
			c.w.logf("consumer %d has frame %d in slot %d", c.id, d.Sequence, slot)
		}
		c.resume = true
		c.checkFrame(d.Sequence, l.ring[slot].data)
		c.keep(l.ring, slot)
	}
	c.carryOn()
}

// keep holds a frame for a while, so that slots come back in any order.
func (c *simConsumer) keep(ring simRing, slot int) {
	w, data, held := c.w, ring[slot].data, true
	ring[slot].held = true
	release := func() {
		if !held {
			return
		}
		if ring[slot].data != data {
			w.fail("a held frame changed: consumer %d, slot %d", c.id, slot)
		}
		held, ring[slot].held = false, false
		if &ring[0] == &c.ring[0] && c.running() {
			c.flow.Free(w.now, slot)
			c.arm()
		}
	}
	if c.policy == Latest {
		if c.waiting != nil && w.chance(50) {
			c.waiting()
		}
		c.waiting = release
	}
	hold := ms
	if w.faulty() && w.chance(50) {
		hold = c.hold
	}
	c.flow.Summary.Bytes += words
	w.at(w.now+w.upTo(hold), &c.process, release)
}

// carryOn answers END, or waits for what is due next.
func (c *simConsumer) carryOn() {
	if ending, _ := c.flow.Ending(); ending == Running || c.finished {
		c.arm()
		return
	}
	c.w.logf("consumer %d finishes", c.id)
	c.finished = true
	c.flow.Finish()
	if c.lingers {
		c.arm()
		return
	}
	message, _, _ := c.flow.Credit(c.w.now)
	c.send(message, true, c.w.chance(50)) // closing the link may discard it
	c.link.closeReceiver()
}
