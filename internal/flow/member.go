package flow

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/penstock-go/penstock/internal/base/fifo"
)

type linkState int

const (
	down    linkState = iota
	up                // frames may be sent
	closing           // the link may still be reading frames
)

// A member is the producer's state for one consumer. A transfer is one frame sent to it. Transfers are numbered from 0, across
// all of its connections:
//
//	first ≤ sent ≤ taken ≤ assigned(),  received ≤ taken
type member[F any] struct {
	id           uint64
	owner        uint64 // as in its Request
	group        *group[F]
	outcome      Outcome
	slots        int
	lastHeard    time.Duration
	lastProgress time.Duration // when it was last admitted, or confirmed a frame
	replaced     bool          // another owner has taken its place
	stalled      bool          // as of the last Tick

	queue           fifo.Queue[*frame[F]] // the transfers from first on
	first           uint64                // the oldest transfer whose frame is still held
	sent            uint64                // transfers that the link has finished reading
	taken           uint64                // transfers that Take has given to the link
	received        uint64                // transfers that the consumer has confirmed
	leaving, failed bool                  // the flags of its newest credit
	leftAt          time.Duration
	serial          uint64 // of its newest credit, across all connections

	dispatched       uint64 // frames that its group has assigned to it
	dropped          Drops  // of the dispatched frames
	groupDropsAtJoin Drops
	missedByGroup    uint64 // frames that its group missed because this member was evicted or failed
	groupEmptied     int    // its group's timesEmptied, just before this member was removed
	summary          Summary
	started          bool   // its group has counted a frame that is not Dependent, since it joined
	leadIn           uint64 // see noteStart

	connection uint64
	ring       uint32 // the producer's ring that the connection reads from
	link       linkState
	grants     fifo.Queue[uint16] // the consumer's slots for the transfers from taken on
	echo       uint64             // the serial of the newest credit that came by NATS
	statusDue  time.Duration
	awake      bool // Wake has been called, and Take has not yet run out of transfers
	endSent    bool // on this connection
	loans      loans[F]
	limit      uint64 // on assigned()
	paused     bool   // this connection takes no more transfers: see handover.go
}

func (m *member[F]) lossy() bool      { return m.group.policy != Lossless }
func (m *member[F]) assigned() uint64 { return m.first + uint64(m.queue.Len()) }
func (m *member[F]) granted() uint64  { return m.taken + uint64(m.grants.Len()) }
func (m *member[F]) hasCredit(ring uint32) bool {
	return m.link == up && m.ring == ring && m.assigned() < min(m.granted(), m.limit)
}
func (m *member[F]) sendable() bool {
	return m.link == up && m.taken < m.assigned() && m.grants.Len() > 0 && !m.paused
}

// Message handles a message from a connection's link. After an error, the connection is closing.
func (p *Producer[F]) Message(now time.Duration, connection uint64, message []byte) error {
	m := p.connections[connection]
	if m == nil || m.link != up {
		return nil
	}
	m.lastHeard = now
	if len(message) > 0 && message[0] != typeCredit {
		return nil
	}
	return p.Posted(now, connection, message)
}

// NeedsCredit reports whether a credit from the connection could release a frame, or let one be sent. Otherwise a credit can
// stay in the link's mailbox until the next Offer. Only Offer and Admit make it true.
func (p *Producer[F]) NeedsCredit(connection uint64) bool {
	m := p.connections[connection]
	if m == nil || m.link != up {
		return false
	}
	if m.group.waiting.Len() > 0 || m.assigned() > m.granted() {
		return true
	}
	if m.loans.byToken != nil {
		return m.holding() > 0
	}
	return !m.lossy() && m.assigned() > m.received
}

// Posted handles a credit from a link's mailbox. It may have waited there, so it does not show that the consumer is alive.
// After an error, the connection is closing.
func (p *Producer[F]) Posted(now time.Duration, connection uint64, message []byte) error {
	m := p.connections[connection]
	if m == nil || m.link != up {
		return nil
	}
	var c credit
	err := c.decode(message)
	if err == nil && c.connection != connection {
		err = fmt.Errorf("%w: a credit for connection %x came on %x", ErrProtocol, c.connection, connection)
	}
	if err == nil {
		err = p.applyCredit(now, m, &c)
	}
	if err != nil {
		p.Broken(connection)
	}
	return err
}

// Credit handles a credit from NATS, and returns the connection that it names. NATS may have delayed the credit, so it does not
// show that the consumer is alive. After an error, that connection is closing.
func (p *Producer[F]) Credit(now time.Duration, message []byte) (connection uint64, err error) {
	var c credit
	if err := c.decode(message); err != nil {
		return 0, err
	}
	m := p.connections[c.connection]
	if m == nil && c.flags&flagDone != 0 { // the link's closing may overtake the acknowledgement of END
		if i := slices.IndexFunc(p.joined, func(m *member[F]) bool { return m.connection == c.connection }); i >= 0 {
			m = p.joined[i]
		}
	}
	if m == nil || m.outcome != Streaming {
		return c.connection, nil
	}
	m.echo = max(m.echo, c.serial)
	if due := nextMultiple(now, echoDelay); due < m.statusDue {
		m.statusDue = due
		p.host.Schedule(due)
	}
	if err = p.applyCredit(now, m, &c); err != nil {
		p.Broken(c.connection)
	}
	return c.connection, err
}

// applyCredit updates a member from a credit. Grants form an append-only log, and each credit repeats all the unused ones, so
// only those beyond the known end of the log are new.
func (p *Producer[F]) applyCredit(now time.Duration, m *member[F], c *credit) error {
	if c.serial <= m.serial {
		return nil
	}
	if err := cmp.Or(m.checkReceived(c.received), c.checkGrants(m.slots)); err != nil {
		return err
	}
	if c.received > m.received {
		m.lastProgress = now
	}
	m.serial, m.received, m.summary = c.serial, c.received, c.summary
	grant := c.received
	for runs := c.runs; len(runs) > 0 && m.link == up; runs = runs[runSize:] {
		slot, n := uint64(le.Uint16(runs)), uint64(le.Uint16(runs[2:]))
		for i := m.granted() - grant; i < n; i++ {
			m.grants.Push(uint16(slot + i))
			if m.loans.count > 0 {
				p.takeBack(&m.loans, int(slot+i))
				m.loans.returnedAt = now
			}
		}
		grant += n
	}
	p.releaseSent(m)

	m.failed = c.flags&flagFailed != 0
	if c.flags&flagLeave != 0 && !m.leaving {
		p.leave(now, m)
	}
	if c.flags&flagFull != 0 {
		p.breakChain(m)
	}
	if c.flags&flagDone == 0 {
		p.dispatch(m.group)
		p.wake(m)
		return nil
	}
	if !m.endSent || m.received != m.assigned() {
		return fmt.Errorf("%w: the consumer finished before END", ErrProtocol)
	}
	m.summary.Released = m.received
	if m.failed {
		p.remove(m, ConsumerFailed)
	} else {
		p.remove(m, Ended)
	}
	return nil
}

func (m *member[F]) checkReceived(n uint64) error {
	if n < m.received || n > m.taken {
		return fmt.Errorf("%w: the consumer reports %d frames received, but had confirmed %d of %d sent", ErrProtocol, n, m.received, m.taken)
	}
	return nil
}

// Broken tells the producer that a connection's link has failed. The consumer has the grace period to reconnect.
func (p *Producer[F]) Broken(connection uint64) {
	if m := p.connections[connection]; m != nil && m.link == up {
		m.link = closing
		p.host.Disconnect(connection)
	}
}

// Fenced tells the producer that a link is closed, and will read no more frames.
func (p *Producer[F]) Fenced(connection uint64) {
	m := p.connections[connection]
	if m == nil {
		return
	}
	delete(p.connections, connection)
	p.strand(m)
	m.link, m.sent, m.grants = down, m.taken, fifo.Queue[uint16]{}
	p.releaseSent(m)
	if m.outcome != Streaming {
		p.releaseAll(m, Unsent)
	} else if m.lossy() {
		lost := m.assigned() > m.taken
		p.releaseAll(m, LinkDown)
		if lost {
			p.breakChain(m)
		}
	}
}

// releaseAll releases the frames of a member that has no link. Frames that never reached the link are dropped. Whether the
// others arrived is known only if the consumer reconnects and reports its count.
func (p *Producer[F]) releaseAll(m *member[F], cause Cause) {
	m.dropped[cause] += m.assigned() - m.taken
	for n := m.taken; n < m.assigned(); n++ {
		p.host.Dropped(&(*m.queue.At(int(n - m.first))).descriptor, m.id, cause)
	}
	p.releaseUpTo(m, m.assigned())
	m.first = m.taken
}

// remove ends a member's subscription, and closes its link. The member is remembered, for its account and in case it returns.
func (p *Producer[F]) remove(m *member[F], outcome Outcome) {
	m.outcome, m.groupEmptied = outcome, m.group.timesEmptied
	p.leaveGroup(m, outcome != Ended)
	p.breakChain(m)
	p.countPresent(m, -1)
	if m.link == down {
		p.releaseAll(m, Unsent)
	} else {
		p.Broken(m.connection)
	}
	if p.departed = append(p.departed, m); len(p.departed) > MaxMembers {
		p.forget(p.departed[0])
	}
	p.mayHaveDrained()
	p.host.Gone(m.account())
}

// forget discards a departed member, and keeps its counts in the totals.
func (p *Producer[F]) forget(m *member[F]) {
	c := m.counts()
	m.group.forgotten.Add(&c)
	p.missing += p.lostWith(m)
	p.departed, p.joined = without(p.departed, m), without(p.joined, m)
	delete(p.members, m.id)
}
