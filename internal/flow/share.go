package flow

import "time"

// lossyLimits returns how many of the producer's slots n lossy consumers may hold: three quarters of
// the ring together, and each an equal share of that. So one that is frozen or cut off neither makes
// the producer wait nor starves the others.
func (p *Producer[F]) lossyLimits(n int) (budget, share int) {
	budget = p.slots - max(p.slots/4, 1)
	return budget, max(budget/max(n, 2), 1)
}

// offerLossy sends a frame now or never.
func (p *Producer[F]) offerLossy(g *group[F], f *frame[F]) {
	budget, share := p.lossyLimits(p.lossy)
	var charged *member[F] // a group's drop counts for one member, so that their counts add up
	cause := LinkDown
	for range g.members {
		m := g.next()
		switch {
		case m.link != up:
			if charged == nil {
				charged = m
			}
		case !m.hasCredit():
			if cause == LinkDown {
				charged, cause = m, NoCredit
			}
		case m.queue.Len() >= share || f.lossyRefs == 0 && p.pinned >= budget:
			charged, cause = m, LinkBusy
		default:
			if f.lossyRefs == 0 {
				p.pinned++
			}
			f.refs++
			f.lossyRefs++
			p.assign(m, f)
			return
		}
	}
	charged.dropped[cause]++
	p.noteDrop(f, charged, cause)
}

// crowds reports whether a member has stalled with slots that one of n lossy consumers may need: its
// share has shrunk since it took them, or there are too few to go round. Only closing its link gets
// them back. It rejoins when it can, and the frames count as LinkDown.
func (p *Producer[F]) crowds(now time.Duration, m *member[F], n int) bool {
	if m.outcome != Streaming || !m.lossy() || m.queue.Len() == 0 || now-m.heard < Stalled {
		return false
	}
	budget, share := p.lossyLimits(n)
	return m.queue.Len() > share || n > budget
}

// reserve takes back the share of a consumer that is about to enter. It returns ErrFencing until the
// slots are free.
func (p *Producer[F]) reserve(now time.Duration, policy Policy) (err error) {
	if policy == Lossless {
		return nil
	}
	p.forgiveDeafness(now)
	for _, m := range p.joined {
		if p.crowds(now, m, p.lossy+1) {
			p.Broken(m.connection)
			err = ErrFencing
		}
	}
	return err
}
