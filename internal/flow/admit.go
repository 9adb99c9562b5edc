package flow

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"
)

// Admit's errors, besides ErrEvicted, ErrOwned, ErrProtocol and those for an invalid request.
var (
	// ErrFencing asks the caller to retry after the next call of Fenced. The connection that is closing is the consumer's old
	// one, or one that holds slots which the consumer needs. If the old one is paused, retry after its next Sent too.
	ErrFencing = errors.New("an earlier connection is still closing")
	// ErrEnding means that the stream has no more frames for a new consumer.
	ErrEnding = errors.New("the stream is ending")
	errStale  = errors.New("the consumer has made a newer connection since this request")
)

// A Request asks the producer to send frames over a connection that has been probed.
type Request struct {
	Member  uint64 // chosen by the consumer, and kept when it reconnects
	Resume  bool   // the consumer knows that it has been admitted before
	Follow  bool   // after an eviction, a lossless consumer accepts a gap instead of being refused
	Policy  Policy
	Group   string
	Preview bool   // the consumer only samples the stream, and is not counted by Consumers
	Ring    uint32 // the number of the producer's ring that the connection reads from
	Slots   int    // in the consumer's ring
	Credit  []byte // the connection's first credit

	// Owner identifies a process that takes the stream whole for its group, in place of the owner Replaces, or of none.
	Owner, Replaces uint64

	// Borrows says that the consumer reads the producer's slots in place: see loans.go. It cannot then stop the frames by
	// keeping its grants, so it may give a Limit on its transfers, over all its connections.
	Borrows bool
	Limit   uint64
}

// Admit adds a consumer, or resumes one on a new connection. The consumer must have fenced its end of the old connection, or
// paused and drained it, so that the received count in its credit is final. After an error, the caller still owns the new
// connection and must close it.
func (p *Producer[F]) Admit(now time.Duration, connection uint64, r Request) error {
	var c credit
	if err := c.decode(r.Credit); err != nil {
		return err
	}
	switch {
	case c.connection != connection || p.connections[connection] != nil || p.stranded[connection] != nil:
		return fmt.Errorf("%w: connection id %x is in use, or differs from the credit's", ErrProtocol, connection)
	case c.flags&flagDone != 0:
		return fmt.Errorf("%w: the consumer finished before it was admitted", ErrProtocol)
	case r.Slots < 1 || r.Slots > MaxSlots:
		return fmt.Errorf("a ring of %d slots: the depth must be from 1 to %d", r.Slots, MaxSlots)
	}
	err := c.checkGrants(r.Slots)
	if err != nil {
		return err
	}
	m := p.members[r.Member]
	switch {
	case m != nil:
		err = p.resume(now, m, &r, &c)
	case r.Resume || c.received > 0:
		err = ErrEvicted
	default:
		m, err = p.add(now, &r)
	}
	if err != nil {
		return err
	}
	m.ring, m.slots, m.lastHeard, m.lastProgress, m.stalled, m.statusDue = r.Ring, r.Slots, now, now, false, now
	m.loans, m.limit = newLoans[F](now, &r, m.lossy()), cmp.Or(r.Limit, math.MaxUint64)
	m.connection, m.link, m.echo, m.awake, m.endSent, m.paused = connection, up, c.serial, false, false, false
	p.connections[connection] = m
	p.host.Schedule(now)
	if p.awaitingMover {
		p.mayHaveDrained()
	}
	return p.applyCredit(now, m, &c) // cannot fail: the credit was checked above
}

func (p *Producer[F]) add(now time.Duration, r *Request) (*member[F], error) {
	switch {
	case p.ending != Running && !slices.ContainsFunc(p.groups, func(g *group[F]) bool { return g.hasBacklogFor(r) }):
		return nil, ErrEnding
	case r.Policy != Lossless && r.Policy != Drop && r.Policy != Latest:
		return nil, fmt.Errorf("the policy %.32q is not one of lossless, drop and latest", r.Policy)
	case r.Policy != Lossless && p.slots < 2:
		return nil, fmt.Errorf("the %s policy needs a producer with at least 2 slots, and this one has 1", r.Policy)
	case r.Preview && (r.Policy == Lossless || r.Group != ""):
		return nil, errors.New("a preview must be lossy, and in no group")
	case r.Owner != 0 && r.Group == "":
		return nil, errors.New("an owner must be in a group")
	case len(r.Group) > MaxGroup:
		return nil, fmt.Errorf("the group name is %d bytes long: the limit is %d", len(r.Group), MaxGroup)
	}
	g, err := p.makeRoom(now, r.Group, r.Policy)
	if err != nil {
		return nil, err
	}
	replaced, err := p.replacedBy(now, g, r)
	if err != nil {
		return nil, err
	}
	m := &member[F]{id: r.Member, owner: r.Owner, group: g}
	p.members[m.id], p.joined = m, append(p.joined, m)
	g.preview = r.Preview
	p.activate(m, g.lostMember != nil)
	m.groupDropsAtJoin = g.dropped
	if replaced != nil {
		p.retire(now, replaced)
	}
	return m, nil
}

// hasBacklogFor reports whether the requesting consumer could take the group's waiting frames.
func (g *group[F]) hasBacklogFor(r *Request) bool {
	return r.Group != "" && g.name == r.Group && g.policy == Lossless && g.waiting.Len() > 0
}

// makeRoom checks that one more member fits, reclaims its share of the slots, and finds or creates its group. An empty group is
// kept, because its members may return, but a group with another policy may then use its name.
func (p *Producer[F]) makeRoom(now time.Duration, name string, policy Policy) (*group[F], error) {
	if p.present >= MaxMembers {
		return nil, fmt.Errorf("the stream already has %d consumers, which is the limit", MaxMembers)
	}
	found := &group[F]{name: name, policy: policy}
	for _, m := range p.joined {
		switch g := m.group; {
		case name == "" || g.name != name:
		case g.policy == policy:
			found = g
		case len(g.members) > 0:
			return nil, fmt.Errorf("group %q has the %s policy, not %s: its members must agree", name, g.policy, policy)
		}
	}
	return found, p.reclaimShare(now, policy)
}

// resume prepares a known member to continue from the received count in its credit.
func (p *Producer[F]) resume(now time.Duration, m *member[F], r *Request, c *credit) error {
	received := c.received
	switch err := m.checkReceived(received); {
	case c.serial <= m.serial || r.Ring < m.ring: // a newer request arrived first, so this count may be out of date
		return errStale
	case err != nil:
		return err
	case m.outcome == Ended, m.outcome == ConsumerFailed, m.outcome == Evicted && !m.mayRejoin(r):
		return ErrEvicted
	case m.canHandOver(received):
		if err := p.handOver(m); err != nil {
			return err
		}
	case m.link != down:
		m.lastHeard = now // do not evict a consumer that is waiting to retry
		p.Broken(m.connection)
		return ErrFencing
	case m.outcome == Evicted:
		if err := p.readmit(now, m); err != nil {
			return err
		}
	}
	m.received = received
	if m.first <= received { // the frames that it lacks are still queued, and will be resent
		p.releaseUpTo(m, received)
	} else {
		m.dropped[LinkDown] += m.first - received
		m.first = received
		p.breakChain(m)
	}
	m.sent, m.taken = received, received
	return nil
}

// activate marks a member as present, and adds it to its group unless it is leaving. See catchUp for countMissed.
func (p *Producer[F]) activate(m *member[F], countMissed bool) {
	m.outcome = Streaming
	p.countPresent(m, 1)
	g := m.group
	if m.leaving {
		return
	}
	g.starting = true
	if g.members = append(g.members, m); len(g.members) == 1 {
		p.catchUp(g, countMissed)
		p.groups, g.lostMember = append(p.groups, g), nil
	}
}

func (p *Producer[F]) countPresent(m *member[F], n int) {
	p.present += n
	if m.lossy() {
		p.lossy += n
	}
	if m.group.preview {
		p.previews += n
	}
}

// leaveGroup takes a member out of its group. If the group is then empty, its waiting frames are released without being
// counted. lost says that the member did not leave on purpose.
func (p *Producer[F]) leaveGroup(m *member[F], lost bool) {
	g := m.group
	wasLast := len(g.members) == 1 && g.members[0] == m
	g.members = without(g.members, m)
	if !wasLast {
		return
	}
	for g.waiting.Len() > 0 {
		p.unref(g.waiting.Pop(), m.lossy())
	}
	p.setHolder(g, nil)
	g.timesEmptied++
	if lost || m.owner != 0 { // the frames that pass before the next owner joins are the group's loss
		g.lostMember = m
	}
	p.groups = without(p.groups, g)
}
