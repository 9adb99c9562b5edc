package flow

import (
	"time"

	"github.com/penstock-go/penstock/internal/fifo"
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
	// Gone says that a consumer has ended or been evicted.
	Gone(Account)
}

// A Producer shares one stream's frames among its consumers. F is the caller's handle on a frame.
// Times are from any fixed start, by a clock that never goes back.
type Producer[F any] struct {
	// OnDrop, if set, is told of each frame that is dropped for a member while the producer still has it.
	OnDrop func(d *Descriptor, member uint64, cause Cause)

	host  Host[F]
	slots int // in the producer's ring
	grace time.Duration

	groups      []*group[F]
	members     map[uint64]*member[F]
	connections map[uint64]*member[F]
	joined      []*member[F] // present or past, in the order of joining
	past        []*member[F] // in the order of going
	present     int          // members that are not gone
	lossy       int          // of them, those that may not make anyone wait
	pinned      int          // frames that those hold
	held        int          // frames that have not been released
	offered     uint64
	ticked      time.Duration

	ending  Ending
	reason  []byte
	spare   []*frame[F]
	scratch []byte
	roll    []*member[F]
}

type frame[F any] struct {
	handle     F
	descriptor Descriptor
	refs       int
	lossyRefs  int
}

// A group is a subscription: each frame goes to one of its members. A consumer that names no group
// is a group of one.
type group[F any] struct {
	name    string
	policy  Policy
	members []*member[F]
	turn    int
	waiting fifo.Queue[*frame[F]] // for credit; only if lossless
	emptied uint64                // while it has no members: the count of offers up to which it is accounted for
}

// NewProducer returns a producer whose frames come from a ring of the given depth, and which evicts
// a consumer that has been silent for the grace period.
func NewProducer[F any](host Host[F], slots int, grace time.Duration) *Producer[F] {
	return &Producer[F]{
		host: host, slots: slots, grace: grace,
		members: map[uint64]*member[F]{}, connections: map[uint64]*member[F]{},
	}
}

// Consumers returns how many consumers there are, counting those that may yet reconnect.
func (p *Producer[F]) Consumers() int { return p.present }

// Held returns how many frames are waiting for credit, or on their way.
func (p *Producer[F]) Held() int { return p.held }

func (p *Producer[F]) noteDrop(f *frame[F], m *member[F], cause Cause) {
	if p.OnDrop != nil {
		p.OnDrop(&f.descriptor, m.id, cause)
	}
}

// Idle reports whether every consumer is gone, and every connection fenced.
func (p *Producer[F]) Idle() bool { return p.present == 0 && len(p.connections) == 0 }

// Offer gives a frame to every subscription. It is released when all are done with it.
func (p *Producer[F]) Offer(handle F, d *Descriptor) {
	var f *frame[F]
	if n := len(p.spare); n > 0 {
		f, p.spare = p.spare[n-1], p.spare[:n-1]
	} else {
		f = new(frame[F])
	}
	f.handle, f.descriptor, f.refs = handle, *d, 1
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

// dispatch hands a lossless group's waiting frames to members with credit, in turn.
func (p *Producer[F]) dispatch(g *group[F]) {
	for passed := 0; g.waiting.Len() > 0 && passed < len(g.members); {
		if m := g.next(); m.hasCredit() {
			p.assign(m, g.waiting.Pop())
			passed = 0
		} else {
			passed++
		}
	}
}

func (g *group[F]) next() *member[F] {
	if g.turn++; g.turn >= len(g.members) {
		g.turn = 0
	}
	return g.members[g.turn]
}

func (p *Producer[F]) assign(m *member[F], f *frame[F]) {
	m.queue.Push(f)
	p.wake(m)
}

func (p *Producer[F]) wake(m *member[F]) {
	if !m.awake && m.sendable() {
		m.awake = true
		p.host.Wake(m.connection)
	}
}

func (p *Producer[F]) unref(f *frame[F], lossy bool) {
	if lossy {
		if f.lossyRefs--; f.lossyRefs == 0 {
			p.pinned--
		}
	}
	if f.refs--; f.refs == 0 {
		p.host.Release(f.handle)
		p.held--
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
	for ; limit > 0 && m.sendable(); limit-- {
		f := *m.queue.At(int(m.taken - m.first))
		f.descriptor.Transfer, f.descriptor.Dropped = m.taken, m.dropped
		m.taken++
		each(f.handle, int(m.grants.Pop()), &f.descriptor)
	}
}

// Sent says that the connection's link has finished reading its next n transfers.
func (p *Producer[F]) Sent(connection uint64, n int) {
	if m := p.connections[connection]; m != nil {
		m.sent += uint64(n)
		p.retire(m)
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

// End says that no more frames will be offered. Each consumer gets END after its last frame, and
// the stream is over when Idle says so.
func (p *Producer[F]) End(now time.Duration, ending Ending, reason string) {
	p.ending, p.reason = ending, []byte(reason)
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
	p.forgiveDeafness(now)
	for _, m := range p.inOrder() {
		if now-m.heard >= p.grace {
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

// forgiveDeafness does not hold it against the consumers that the producer was not running. Ticks
// are at most a heartbeat apart, so a much longer gap shows that.
func (p *Producer[F]) forgiveDeafness(now time.Duration) {
	if deaf := now - p.ticked - 2*Heartbeat; deaf > 0 {
		for _, m := range p.joined {
			m.heard = min(m.heard+deaf, now)
		}
	}
	p.ticked = now
}

// tell sends a member its status if that is due, and schedules the next.
func (p *Producer[F]) tell(now time.Duration, m *member[F]) {
	if m.link != up {
		return
	}
	s := status{echo: m.echo, dropped: m.dropped, share: uint32(p.slots / max(len(m.group.members), 1))}
	if m.leaving {
		s.ending = Finished
	} else if p.ending != Running && m.group.waiting.Len() == 0 {
		s.ending, s.reason = p.ending, p.reason
	}
	if s.ending != Running {
		s.transfers = m.assigned()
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

// Accounts returns every present consumer's account, and those of the last MaxMembers that have
// gone, in the order of joining.
func (p *Producer[F]) Accounts() []Account {
	accounts := make([]Account, 0, len(p.joined))
	for _, m := range p.joined {
		accounts = append(accounts, m.account())
	}
	return accounts
}
