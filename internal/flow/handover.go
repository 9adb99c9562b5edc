package flow

import "fmt"

// A handover moves a member to another connection between two frames, while the old one still works. The consumer asks the
// producer to Pause, waits for the frames in flight, and sends its Request on the new connection. Meanwhile the member keeps its
// credit, so its frames wait as they would for a busy link, and none is lost or sent twice.

// Pause gives a connection no more transfers, and returns how many its member has been given in all.
func (p *Producer[F]) Pause(connection uint64) (transfers uint64, err error) {
	m := p.connections[connection]
	if m == nil {
		return 0, fmt.Errorf("%w: connection %x has no consumer", ErrProtocol, connection)
	}
	m.paused = true
	return m.taken, nil
}

// canHandOver reports whether a member's connection is paused, and has delivered every transfer. A connection that lends slots
// must be fenced instead, for the sake of its loans.
func (m *member[F]) canHandOver(received uint64) bool {
	return m.paused && m.link == up && received == m.taken && m.loans.byToken == nil
}

// handOver forgets a member's paused connection without waiting for it to close. That is safe once its link has reported every
// transfer as sent, because it then has nothing to read.
func (p *Producer[F]) handOver(m *member[F]) error {
	if m.sent < m.taken {
		return ErrFencing
	}
	delete(p.connections, m.connection)
	p.host.Disconnect(m.connection)
	for m.grants.Len() > 0 {
		m.grants.Pop()
	}
	return nil
}
