package flow

import "bytes"

// A simMailbox holds the newest credit of the first kind of link, as shared memory does on local.
type simMailbox struct {
	unread []byte
	wake   bool // the producer has asked to be woken
	waking bool // and is about to be
}

func (l *simLink) hasMailbox() bool { return l.unfenced }

func (l *simLink) post(credit []byte) {
	w, box := l.w, &l.mailbox
	if credit == nil || l.cut {
		return
	}
	if box.unread != nil {
		w.reached["credit replaced unread"]++
	}
	if box.unread = bytes.Clone(credit); !box.wake {
		return
	}
	box.wake, box.waking = false, true
	w.at(max(w.now, l.stalled)+w.upTo(ms), &l.p.process, func() {
		w.reached["woken by a credit"]++
		box.waking = false
		l.p.collectCredits(false)
		l.p.collectCredits(true)
	})
}

// collectCredits is the product's function of that name.
func (p *simProducer) collectCredits(wake bool) {
	for _, l := range p.w.links {
		if l.p != p || !l.hasMailbox() || !l.admitted || l.senderClosed || wake && !p.flow.NeedsCredit(l.id) {
			continue
		}
		credit := l.mailbox.unread
		if l.mailbox.wake = wake || l.mailbox.wake && credit == nil; credit == nil {
			continue
		}
		l.mailbox.unread = nil
		p.logCredit("the mailbox", credit)
		if err := p.flow.Posted(p.w.now, l.id, credit); err != nil {
			p.w.fail("an honest consumer is refused: %v", err)
		}
	}
}

// checkMailbox checks that no frame waits for a credit which the producer is not going to read. A heartbeat would hide that.
func (p *simProducer) checkMailbox(m *member[*sourceSlot]) {
	if m.link != up {
		return
	}
	l := p.w.links[m.connection-1]
	var c credit
	if l.mailbox.waking || c.decode(l.mailbox.unread) != nil || c.serial <= m.serial {
		return
	}
	if m.group.waiting.Len() > 0 || m.taken < m.assigned() && m.grants.Len() == 0 || !m.lossy() && c.received > m.received || m.loans.count > 0 {
		p.w.fail("a missing wake-up: link %d has a credit in its mailbox", l.id)
	}
}
