package flow

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/penstock-go/penstock/internal/fifo"
)

// The reasons for which Admit refuses a consumer, besides ErrProtocol and mistakes in its request.
var (
	// ErrFencing says to ask again when the consumer's old connection has been fenced.
	ErrFencing = errors.New("the previous connection is still closing")
	// ErrEnding refuses a newcomer to a stream that has no more frames.
	ErrEnding = errors.New("the stream is ending")
	// ErrEvicted refuses to resume a subscription whose frames have been given up.
	ErrEvicted = errors.New("the producer has evicted this consumer, and has gone on without it")
)

// An Outcome says where a consumer stands.
type Outcome string

// The outcomes.
const (
	Streaming Outcome = "streaming"
	Ended     Outcome = "ended" // it had END, and every frame before it
	Evicted   Outcome = "evicted"
)

// An Account is what became of the frames that were one consumer's.
type Account struct {
	Member      uint64
	Group       string
	Policy      Policy
	Outcome     Outcome
	Received    uint64
	Dropped     Drops
	Unconfirmed uint64 // sent to a consumer that was evicted before it answered
	UnderWay    uint64 // neither received nor given up, yet
	Summary     Summary
}

type linkState int

const (
	down    linkState = iota
	up                // frames may flow
	closing           // the link may still be reading frames
)

// A member is one consumer. Its transfers are numbered from 0 over all its connections:
//
//	first ≤ sent ≤ taken ≤ assigned(),  received ≤ taken
type member[F any] struct {
	id      uint64
	group   *group[F]
	outcome Outcome
	slots   int
	heard   time.Duration

	queue    fifo.Queue[*frame[F]] // the transfers from first on
	first    uint64
	sent     uint64
	taken    uint64
	received uint64
	dropped  Drops
	summary  Summary
	leaving  bool
	missed   uint64 // while evicted: the producer's count of offers at that moment

	connection uint64
	link       linkState
	grants     fifo.Queue[uint16] // the slots for the transfers from taken on
	serial     uint64
	echo       uint64
	statusDue  time.Duration
	awake      bool
	ended      bool // END has gone out on this connection
}

func (m *member[F]) lossy() bool      { return m.group.policy != Lossless }
func (m *member[F]) assigned() uint64 { return m.first + uint64(m.queue.Len()) }
func (m *member[F]) granted() uint64  { return m.taken + uint64(m.grants.Len()) }
func (m *member[F]) hasCredit() bool  { return m.link == up && m.assigned() < m.granted() }
func (m *member[F]) sendable() bool {
	return m.link == up && m.taken < m.assigned() && m.grants.Len() > 0
}

func (m *member[F]) account() Account {
	a := Account{
		Member: m.id, Group: m.group.name, Policy: m.group.policy, Outcome: m.outcome,
		Received: m.received, Dropped: m.dropped, Summary: m.summary, UnderWay: m.assigned() - m.received,
	}
	if m.outcome == Evicted {
		a.Unconfirmed, a.UnderWay = m.taken-m.received, 0
		a.Dropped[Unsent] += m.assigned() - m.taken // still queued only until the link is fenced
	}
	return a
}

// A Request asks for a consumer to be given frames over a connection that has been probed.
type Request struct {
	Member uint64 // chosen by the consumer, and kept over reconnections
	Resume bool   // the consumer has been admitted before
	Policy Policy
	Group  string
	Slots  int
	Credit []byte // the connection's first
}

// Admit adds a consumer, or resumes one on a new connection. The consumer must have fenced its end of
// the old one, so that the count in its credit is final.
func (p *Producer[F]) Admit(now time.Duration, connection uint64, r Request) error {
	var c credit
	if err := c.decode(r.Credit); err != nil {
		return err
	}
	m := p.members[r.Member]
	switch {
	case c.connection != connection || p.connections[connection] != nil:
		return fmt.Errorf("%w: connection %x is not this consumer's to name", ErrProtocol, connection)
	case r.Slots < 1 || r.Slots > MaxSlots:
		return fmt.Errorf("a ring of %d slots: the depth must be from 1 to %d", r.Slots, MaxSlots)
	case m == nil && (r.Resume || c.received > 0):
		return ErrEvicted
	case m == nil:
		g, err := p.groupFor(r.Group, r.Policy)
		if err != nil {
			return err
		}
		m = &member[F]{id: r.Member, group: g}
		p.members[m.id], p.joined = m, append(p.joined, m)
		p.enter(m)
	default:
		if err := p.resume(m, c.received); err != nil {
			return err
		}
	}
	m.slots, m.heard, m.statusDue = r.Slots, now, now
	m.connection, m.link, m.serial, m.echo, m.awake, m.ended = connection, up, 0, c.serial, false, false
	p.connections[connection] = m
	p.host.Schedule(now)
	if err := p.merge(now, m, &c); err != nil {
		p.Broken(connection)
		return err
	}
	return nil
}

// groupFor finds or makes the group for a consumer that is about to enter.
func (p *Producer[F]) groupFor(name string, policy Policy) (*group[F], error) {
	switch {
	case p.ending != Running:
		return nil, ErrEnding
	case policy != Lossless && policy != Drop && policy != Latest:
		return nil, fmt.Errorf("the policy %.32q is not one of lossless, drop and latest", policy)
	case policy != Lossless && p.slots < 2:
		return nil, fmt.Errorf("the %s policy needs a producer with at least 2 slots, and this one has 1", policy)
	case p.present >= MaxMembers:
		return nil, fmt.Errorf("the stream already has %d consumers, which is the limit", MaxMembers)
	}
	for _, g := range p.groups {
		if name == "" || g.name != name {
			continue
		}
		if g.policy != policy {
			return nil, fmt.Errorf("group %s has the %s policy, not %s: its members must agree", name, g.policy, policy)
		}
		return g, nil
	}
	return &group[F]{name: name, policy: policy}, nil
}

func (p *Producer[F]) resume(m *member[F], received uint64) error {
	switch {
	case received < m.received || received > m.taken:
		return fmt.Errorf("%w: it has received %d frames, but had confirmed %d of %d", ErrProtocol, received, m.received, m.taken)
	case m.link != down:
		p.Broken(m.connection)
		return ErrFencing
	case m.outcome == Ended, m.outcome == Evicted && !m.lossy() && m.group.name == "":
		return ErrEvicted
	case m.outcome == Evicted:
		if err := p.readmit(m); err != nil {
			return err
		}
	}
	m.received = received
	if m.first <= received { // the rest are still here, to be sent again
		p.releaseUpTo(m, received)
	} else {
		m.dropped[LinkDown] += m.first - received
		m.first = received
	}
	m.sent, m.taken = received, received
	return nil
}

// readmit takes back an evicted consumer that was promised no particular frame.
func (p *Producer[F]) readmit(m *member[F]) error {
	if p.ending == Running {
		g, err := p.groupFor(m.group.name, m.group.policy)
		if err != nil {
			return err
		}
		m.group = g
	} else {
		m.group = &group[F]{name: m.group.name, policy: m.group.policy} // only to hear END
	}
	if m.group.name == "" && !m.leaving {
		m.dropped[LinkDown] += p.offered - m.missed
	}
	p.past = slices.DeleteFunc(p.past, func(other *member[F]) bool { return other == m })
	p.enter(m)
	return nil
}

func (p *Producer[F]) enter(m *member[F]) {
	m.outcome = Streaming
	p.present++
	if m.lossy() {
		p.lossy++
	}
	if g := m.group; !m.leaving {
		if g.members = append(g.members, m); len(g.members) == 1 {
			p.groups = append(p.groups, g)
		}
	}
}

// withdraw takes a member out of its group, and returns how many frames were waiting if it was the last.
func (p *Producer[F]) withdraw(m *member[F]) (unsent uint64) {
	g := m.group
	i := slices.Index(g.members, m)
	if i < 0 {
		return 0
	}
	if g.members = slices.Delete(g.members, i, i+1); len(g.members) > 0 {
		return 0
	}
	for ; g.waiting.Len() > 0; unsent++ {
		p.unref(g.waiting.Pop(), false)
	}
	p.groups = slices.DeleteFunc(p.groups, func(other *group[F]) bool { return other == g })
	return unsent
}

// Message takes a message that came on a connection's link. After an error the connection is closing.
func (p *Producer[F]) Message(now time.Duration, connection uint64, message []byte) error {
	m := p.connections[connection]
	if m == nil || m.link != up {
		return nil
	}
	m.heard = now
	if len(message) > 0 && message[0] != typeCredit {
		return nil
	}
	var c credit
	err := c.decode(message)
	if err == nil && c.connection != connection {
		err = fmt.Errorf("%w: a credit for connection %x came on %x", ErrProtocol, c.connection, connection)
	}
	if err == nil {
		err = p.merge(now, m, &c)
	}
	if err != nil {
		p.Broken(connection)
	}
	return err
}

// Credit takes a message that came by NATS, and returns the connection that it named. It is no sign
// of life, as it may be old. After an error that connection, if there is one, is closing.
func (p *Producer[F]) Credit(now time.Duration, message []byte) (connection uint64, err error) {
	var c credit
	if err := c.decode(message); err != nil {
		return 0, err
	}
	m := p.connections[c.connection]
	if m == nil && c.flags&flagDone != 0 { // the link, closed just after, may have been quicker
		if i := slices.IndexFunc(p.joined, func(m *member[F]) bool { return m.connection == c.connection }); i >= 0 {
			m = p.joined[i]
		}
	}
	if m == nil || m.outcome != Streaming {
		return c.connection, nil
	}
	m.echo = max(m.echo, c.serial)
	if due := now + echoDelay; due < m.statusDue {
		m.statusDue = due
		p.host.Schedule(due)
	}
	if err = p.merge(now, m, &c); err != nil {
		p.Broken(c.connection)
	}
	return c.connection, err
}

// merge applies a credit. The grants form a log, of which each credit repeats the open part: only
// those beyond the end of what is known are new.
func (p *Producer[F]) merge(now time.Duration, m *member[F], c *credit) error {
	if c.serial <= m.serial {
		return nil
	}
	if c.received < m.received || c.received > m.taken {
		return fmt.Errorf("%w: it has received %d frames, but had confirmed %d of %d", ErrProtocol, c.received, m.received, m.taken)
	}
	m.serial, m.received, m.summary = c.serial, c.received, c.summary
	grant := c.received
	for runs := c.runs; len(runs) > 0 && m.link == up; runs = runs[runSize:] {
		slot, n := uint64(le.Uint16(runs)), uint64(le.Uint16(runs[2:]))
		if slot+n > uint64(m.slots) || grant+n-c.received > uint64(m.slots) {
			return fmt.Errorf("%w: it granted more than its ring of %d slots", ErrProtocol, m.slots)
		}
		for i := m.granted() - grant; i < n; i++ {
			m.grants.Push(uint16(slot + i))
		}
		grant += n
	}
	p.retire(m)

	if c.flags&flagLeave != 0 && !m.leaving {
		m.leaving = true
		p.withdraw(m) // a subscription that leaves ends with the last frame that it had credit for
		p.host.Schedule(now)
	}
	if c.flags&flagDone != 0 {
		if !m.ended || m.received != m.assigned() {
			return fmt.Errorf("%w: it finished before END", ErrProtocol)
		}
		p.dismiss(m, Ended)
		return nil
	}
	g := m.group
	backlog := g.waiting.Len() > 0
	p.dispatch(g)
	p.wake(m)
	if p.ending != Running && backlog && g.waiting.Len() == 0 {
		p.host.Schedule(now) // END is due
	}
	return nil
}

// Broken says that a connection's link has failed. Its consumer has the grace period to come back.
func (p *Producer[F]) Broken(connection uint64) {
	if m := p.connections[connection]; m != nil && m.link == up {
		m.link = closing
		p.host.Disconnect(connection)
	}
}

// Fenced says that a link is closed, and reads no frame any more.
func (p *Producer[F]) Fenced(connection uint64) {
	m := p.connections[connection]
	if m == nil {
		return
	}
	delete(p.connections, connection)
	m.link, m.sent = down, m.taken
	for m.grants.Len() > 0 {
		m.grants.Pop()
	}
	p.retire(m)
	if m.outcome != Streaming {
		p.giveUp(m, Unsent)
	} else if m.lossy() {
		p.giveUp(m, LinkDown)
	}
}

// giveUp releases all the frames of a member that has no link. Those never taken are dropped. The
// fate of the rest is known only if the consumer comes back with its count.
func (p *Producer[F]) giveUp(m *member[F], cause Cause) {
	m.dropped[cause] += m.assigned() - m.taken
	p.releaseUpTo(m, m.assigned())
	m.first = m.taken
}

func (p *Producer[F]) dismiss(m *member[F], outcome Outcome) {
	m.dropped[Unsent] += p.withdraw(m)
	m.outcome, m.missed = outcome, p.offered
	p.present--
	if m.lossy() {
		p.lossy--
	}
	if m.link == down {
		p.giveUp(m, Unsent)
	} else {
		p.Broken(m.connection)
	}
	if p.past = append(p.past, m); len(p.past) > MaxMembers {
		oldest := p.past[0]
		p.past = slices.Delete(p.past, 0, 1)
		p.joined = slices.DeleteFunc(p.joined, func(other *member[F]) bool { return other == oldest })
		delete(p.members, oldest.id)
	}
	p.host.Gone(m.account())
}
