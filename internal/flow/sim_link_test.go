package flow

import (
	"bytes"
	"time"
)

// A payload is a few words, each of which names its frame, so that a torn one shows.
const words = 3

type payload [words]uint64

func payloadOf(epoch int, sequence uint64) (p payload) {
	for i := range p {
		p[i] = uint64(epoch)<<32 | sequence<<8 | uint64(i)
	}
	return p
}

// A simRing is a consumer's memory.
type simRing []struct {
	data payload
	held bool
}

type simTransfer struct {
	source     *sourceSlot
	slot       int
	descriptor [DescriptorSize]byte
	data       payload
}

// A simLink moves each transfer a word at a time, out of the source slot and later into the ring.
type simLink struct {
	w        *world
	id       uint64
	p        *simProducer
	sub      *simSubscription
	source   uint32 // the producer's ring
	ring     simRing
	unfenced bool
	lends    bool     // the consumer reads the source slots in place
	onLoan   int      // frames that it holds
	mover    *process // freezing this process stops the transfer; nil for a NIC, which never freezes

	mailbox       simMailbox
	transfers     []simTransfer
	read, landed  int   // words
	sent, arrived int   // transfers, as told to each end
	grants        []int // the receiver's log

	closing                      bool // the producer has asked for it to be closed
	admitted, awake, moving      bool
	senderClosed, receiverClosed bool
	cut                          bool // nothing passes any more
	wordsUntilCut                int  // if not 0, the number of words after which the link is cut
	stalled                      time.Duration

	// At the consumer.
	started, failed bool
	kind            int  // its place in the order of preference
	detour          bool // it is not on its kind's best route
	retired         bool // it has been drained, and its messages are ignored
	onFailure       func()
}

func (w *world) newLink(p *simProducer, s *simSubscription, source uint32, unfenced bool) *simLink {
	l := &simLink{w: w, id: uint64(len(w.links) + 1), p: p, sub: s, source: source, ring: s.ring, unfenced: unfenced, senderClosed: p.dead}
	l.lends = s.borrows && unfenced
	l.mover = pick(w, nil, &p.process, &s.c.process)
	w.links = append(w.links, l)
	w.logf("subscription %d has link %d", s.id, l.id)
	if w.faulty() && w.chance(w.slowSetups) {
		w.at(w.now+w.upTo(2*ms), nil, l.cutOrStall) // before its first request, or before the answer
	} else if w.faulty() && s.c.hadFault && w.chance(20) {
		l.scheduleCut() // faults often come in bursts
	}
	return l
}

func (l *simLink) cutOrStall() { pick(l.w, l.scheduleCut, l.stall)() }

func (l *simLink) stall() {
	l.stalled, l.sub.c.hadFault = l.w.faultEnd(), true
	l.w.logf("link %d stalls until %v", l.id, l.stalled)
}

// fail tells the consumer that the connection is of no more use.
func (l *simLink) fail() {
	if l.failed || l.receiverClosed {
		return
	}
	l.failed = true
	if l.onFailure != nil {
		l.onFailure()
	}
	l.sub.poll()
}

// request carries a set-up message to the producer. Such a message may be late, but is lost only with the link.
func (l *simLink) request(handle, failed func()) {
	l.onFailure = failed
	if l.failed {
		failed()
		return
	}
	l.deliver(&l.p.process, &l.senderClosed, handle)
}

func (l *simLink) answer(handle func()) { l.deliver(&l.sub.c.process, &l.receiverClosed, handle) }

func (l *simLink) deliver(to *process, closed *bool, handle func()) {
	delay := ms
	if l.w.faulty() && l.w.chance(l.w.linkFaultRate/2) {
		delay, l.sub.c.hadFault = 2*simGrace, true
		l.w.faultsOver = max(l.w.faultsOver, l.w.now+delay)
	}
	l.w.at(max(l.w.now, l.stalled)+l.w.upTo(delay), to, func() {
		if !l.cut && !*closed {
			handle()
		}
	})
}

// scheduleCut cuts the link now, or at one of the next few words.
func (l *simLink) scheduleCut() {
	l.sub.c.hadFault = true
	if l.wordsUntilCut = l.w.rng.IntN(3 * words); l.wordsUntilCut == 0 {
		l.cutNow()
	}
}

// cutNow cuts the link. Each end is either notified, or has to notice the silence.
func (l *simLink) cutNow() {
	l.w.logf("link %d is cut after %d words", l.id, l.landed)
	if l.landed%words != 0 {
		l.w.reached["link broken mid-frame"]++
	}
	l.cut = true
	if l.w.chance(70) {
		l.notifySender()
	}
	if l.w.chance(70) {
		l.notifyReceiver()
	}
}

func (l *simLink) notifySender() {
	l.w.at(l.w.now+l.w.upTo(10*ms), &l.p.process, func() { l.p.broken(l) })
}

func (l *simLink) notifyReceiver() {
	l.w.at(l.w.now+l.w.upTo(10*ms), &l.sub.c.process, l.fail)
}

// closeSender stops the reading. Words already read may still land.
func (l *simLink) closeSender() {
	if l.senderClosed {
		return
	}
	l.senderClosed = true
	for _, t := range l.transfers[l.sent:] {
		t.source.readers--
	}
	if !l.cut && l.w.chance(70) {
		l.notifyReceiver()
	}
}

// closeReceiver stops the landing, unless the link cannot be fenced.
func (l *simLink) closeReceiver() {
	if !l.receiverClosed && !l.cut && l.w.chance(70) {
		l.notifySender()
	}
	l.receiverClosed = true
}

// send carries a message to one end, which must check that it is still open.
func (l *simLink) send(to *process, message []byte, deliver func([]byte)) {
	if l.cut || l.w.now < l.stalled {
		return
	}
	message = bytes.Clone(message)
	if !l.w.transmit(l.w.linkFaultRate, to, func() { deliver(message) }) {
		l.sub.c.hadFault = true
	}
}

func (l *simLink) write(source *sourceSlot, slot int, d *Descriptor) {
	t := simTransfer{source: source, slot: slot}
	d.Encode(t.descriptor[:])
	l.transfers = append(l.transfers, t)
	source.readers++
	l.keepMoving()
}

func (l *simLink) keepMoving() {
	if l.moving {
		return
	}
	l.moving = true
	delay := ms
	if l.w.faulty() && l.w.chance(10) {
		delay = 100 * ms
	}
	l.w.at(max(l.w.now, l.stalled)+l.w.upTo(delay), l.mover, l.move)
}

func (l *simLink) move() {
	w := l.w
	l.moving = false
	if l.cut {
		return
	}
	end := len(l.transfers) * words
	if l.senderClosed {
		end = l.read
	}
	for stop := min(end, l.read+1+w.rng.IntN(4*words)); l.read < stop; l.read++ {
		t := &l.transfers[l.read/words]
		t.data[l.read%words] = t.source.data[l.read%words]
	}
	if l.read/words > l.sent {
		w.soon(&l.p.process, func() { l.p.sent(l) })
	}
	if l.receiverClosed && !l.unfenced {
		return
	}
	for stop := min(l.read, l.landed+w.rng.IntN(4*words)); l.landed < stop && !l.cut; {
		l.land()
	}
	if l.landed/words > l.arrived && !l.receiverClosed {
		w.soon(&l.sub.c.process, func() { l.sub.arrive(l) })
	}
	if l.landed < end {
		l.keepMoving()
	}
}

func (l *simLink) land() {
	if l.wordsUntilCut > 0 {
		if l.wordsUntilCut--; l.wordsUntilCut == 0 {
			l.cutNow()
			return
		}
	}
	n, word := l.landed/words, l.landed%words
	t := &l.transfers[n]
	switch {
	case n >= len(l.grants) || l.grants[n] != t.slot:
		l.w.fail("a write without its grant: link %d, transfer %d to slot %d, grants %v", l.id, n, t.slot, l.grants)
	case l.ring[t.slot].held:
		l.w.fail("a write to a held slot: link %d, slot %d", l.id, t.slot)
	case l.receiverClosed && &l.ring[0] != &l.sub.ring[0]:
		l.w.reached["write to a retired ring"]++
	}
	l.ring[t.slot].data[word] = t.data[word]
	l.landed++
}
