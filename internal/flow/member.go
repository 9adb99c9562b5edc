package flow

import (
	"fmt"
	"slices"
	"time"

	"github.com/penstock-go/penstock/internal/base/fifo"
)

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
	id         uint64
	group      *group[F]
	outcome    Outcome
	slots      int
	heard      time.Duration
	progressed time.Duration // when it was last admitted, or confirmed a frame
	stalled    bool          // as of the last Tick

	queue    fifo.Queue[*frame[F]] // the transfers from first on
	first    uint64
	sent     uint64
	taken    uint64
	received uint64
	leaving  bool
	failed   bool
	serial   uint64 // of the newest credit, over all connections

	handed      uint64 // frames that its group has given it
	dropped     Drops  // of those
	groupBefore Drops  // its group's, when it joined
	forfeited   uint64 // frames that its group missed because it was lost
	emptyings   int    // its group's, before it was evicted
	summary     Summary

	connection uint64
	ring       uint32 // the producer's, from which the connection reads
	link       linkState
	grants     fifo.Queue[uint16] // the slots for the transfers from taken on
	echo       uint64
	statusDue  time.Duration
	awake      bool
	ended      bool // END has gone out on this connection
}

func (m *member[F]) lossy() bool      { return m.group.policy != Lossless }
func (m *member[F]) assigned() uint64 { return m.first + uint64(m.queue.Len()) }
func (m *member[F]) granted() uint64  { return m.taken + uint64(m.grants.Len()) }
func (m *member[F]) hasCredit(ring uint32) bool {
	return m.link == up && m.ring == ring && m.assigned() < m.granted()
}
func (m *member[F]) sendable() bool {
	return m.link == up && m.taken < m.assigned() && m.grants.Len() > 0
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
	if due := nextBeat(now, echoDelay); due < m.statusDue {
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
	if err := c.fits(m.slots); err != nil {
		return err
	}
	if c.received > m.received {
		m.progressed = now
	}
	m.serial, m.received, m.summary = c.serial, c.received, c.summary
	grant := c.received
	for runs := c.runs; len(runs) > 0 && m.link == up; runs = runs[runSize:] {
		slot, n := uint64(le.Uint16(runs)), uint64(le.Uint16(runs[2:]))
		for i := m.granted() - grant; i < n; i++ {
			m.grants.Push(uint16(slot + i))
		}
		grant += n
	}
	p.retire(m)

	m.failed = c.flags&flagFailed != 0
	if c.flags&flagLeave != 0 && !m.leaving {
		m.leaving = true
		p.withdraw(m, m.failed)
		p.host.Schedule(now)
	}
	if c.flags&flagDone == 0 {
		p.dispatch(m.group)
		p.wake(m)
		return nil
	}
	if !m.ended || m.received != m.assigned() {
		return fmt.Errorf("%w: it finished before END", ErrProtocol)
	}
	if m.summary.Released = m.received; m.failed {
		p.dismiss(m, ConsumerFailed)
	} else {
		p.dismiss(m, Ended)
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
	for n := m.taken; n < m.assigned(); n++ {
		p.noteDrop(*m.queue.At(int(n - m.first)), m, cause)
	}
	p.releaseUpTo(m, m.assigned())
	m.first = m.taken
}

func (p *Producer[F]) dismiss(m *member[F], outcome Outcome) {
	g := m.group
	m.outcome, m.emptyings = outcome, g.emptyings
	for outcome == Evicted && len(g.members) == 1 && g.members[0] == m && g.waiting.Len() > 0 {
		p.dropWaiting(g, Unsent)
		m.forfeited++
	}
	p.withdraw(m, outcome != Ended)
	p.countPresent(m, -1)
	if m.link == down {
		p.giveUp(m, Unsent)
	} else {
		p.Broken(m.connection)
	}
	if p.past = append(p.past, m); len(p.past) > MaxMembers {
		p.forget(p.past[0])
	}
	p.mayHaveDrained()
	p.host.Gone(m.account())
}

// forget keeps only a past member's share of the totals.
func (p *Producer[F]) forget(m *member[F]) {
	c := m.counts()
	m.group.former.Add(&c)
	p.formerMissing += p.missingWith(m)
	same := func(other *member[F]) bool { return other == m }
	p.past, p.joined = slices.DeleteFunc(p.past, same), slices.DeleteFunc(p.joined, same)
	delete(p.members, m.id)
}
