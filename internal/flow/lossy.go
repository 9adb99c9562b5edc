package flow

import "time"

// lossyLimits returns how many of the producer's slots n lossy consumers may hold. Their budget is 75% of the ring, in equal
// shares; a single consumer gets half of the budget. So a frozen or disconnected consumer can neither block the producer nor
// starve the others.
func (p *Producer[F]) lossyLimits(n int) (budget, share int) { return lossyLimitsOf(p.slots, n) }

func lossyLimitsOf(slots, n int) (budget, share int) {
	budget = slots - max(slots/4, 1)
	return budget, max(budget/max(n, 2), 1)
}

// latestWindow limits the frames in flight to a Latest consumer: one on the link, and one queued to keep the link busy. More
// would only add latency in a socket's buffer. It does not apply to chains, where a burst must get through.
const latestWindow = 2

// hasRoom reports whether a lossy member may be assigned another frame.
func (p *Producer[F]) hasRoom(m *member[F], f *frame[F]) bool {
	return m.holding() < p.lossyLimit(m) && (m.group.policy != Latest || f.kind != Plain || m.assigned()-m.received < latestWindow)
}

// lagsBehindGroup reports whether another member could take the frame, and has at least two fewer that it is not done
// with. A slow member with a deep ring would otherwise take its full turn, and then drop frames as stale that the
// others had time for. The slack of one lets a member keep its last frame while it waits for the next.
func (p *Producer[F]) lagsBehindGroup(m *member[F], f *frame[F]) bool {
	unfinished := func(m *member[F]) uint64 { return m.assigned() - min(m.summary.Released, m.assigned()) }
	for _, other := range m.group.members {
		if other != m && unfinished(other)+1 < unfinished(m) && other.hasCredit(p.ring) && p.hasRoom(other, f) {
			return true
		}
	}
	return false
}

// offerLossy dispatches a frame, queues it in place of an older one, or drops it.
func (p *Producer[F]) offerLossy(g *group[F], f *frame[F]) {
	budget, _ := p.lossyLimits(p.lossy)
	if f.kind == Key {
		p.skipToKey(g)
	}
	limit := p.waitLimit(g, f)
	overBudget := func() bool { return f.lossyRefs == 0 && p.lossyHeld >= budget }
	for g.waiting.Len() > 0 && (g.waiting.Len() >= limit || overBudget()) {
		p.dropOldest(g)
	}
	if overBudget() {
		p.drop(g, f, p.dropCause(g, f))
		return
	}
	if f.lossyRefs == 0 {
		p.lossyHeld++
	}
	f.refs++
	f.lossyRefs++
	g.waiting.Push(f)
	p.dispatch(g)
	if g.waiting.Len() > limit {
		p.dropOldest(g)
	}
}

// waitLimit returns how many frames may wait for a lossy group, within its members' shares. Under Latest, one may. Under Drop,
// frames wait only while a member is moving to a new ring. Frames of a chain always may, but not for a preview, which shows only
// key frames.
func (p *Producer[F]) waitLimit(g *group[F], f *frame[F]) int {
	room, limit := 0, 0
	for _, m := range g.members {
		room += p.lossyLimit(m)
		if m.ring == p.ring {
			room -= m.holding()
		} else {
			limit = MaxSlots
		}
	}
	if f.kind != Plain && !g.preview {
		limit = MaxSlots
	} else if g.policy == Latest {
		limit = 1
	}
	return max(min(room, limit), 0)
}

// dropOldest drops the frame that a lossy group has kept waiting longest.
func (p *Producer[F]) dropOldest(g *group[F]) { p.dropWaiting(g, p.dropCause(g, *g.waiting.At(0))) }

// dropCause says why a lossy group cannot take a frame. It describes the member that is closest to being able to.
func (p *Producer[F]) dropCause(g *group[F], f *frame[F]) Cause {
	members := g.members
	if f.kind == Dependent && g.holder == nil {
		return AwaitingKeyFrame
	} else if f.kind == Dependent {
		members = []*member[F]{g.holder}
	}
	cause := LinkDown
	for _, m := range members {
		switch {
		case m.link != up:
		case !m.hasCredit(p.ring) || g.policy == Latest && m.stalled || m.loans.byToken != nil && m.holding() >= p.lossyLimit(m):
			cause = NoCredit
		case g.policy == Latest && f.kind == Plain:
			return Superseded
		default:
			return LinkBusy
		}
	}
	return cause
}

// hogsSlots reports whether a stalled member holds slots that one of n lossy consumers may need: either its share has shrunk,
// or there are more consumers than slots. Only closing its link frees them. The frames then count as LinkDown, and the consumer
// reconnects when it can.
func (p *Producer[F]) hogsSlots(now time.Duration, m *member[F], n int) bool {
	if m.outcome != Streaming || !m.lossy() || m.ring != p.ring || m.holding() == 0 {
		return false
	}
	budget, share := p.lossyLimits(n)
	return now-m.lastHeard >= Stalled && (m.holding() > share || n > budget) || p.hoards(now, m, budget, share)
}

// reclaimShare closes the links that hog slots which a joining consumer needs. It returns ErrFencing until they are closed.
func (p *Producer[F]) reclaimShare(now time.Duration, policy Policy) (err error) {
	if policy == Lossless {
		return nil
	}
	p.discountOwnPause(now)
	for _, m := range p.joined {
		if p.hogsSlots(now, m, p.lossy+1) {
			p.Broken(m.connection)
			err = ErrFencing
		}
	}
	return err
}
