package flow

import (
	"slices"
	"time"

	"github.com/penstock-go/penstock/internal/base/fifo"
)

// A Host performs a Producer's I/O. Its methods must not call back into the Producer. Each connection is identified by a number
// that its consumer chose.
type Host[F any] interface {
	// Release returns a frame that no link will read again.
	Release(F)
	// Wake asks the host to call Take for the connection.
	Wake(connection uint64)
	// Send sends a message on the connection's link. The bytes are valid only during the call.
	Send(connection uint64, message []byte)
	// Disconnect asks the host to close the link, and then to call Fenced.
	Disconnect(connection uint64)
	// Schedule asks the host to call Tick at the given time, unless a call is due sooner.
	Schedule(at time.Duration)
	// CheckDrained asks the host to call Drained again, after that returned false.
	CheckDrained()
	// Dropped reports a frame that is dropped while the producer holds it. If a whole group drops the frame, member is any one
	// of its members.
	Dropped(d *Descriptor, member uint64, cause Cause)
	// Gone reports a consumer that has ended or been evicted.
	Gone(Account)
}

// A Producer distributes one stream's frames to its consumers. F is the caller's handle for a frame. Times come from a
// monotonic clock with any origin.
type Producer[F any] struct {
	host      Host[F]
	ring      uint32 // the number of the current ring
	slots     int    // in the current ring
	ringSince time.Duration
	grace     time.Duration

	groups      []*group[F]
	members     map[uint64]*member[F]
	connections map[uint64]*member[F]
	stranded    map[uint64]*loans[F] // by connection
	joined      []*member[F]         // present or departed, in order of joining
	departed    []*member[F]         // in order of departure
	present     int                  // members that have not departed
	previews    int                  // present members that are previews
	lossy       int                  // present members with a lossy policy
	lossyHeld   int                  // frames of the current ring that lossy groups hold
	held        int                  // frames that have not been released
	lastTick    time.Duration
	ticking     bool

	lossyFreedAt time.Duration // the Tick before lossyHeld last fell

	offered  uint64
	lost     SourceLosses
	unwanted uint64
	missing  uint64 // the part of Missing that is due to forgotten members and to broken chains

	draining      bool // the caller is waiting for Drained
	awaitingMover bool // and is waiting for a lossy member: see awaitsMover
	endedAt       time.Duration
	ending        Ending
	reason        []byte
	freeFrames    []*frame[F]
	scratch       []byte
	presentList   []*member[F]
}

type frame[F any] struct {
	// Releasing a frame touches only these, so they share a cache line.
	handle          F
	refs, lossyRefs int32
	ring            uint32
	wanted          bool // a subscription other than a preview has counted it
	kind            Kind

	index      uint64       // frames offered before this one
	lost       SourceLosses // the source's losses before this frame
	descriptor Descriptor
}

// A group is a subscription: each frame goes to one of its members. A consumer that names no group
// is a group of one.
type group[F any] struct {
	groupLedger
	name    string
	policy  Policy
	preview bool
	members []*member[F]
	turn    int
	waiting fifo.Queue[*frame[F]] // frames that no member can take yet

	holder   *member[F] // the member that has been assigned the whole of the newest chain so far; it may be leaving
	starting bool       // a member may not have started
	begun    bool       // a member has started, since the group last began afresh

	timesEmptied int
	lostMember   *member[F] // while the group is empty: its last member, if that was evicted or failed
}

// NewProducer returns a producer with the given grace period. Call NewRing next.
func NewProducer[F any](host Host[F], grace time.Duration) *Producer[F] {
	return &Producer[F]{
		host: host, grace: grace, members: map[uint64]*member[F]{}, connections: map[uint64]*member[F]{}, stranded: map[uint64]*loans[F]{},
	}
}

// Consumers returns the number of consumers. It includes those that may still reconnect, and excludes previews.
func (p *Producer[F]) Consumers() int { return p.present - p.previews }

// Subscribed reports whether the next frame would be offered to a consumer other than a preview.
func (p *Producer[F]) Subscribed() bool {
	return slices.ContainsFunc(p.groups, func(g *group[F]) bool { return !g.preview })
}

// CanSendAtOnce reports whether each subscription has an idle link that could take the next frame, if that is Plain. Previews
// do not count. Only then may the host offer a frame whose data is not finished. Otherwise the frame could be dropped for want
// of room that there will be by then, or take that of frames that are finished.
func (p *Producer[F]) CanSendAtOnce() bool {
	budget, share := p.lossyLimits(p.lossy)
	idle := func(m *member[F]) bool {
		room := !m.lossy() || m.holding() < share && (m.group.policy != Latest || m.sent-m.received < latestWindow)
		return room && m.hasCredit(p.ring) && m.sent == m.assigned()
	}
	return !slices.ContainsFunc(p.groups, func(g *group[F]) bool {
		return !g.preview && (g.waiting.Len() > 0 || g.policy != Lossless && p.lossyHeld >= budget || !slices.ContainsFunc(g.members, idle))
	})
}

// Held returns the number of frames that are waiting for credit, in flight or on loan.
func (p *Producer[F]) Held() int { return p.held }

// Idle reports whether every consumer is gone, and every connection fenced.
func (p *Producer[F]) Idle() bool { return p.present == 0 && len(p.connections) == 0 }

// SourceLost records frames that the source has lost since the last Offer.
func (p *Producer[F]) SourceLost(n SourceLosses) {
	for i := range n {
		p.lost[i] += n[i]
	}
}

// Offer gives a frame to every subscription. The frame is released when all of them are done with it.
func (p *Producer[F]) Offer(handle F, d *Descriptor, kind Kind) {
	var f *frame[F]
	if n := len(p.freeFrames); n > 0 {
		f, p.freeFrames = p.freeFrames[n-1], p.freeFrames[:n-1]
	} else {
		f = new(frame[F])
	}
	f.handle, f.descriptor, f.kind, f.refs = handle, *d, kind, 1
	f.ring, f.index, f.lost, f.wanted = p.ring, p.offered, p.lost, false
	p.offered++
	p.held++
	for _, g := range p.groups {
		if g.policy == Lossless {
			f.refs++
			g.waiting.Push(f)
			p.dispatch(g)
		} else {
			p.offerLossy(g, f)
		}
	}
	p.unref(f, false)
}

// dispatch assigns a group's waiting frames, in order, to the members that can take them.
func (p *Producer[F]) dispatch(g *group[F]) {
	for g.waiting.Len() > 0 {
		f := *g.waiting.At(0)
		if f.kind == Dependent && g.holder == nil {
			p.dropWaiting(g, AwaitingKeyFrame)
		} else if m := p.taker(g, f); m != nil {
			p.assign(g, m)
		} else {
			return
		}
		if p.ending != Running && g.waiting.Len() == 0 {
			p.endIsDue()
		}
	}
}

// taker returns the member that can take a frame now, if any: the holder of its chain, or else the next in turn.
func (p *Producer[F]) taker(g *group[F], f *frame[F]) *member[F] {
	if f.kind == Dependent {
		if m := g.holder; m.hasCredit(p.ring) && (!m.lossy() || p.hasRoom(m, f)) {
			return m
		}
		return nil
	}
	for range g.members {
		if m := g.nextMember(); m.hasCredit(p.ring) && (!m.lossy() || p.hasRoom(m, f) && !p.lagsBehindGroup(m, f)) {
			return m
		}
	}
	return nil
}

// assign gives a member its group's oldest waiting frame.
func (p *Producer[F]) assign(g *group[F], m *member[F]) {
	f := g.waiting.Pop()
	g.count(f)
	if g.starting {
		g.noteStart(f)
	}
	m.queue.Push(f)
	m.dispatched++
	p.wake(m)
	if f.kind == Key {
		p.setHolder(g, m)
	} else if f.kind == Plain && g.holder != nil {
		p.setHolder(g, nil)
	}
}

// dropWaiting drops a group's oldest waiting frame. The group must have a member.
func (p *Producer[F]) dropWaiting(g *group[F], cause Cause) {
	f := g.waiting.Pop()
	p.drop(g, f, cause)
	p.unref(f, g.policy != Lossless)
}

func (p *Producer[F]) drop(g *group[F], f *frame[F], cause Cause) {
	g.count(f)
	g.dropped[cause]++
	if g.starting {
		g.noteStart(f)
	}
	p.setHolder(g, nil)
	if cause == AwaitingKeyFrame && g.policy == Lossless && g.begun {
		p.missing++
	}
	p.host.Dropped(&f.descriptor, g.members[0].id, cause)
}

func (g *group[F]) nextMember() *member[F] {
	g.turn++
	if g.turn >= len(g.members) {
		g.turn = 0
	}
	return g.members[g.turn]
}

func (p *Producer[F]) wake(m *member[F]) {
	if !m.awake && m.sendable() {
		m.awake = true
		p.host.Wake(m.connection)
	}
}

func (p *Producer[F]) unref(f *frame[F], lossy bool) {
	if lossy {
		if f.lossyRefs--; f.lossyRefs == 0 && f.ring == p.ring {
			p.lossyHeld, p.lossyFreedAt = p.lossyHeld-1, p.lastTick
		}
	} else {
		p.mayHaveDrained()
	}
	if f.refs--; f.refs == 0 {
		p.held--
		if !f.wanted {
			p.unwanted++
		}
		p.host.Release(f.handle)
		f.handle = *new(F)
		p.freeFrames = append(p.freeFrames, f)
	}
}

// Take calls each for up to limit transfers, which the connection's link must write in that order. Wake is not called for the
// connection again until a call of Take has found no transfer.
func (p *Producer[F]) Take(connection uint64, limit int, each func(handle F, slot int, d *Descriptor)) {
	m := p.connections[connection]
	if m == nil {
		return
	}
	m.awake = m.sendable()
	var dropped [producerCauses]uint32
	for cause := range producerCauses {
		dropped[cause] = uint32(m.drops(cause))
	}
	for ; limit > 0 && m.sendable(); limit-- {
		f := *m.queue.At(int(m.taken - m.first))
		d, lost := &f.descriptor, f.lost.total()
		d.Transfer, d.Position, d.SourceLost = m.taken, f.index+lost-m.group.skipped, lost-m.group.skippedLost
		d.Dropped, d.LeadIn = dropped, uint32(m.leadIn)
		m.taken++
		slot := int(m.grants.Pop())
		if m.loans.byToken != nil {
			p.lend(&m.loans, slot, f)
		}
		each(f.handle, slot, d)
	}
}

// Sent tells the producer that the connection's link has finished reading its next n transfers.
func (p *Producer[F]) Sent(connection uint64, n int) {
	if m := p.connections[connection]; m != nil {
		m.sent += uint64(n)
		p.releaseSent(m)
		p.dispatch(m.group)
	}
}

// releaseSent releases the frames that the link has read. A lossless member's frames are kept until it confirms them, in case
// they must be resent.
func (p *Producer[F]) releaseSent(m *member[F]) {
	if m.lossy() {
		p.releaseUpTo(m, m.sent)
	} else {
		p.releaseUpTo(m, min(m.sent, m.received))
	}
}

func (p *Producer[F]) releaseUpTo(m *member[F], transfer uint64) {
	for ; m.first < transfer; m.first++ {
		p.unref(m.queue.Pop(), m.lossy())
	}
}

// Drained reports whether the lossless consumers have received every frame so far, and no chain needs the ring.
func (p *Producer[F]) Drained(now time.Duration) bool {
	if p.awaitingMover = p.awaitsMover(now); p.awaitingMover {
		p.host.Schedule(p.ringSince + moveTimeout)
	}
	p.draining = p.awaitingMover || slices.ContainsFunc(p.joined, func(m *member[F]) bool {
		return m.outcome == Streaming && !m.lossy() && m.queue.Len()+m.group.waiting.Len() > 0
	})
	return !p.draining
}

func (p *Producer[F]) mayHaveDrained() {
	if p.draining {
		p.draining, p.awaitingMover = false, false
		p.host.CheckDrained()
	}
}

// NewRing switches to a ring with the given number of slots, and returns the ring's number. Drained must be true. A connection
// reads from only one ring, so each consumer is told to reconnect once it has the old ring's frames.
func (p *Producer[F]) NewRing(now time.Duration, slots int) uint32 {
	for _, g := range p.groups {
		p.assignChains(g)
	}
	p.ring, p.slots, p.ringSince, p.lossyHeld = p.ring+1, slots, now, 0
	for _, m := range p.joined {
		m.statusDue = 0
	}
	p.host.Schedule(0)
	return p.ring
}

// End marks the end of the frames. Each consumer gets END after its last frame. The stream is over when Idle is true.
func (p *Producer[F]) End(now time.Duration, ending Ending, reason string) {
	p.ending, p.reason, p.endedAt = ending, []byte(reason), now
	p.Tick(now)
}

// Tick sends the heartbeats that are due, and applies the rules in eviction.go.
func (p *Producer[F]) Tick(now time.Duration) {
	p.discountOwnPause(now)
	if p.awaitingMover {
		p.mayHaveDrained()
	}
	p.ticking = true
	p.finishGroups(now)
	members := p.presentMembers()
	for _, m := range members {
		m.stalled = now-m.lastHeard >= Stalled
		if p.shouldEvict(now, m) {
			p.evict(m)
			continue
		}
		if p.cannotFinish(now, m) {
			p.breakChain(m)
		}
		if p.hogsSlots(now, m, p.lossy) {
			p.Broken(m.connection)
		}
	}
	p.finishGroups(now) // a broken chain may have been all that was waiting
	p.ticking = false
	for _, m := range members {
		if m.outcome == Streaming {
			p.sendStatus(now, m)
			p.host.Schedule(min(m.lastHeard+p.grace, nextMultiple(now, Heartbeat)))
		}
	}
}

// endIsDue asks for a Tick, unless one is about to send the statuses.
func (p *Producer[F]) endIsDue() {
	if !p.ticking {
		p.host.Schedule(0)
	}
}

// finishGroups acts after End. It drops the frames that lossy groups have not taken in time, and counts the source's
// losses after the last frame.
func (p *Producer[F]) finishGroups(now time.Duration) {
	if p.ending == Running {
		return
	}
	for _, g := range p.groups {
		for g.policy != Lossless && g.waiting.Len() > 0 && now-p.endedAt >= Stalled {
			p.dropOldest(g)
		}
		if g.waiting.Len() == 0 {
			g.countLosses(&p.lost)
		}
	}
}

// sendStatus sends a member its status if that is due, and schedules the next.
func (p *Producer[F]) sendStatus(now time.Duration, m *member[F]) {
	if m.link != up {
		return
	}
	g := m.group
	s := status{
		ring: p.ring, share: uint32(p.slots / max(len(g.members), 1)), echo: m.echo, transfers: m.assigned(),
		offered: m.offered(), ownLinkDown: m.dropped[LinkDown], ownUnsent: m.dropped[Unsent], leadIn: m.leadIn,
	}
	if m.lossy() {
		s.share = uint32(p.lossyLimit(m))
	}
	for cause := range producerCauses {
		s.dropped[cause] = m.drops(cause)
	}
	if m.leaving && g.holder != m {
		s.ending = Finished
	} else if p.ending != Running && g.waiting.Len() == 0 {
		s.ending, s.reason = p.ending, p.reason
	}
	if now >= m.statusDue || s.ending != Running && !m.endSent {
		m.endSent = s.ending != Running
		m.statusDue = nextMultiple(now, Heartbeat)
		p.scratch = s.append(p.scratch[:0])
		p.host.Send(m.connection, p.scratch)
	}
	p.host.Schedule(m.statusDue)
}

// presentMembers returns a list that stays valid while members are removed, until the next call.
func (p *Producer[F]) presentMembers() []*member[F] {
	p.presentList = p.presentList[:0]
	for _, m := range p.joined {
		if m.outcome == Streaming {
			p.presentList = append(p.presentList, m)
		}
	}
	return p.presentList
}
