package flow

import (
	"testing"
	"time"
)

func (s *stream) borrower() *peer {
	s.tb.Helper()
	c := s.newPeer(Drop, "", Tokens(Drop, s.slots))
	c.request.Borrows = true
	c.Borrow()
	s.must(c.admit())
	return c
}

func (s *stream) borrowers(n int) (all []*peer) {
	for range n {
		all = append(all, s.borrower())
	}
	return all
}

// loop receives as a loop does whose variable keeps the last frame until the next has come.
func (c *peer) loop() {
	c.receive()
	for ; len(c.held) > 1; c.held = c.held[1:] {
		c.Free(c.s.now, c.held[0])
		c.Summary.Released++
	}
	c.confirm()
}

func TestBorrowersMayKeepAFrameWhileTheyWaitForTheNext(t *testing.T) {
	s := newStream(t, 8)
	all := s.borrowers(8)
	for range 20 {
		s.offer(1)
		for _, c := range all {
			c.loop()
		}
		s.wait(time.Second, all...)
	}
	for _, c := range all {
		s.want("frames", len(c.frames), "20")
	}
	s.want("links closed", s.host.closing, "[]")
	s.want("slots in use", s.p.Held(), "1")
}

func TestBorrowersThatEachKeepAnotherFrameAreDisconnected(t *testing.T) {
	s := newStream(t, 4) // lossy consumers may have 3
	var all []*peer
	for range 3 {
		c := s.newPeer(Drop, "", 1)
		c.request.Borrows = true
		s.must(c.admit())
		s.offer(1)
		c.loop()
		all = append(all, c)
	}
	s.offer(1)
	s.want("slots in use", s.p.Held(), "3")
	s.wait(Stalled-Heartbeat, all...)
	s.want("links closed at first", s.host.closing, "[]")
	s.wait(2*Heartbeat, all...)
	s.want("links closed", len(s.host.closing), "3")
}

func TestSlowBorrowersWithinTheirSharesAreLeftAlone(t *testing.T) {
	s := newStream(t, 8)
	var all []*peer
	for range 2 {
		c := s.borrower()
		s.offer(3)
		c.receive()
		all = append(all, c)
	}
	s.want("slots in use", s.p.Held(), "6")
	s.wait(DefaultGrace, all...)
	s.want("links closed", s.host.closing, "[]")
}

func TestABorrowerKnowsThatItHoldsItsShare(t *testing.T) {
	s := newStream(t, 32) // four get 6 each, and have 12 tokens
	all := s.borrowers(4)
	c := all[0]
	s.offer(5)
	c.receive()
	s.wait(time.Second, all...)
	c.readStatus()
	s.want("with room for one more", c.HoldsItsShare(s.now, time.Second), "0")
	s.offer(3)
	c.receive()
	c.confirm()
	s.want("at once", c.HoldsItsShare(s.now, time.Second), "0")
	s.wait(time.Second, all...)
	s.want("later", c.HoldsItsShare(s.now, time.Second), "6")
	s.want("dropped", c.s.p.members[c.request.Member].account().Dropped[NoCredit], "2")
}
