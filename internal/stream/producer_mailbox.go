package stream

import (
	"slices"

	"github.com/penstock-go/penstock/internal/link"
)

// This file takes credits from the links that have a mailbox. The producer looks there for each frame that it offers, and asks
// to be woken only while it needs a credit. So a lossy consumer's credits wake nobody.

// openMailbox starts to take the credits of a connection that has just been admitted. The caller holds the lock.
func (s *producerSession) openMailbox(c *producerConn) {
	mailbox, ok := c.sender.(link.Mailbox)
	if !ok || c.ctx.Err() != nil { // closeMailbox may have run already
		return
	}
	c.mailbox, s.mailboxes = mailbox, append(s.mailboxes, c)
	if c.ring.source.Slots >= gatherSlots {
		c.gatherer, _ = mailbox.(link.Gatherer)
	}
	if c.join.Borrows {
		s.addBorrower()
	}
	mailbox.OnMail(func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		c.awaitingMail = false
		s.batches.abandon(c)
		s.collectCredits(false)
		s.collectCredits(true)
	})
}

// closeMailbox is called when the connection's context has ended, and before its link closes.
func (s *producerSession) closeMailbox(c *producerConn) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.batches.abandon(c)
	c.gatherer = nil
	if c.mailbox != nil && c.join.Borrows {
		s.fanOut.borrowers--
	}
	s.mailboxes = slices.DeleteFunc(s.mailboxes, func(other *producerConn) bool { return other == c })
}

// collectCredits applies the credits that have been posted. With wake, it looks only where a credit is needed, and asks to be
// woken for the next. The caller holds the lock.
func (s *producerSession) collectCredits(wake bool) {
	if wake && s.fanOut.polling {
		return
	}
	for _, c := range s.mailboxes {
		if wake {
			if c.awaitingMail || !s.flow.NeedsCredit(c.id) {
				continue
			}
			c.awaitingMail = true
		}
		credit, err := c.mailbox.Collect(wake)
		if credit != nil {
			err = s.flow.Posted(s.now(), c.id, credit)
		}
		if err != nil {
			s.logRefusal(c.consumer, err)
			s.flow.Broken(c.id)
		}
	}
}
