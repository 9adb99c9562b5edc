package flow

import (
	"slices"
	"time"

	"github.com/penstock-go/penstock/internal/base/fifo"
)

// A Host carries out what a Producer asks for. Its methods must not call back into the Producer.
// Connections are named by the numbers that their consumers chose.
type Host[F any] interface {
	// Release says that no link will read the frame again.
	Release(F)
	// Wake says that Take has something for the connection.
	Wake(connection uint64)
	// Send asks for a message to go on the connection's link. The bytes are valid during the call.
	Send(connection uint64, message []byte)
	// Disconnect asks for the link to be closed, and for Fenced to be called when it is.
	Disconnect(connection uint64)
	// Schedule asks for Tick to be called at the given time, if no call is due sooner.
	Schedule(at time.Duration)
	// CheckDrained asks for Drained, which last reported false, to be called again.
	CheckDrained()
	// Gone says that a consumer has ended or been evicted.
	Gone(Account)
}

// A Producer shares one stream's frames among its consumers. F is the caller's handle on a frame.
// Times are from any fixed start, by a clock that never goes back.
type Producer[F any] struct {
	// OnDrop, if set, is told of each frame that is dropped while the producer still has it. For a drop
	// that is a group's, it is given any one member.
	OnDrop func(d *Descriptor, member uint64, cause Cause)

	host  Host[F]
	ring  uint32 // counts the rings that the frames have come from
	slots int    // in the present one
	grace time.Duration

	groups      []*group[F]
	members     map[uint64]*member[F]
	connections map[uint64]*member[F]
	joined      []*member[F] // present or past, in the order of joining
	past        []*member[F] // in the order of going
	present     int          // members that are not gone
	previews    int          // of them, those that only sample the stream
	lossy       int          // of them, those that may not make anyone wait
	pinned      int          // frames of the present ring that those hold
	held        int          // frames that have not been released
	ticked      time.Duration

	offered       uint64
	lost          SourceLosses
	unwanted      uint64
	formerMissing uint64 // with members that have been forgotten

	draining bool // the caller is waiting for Drained
	endedAt  time.Duration
	ending   Ending
	reason   []byte
	spare    []*frame[F]
	scratch  []byte
	roll     []*member[F]
}

type frame[F any] struct {
	// Releasing a frame touches only these, so they share a cache line.
	handle          F
	refs, lossyRefs int32
	ring            uint32
	wanted          bool // a subscription has counted it

	index      uint64       // how many were offered before it
	lost       SourceLosses // before it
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
	waiting fifo.Queue[*frame[F]] // for a member that can take them

	emptyings int        // how often its last member has gone
	lostWith  *member[F] // while it is empty: the last member, unless that left on purpose
}

// NewProducer returns a producer that evicts a consumer which has been silent for the grace period.
// Call NewRing next.
func NewProducer[F any](host Host[F], grace time.Duration) *Producer[F] {
	return &Producer[F]{
		host: host, grace: grace,
		members: map[uint64]*member[F]{}, connections: map[uint64]*member[F]{},
	}
}

// Consumers returns how many consumers there are, counting those that may yet reconnect, but no previews.
func (p *Producer[F]) Consumers() int { return p.present - p.previews }

// Subscribed reports whether a consumer would be offered the next frame: one that is neither leaving nor a preview.
func (p *Producer[F]) Subscribed() bool {
	return slices.ContainsFunc(p.groups, func(g *group[F]) bool { return !g.preview })
}

// Held returns how many frames are waiting for credit, or on their way.
func (p *Producer[F]) Held() int { return p.held }

func (p *Producer[F]) noteDrop(f *frame[F], m *member[F], cause Cause) {
	if p.OnDrop != nil {
		p.OnDrop(&f.descriptor, m.id, cause)
	}
}

// Idle reports whether every consumer is gone, and every connection fenced.
func (p *Producer[F]) Idle() bool { return p.present == 0 && len(p.connections) == 0 }

// SourceLost says that the source has lost frames since the last one that was offered.
func (p *Producer[F]) SourceLost(n SourceLosses) {
	for i := range n {
		p.lost[i] += n[i]
	}
}

// Offer gives a frame to every subscription. It is released when all are done with it.
func (p *Producer[F]) Offer(handle F, d *Descriptor) {
	var f *frame[F]
	if n := len(p.spare); n > 0 {
		f, p.spare = p.spare[n-1], p.spare[:n-1]
	} else {
		f = new(frame[F])
	}
	f.handle, f.descriptor, f.refs = handle, *d, 1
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

// dispatch hands a group's waiting frames to the members that can take them, in turn.
func (p *Producer[F]) dispatch(g *group[F]) {
	for passed := 0; g.waiting.Len() > 0 && passed < len(g.members); {
		m := g.nextMember()
		if !m.hasCredit(p.ring) || m.lossy() && !p.hasRoom(m) {
			passed++
			continue
		}
		f := g.waiting.Pop()
		g.count(f)
		m.queue.Push(f)
		m.handed++
		p.wake(m)
		if passed = 0; p.ending != Running && g.waiting.Len() == 0 {
			p.host.Schedule(0) // END is due
		}
	}
}

// dropWaiting drops the oldest of a group's waiting frames. It has a member.
func (p *Producer[F]) dropWaiting(g *group[F], cause Cause) {
	f := g.waiting.Pop()
	p.drop(g, f, cause)
	p.unref(f, g.policy != Lossless)
}

func (p *Producer[F]) drop(g *group[F], f *frame[F], cause Cause) {
	g.count(f)
	g.dropped[cause]++
	p.noteDrop(f, g.members[0], cause)
}

func (g *group[F]) nextMember() *member[F] {
	if g.turn++; g.turn >= len(g.members) {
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
			p.pinned--
		}
	} else {
		p.mayHaveDrained()
	}
	if f.refs--; f.refs == 0 {
		if p.held--; !f.wanted {
			p.unwanted++
		}
		p.host.Release(f.handle)
		var none F
		f.handle = none
		p.spare = append(p.spare, f)
	}
}

// Take calls each with up to limit transfers that the connection's link must now write, in order.
// Until it has found none, Wake is not called for that connection again.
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
		d.Dropped = dropped
		m.taken++
		each(f.handle, int(m.grants.Pop()), d)
	}
}

// Sent says that the connection's link has finished reading its next n transfers.
func (p *Producer[F]) Sent(connection uint64, n int) {
	if m := p.connections[connection]; m != nil {
		m.sent += uint64(n)
		p.retire(m)
		p.dispatch(m.group)
	}
}

// retire lets go of the frames that the link has read. A lossless consumer must also have said
// that it has them, or they could not be sent again.
func (p *Producer[F]) retire(m *member[F]) {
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

// Drained reports whether the lossless consumers have received every frame so far.
func (p *Producer[F]) Drained() bool {
	p.draining = slices.ContainsFunc(p.joined, func(m *member[F]) bool {
		return m.outcome == Streaming && !m.lossy() && m.queue.Len()+m.group.waiting.Len() > 0
	})
	return !p.draining
}

func (p *Producer[F]) mayHaveDrained() {
	if p.draining {
		p.draining = false
		p.host.CheckDrained()
	}
}

// NewRing says that the next frames come from a ring of the given depth, and returns its number. That needs
// new connections, so each consumer is told to move once it has its frames from the old ring. Drained must be true.
func (p *Producer[F]) NewRing(slots int) uint32 {
	for _, g := range p.groups {
		for cause := p.obstacle(g); g.waiting.Len() > 0; {
			p.dropWaiting(g, cause)
		}
	}
	p.ring, p.slots, p.pinned = p.ring+1, slots, 0
	for _, m := range p.joined {
		m.statusDue = 0
	}
	p.host.Schedule(0)
	return p.ring
}

// End says that no more frames will be offered. Each consumer gets END after its last frame, and
// the stream is over when Idle says so.
func (p *Producer[F]) End(now time.Duration, ending Ending, reason string) {
	p.ending, p.reason, p.endedAt = ending, []byte(reason), now
	p.Tick(now)
}

// Abort evicts every consumer at once, without END.
func (p *Producer[F]) Abort() {
	p.ending = Failed
	for _, m := range p.inOrder() {
		p.dismiss(m, Evicted)
	}
}

// Tick sends the heartbeats that are due, and evicts the silent.
func (p *Producer[F]) Tick(now time.Duration) {
	p.discountOwnPause(now)
	if p.ending != Running {
		p.finishGroups(now)
	}
	for _, m := range p.inOrder() {
		m.stalled = now-m.heard >= Stalled
		if now-m.heard >= p.grace || p.holdsUpEnd(now, m) {
			p.dismiss(m, Evicted)
			continue
		}
		if p.crowds(now, m, p.lossy) {
			p.Broken(m.connection)
		}
		p.tell(now, m)
		p.host.Schedule(min(m.heard+p.grace, nextBeat(now, Heartbeat)))
	}
}

// holdsUpEnd reports whether a lossy consumer has had its chance to answer END. One without a link gets a moment
// to come back, and any other the grace period from the last frame that it took.
func (p *Producer[F]) holdsUpEnd(now time.Duration, m *member[F]) bool {
	if p.ending == Running || !m.lossy() {
		return false
	}
	return m.link == down && now-max(p.endedAt, m.heard) >= 2*Stalled || now-max(p.endedAt+Stalled, m.progressed) >= p.grace
}

// finishGroups soon drops the frames that wait for a lossy consumer, as it may never take them. It counts
// the losses that followed the last frame.
func (p *Producer[F]) finishGroups(now time.Duration) {
	for _, g := range p.groups {
		for g.policy != Lossless && g.waiting.Len() > 0 && now-p.endedAt >= Stalled {
			p.dropWaiting(g, p.obstacle(g))
		}
		if g.waiting.Len() == 0 {
			g.countLosses(&p.lost)
		}
	}
}

// discountOwnPause does not hold it against the consumers that the producer was not running. Ticks
// are at most a heartbeat apart, so a much longer gap shows that.
func (p *Producer[F]) discountOwnPause(now time.Duration) {
	if pause := now - p.ticked - 2*Heartbeat; pause > 0 {
		for _, m := range p.joined {
			m.heard, m.progressed = min(m.heard+pause, now), now
		}
	}
	p.ticked = now
}

// tell sends a member its status if that is due, and schedules the next.
func (p *Producer[F]) tell(now time.Duration, m *member[F]) {
	if m.link != up {
		return
	}
	g := m.group
	s := status{
		ring: p.ring, share: uint32(p.slots / max(len(g.members), 1)), echo: m.echo, transfers: m.assigned(),
		offered: m.offered(), ownLinkDown: m.dropped[LinkDown], ownUnsent: m.dropped[Unsent],
	}
	for cause := range producerCauses {
		s.dropped[cause] = m.drops(cause)
	}
	if m.leaving {
		s.ending = Finished
	} else if p.ending != Running && g.waiting.Len() == 0 {
		s.ending, s.reason = p.ending, p.reason
	}
	if now >= m.statusDue || s.ending != Running && !m.ended {
		m.ended = s.ending != Running
		m.statusDue = nextBeat(now, Heartbeat)
		p.scratch = s.append(p.scratch[:0])
		p.host.Send(m.connection, p.scratch)
	}
	p.host.Schedule(m.statusDue)
}

// inOrder lists the members that are present, in a slice that dismissing one does not disturb.
func (p *Producer[F]) inOrder() []*member[F] {
	p.roll = p.roll[:0]
	for _, m := range p.joined {
		if m.outcome == Streaming {
			p.roll = append(p.roll, m)
		}
	}
	return p.roll
}
