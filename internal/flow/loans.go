package flow

import "time"

// A consumer that borrows reads the producer's slots in place. Its grants are then only tokens, and the frame that is sent
// for a token stays on loan until that token is granted again. If the connection closes first, the consumer may still be
// reading, so the frame stays on loan until the caller has made it safe to release: see Reclaim.

// MaxLoans is the most tokens that a consumer can have. One credit can list them all, in any order. A token that it left out
// would keep a slot from the producer.
const MaxLoans = (MaxMessage - creditHeader) / runSize

// Tokens returns the most frames that a consumer with the given policy can borrow from a ring.
func Tokens(policy Policy, producerSlots int) int {
	if policy != Lossless {
		producerSlots = loanLimit(lossyLimitsOf(producerSlots, 1))
	}
	return min(producerSlots, MaxLoans)
}

// loanLimit returns how many frames a lossy borrower may hold. That is two even if its share is one, because a loop keeps its
// last frame while it waits for the next. Borrowers that keep up hold the same two, and the budget still applies.
func loanLimit(budget, share int) int { return max(share, min(budget, 2)) }

// loans are the frames that one connection has borrowed.
type loans[F any] struct {
	byToken    []*frame[F] // nil if it does not borrow
	count      int
	lossy      bool
	returnedAt time.Duration // when it was admitted, or last gave one back; or the Tick before it last took one
}

func newLoans[F any](now time.Duration, r *Request, lossy bool) loans[F] {
	if !r.Borrows {
		return loans[F]{}
	}
	return loans[F]{byToken: make([]*frame[F], r.Slots), lossy: lossy, returnedAt: now}
}

func (p *Producer[F]) lend(l *loans[F], token int, f *frame[F]) {
	p.takeBack(l, token) // it is on loan only if the consumer has granted it twice
	f.refs++
	if l.lossy {
		f.lossyRefs++
	}
	l.byToken[token] = f
	l.count++
	l.returnedAt = max(l.returnedAt, p.lastTick)
}

func (p *Producer[F]) takeBack(l *loans[F], token int) {
	if f := l.byToken[token]; f != nil {
		l.byToken[token] = nil
		l.count--
		p.unref(f, l.lossy)
	}
}

// holding returns how many frames the member keeps from the source.
func (m *member[F]) holding() int {
	if m.loans.byToken == nil {
		return m.queue.Len()
	}
	return m.loans.count + int(m.assigned()-m.taken)
}

// lossyLimit returns the most that holding may be, for a lossy member.
func (p *Producer[F]) lossyLimit(m *member[F]) int {
	budget, share := p.lossyLimits(p.lossy)
	if m.loans.byToken == nil {
		return share
	}
	return loanLimit(budget, share)
}

// hoards reports whether a lossy member that answers has kept its loans for long, while the others have no slot left. Either
// it has more than its share, or the members are so many that one frame each, which they keep while they wait, has stopped them all.
func (p *Producer[F]) hoards(now time.Duration, m *member[F], budget, share int) bool {
	if m.loans.count == 0 || p.lossyHeld < budget || now-m.loans.returnedAt < Stalled {
		return false
	}
	return m.loans.count > share || p.lossy >= max(budget, 2) && now-p.lossyFreedAt >= Stalled
}

// strand keeps the loans of a connection that has been fenced.
func (p *Producer[F]) strand(m *member[F]) {
	if l := m.loans; l.count > 0 {
		p.stranded[m.connection] = &l
	}
	m.loans = loans[F]{}
}

// Stranded returns how many frames a connection had on loan when it was fenced. If there are any, the caller must call Reclaim.
func (p *Producer[F]) Stranded(connection uint64) int {
	if l := p.stranded[connection]; l != nil {
		return l.count
	}
	return 0
}

// Reclaim releases a connection's stranded frames. The caller knows that the consumer can no longer read them, or that their
// memory will never be written again.
func (p *Producer[F]) Reclaim(connection uint64) {
	l := p.stranded[connection]
	delete(p.stranded, connection)
	for token := 0; l != nil && l.count > 0; token++ {
		p.takeBack(l, token)
	}
}

// Borrow says that the slots of the ring from NewRing are tokens. A free one is then granted at once, because until then it
// keeps one of the producer's slots.
func (c *Consumer) Borrow() { c.borrows = true }

// HoldsItsShare returns how many frames a lossy borrower holds, if it has had no new one for a time because that is all that
// the producer now allows it. Otherwise it returns 0. It does so too if every token is held, which the caller can see itself.
func (c *Consumer) HoldsItsShare(now, since time.Duration) int {
	held := c.slots - c.free.Len() - c.grants.Len()
	if !c.borrows || c.loanLimit == 0 || held < c.loanLimit || held == c.slots || now-c.lastArrival < since {
		return 0
	}
	return held
}
