package flow

import (
	"strings"
	"testing"
)

func TestResumeContinuesFromTheConsumersCount(t *testing.T) {
	for policy, want := range map[Policy]string{
		Lossless: "[[0 1 2 3 4] streaming delivered=5]",
		Drop:     "[[0 4] streaming delivered=2 link_down=3]",
	} {
		s := newStream(t, 16)
		c := s.join(policy, "", 8)
		s.offer(3)
		c.transfer(1)
		s.refused(c.rejoin(), ErrFencing)
		s.offer(1)
		s.fence()
		s.must(c.admit())
		s.offer(1)
		c.consume()
		s.want(string(policy), []any{c.frames, c.account()}, want)
	}
}

func TestARetiredRingsSlotsAreNotGrantedAgain(t *testing.T) {
	s := newStream(t, 8)
	c := s.join(Lossless, "", 4)
	c.NewRing(4, 8)
	c.Free(0, 3)
	c.Connect(0, 9, s.ring)
	s.want("grants", c.Grant(0, nil), "[3]")
}

func TestAStaleRequestChangesNothing(t *testing.T) {
	s := newStream(t, 16)
	c := s.join(Drop, "", 8)
	c.cut()
	c.connect()
	connection, overtaken := c.connection, c.request
	s.must(c.rejoin())
	s.offer(2)
	c.receive()
	s.refused(s.p.Admit(0, connection, overtaken), errStale)
	s.want("closing", s.host.closing, "[]")
	c.cut()
	s.refused(s.p.Admit(0, connection, overtaken), errStale)
	c.release()
	s.must(c.rejoin())
	s.want("account", c.account(), "streaming delivered=2")
}

func TestARefusedRequestLeavesNoTrace(t *testing.T) {
	for want, spoil := range map[string]func(*Request){
		"depth must be from 1 to 4096": func(r *Request) { r.Slots = MaxSlots + 1 },
		"a ring of -1 slots":           func(r *Request) { r.Slots = -1 },
		"more than its ring of 2":      func(r *Request) { r.Slots = 2 },
		"not one of lossless":          func(r *Request) { r.Policy = "best" },
		"its members must agree":       func(r *Request) { r.Group = "g" },
		"the limit is 256":             func(r *Request) { r.Group = strings.Repeat("g", MaxGroup+1) },
		"a preview must be lossy":      func(r *Request) { r.Preview = true },
		"not a valid credit":           func(r *Request) { r.Credit = nil },
		"finished before":              func(r *Request) { r.Credit[1] = flagDone },
		"differs from the credit's":    func(r *Request) { r.Credit[8]++ },
		"has evicted":                  func(r *Request) { r.Resume = true },
	} {
		s := newStream(t, 8)
		s.join(Drop, "g", 4)
		c := s.newPeer(Lossless, "", 4)
		spoil(&c.request)
		if err := c.admit(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got the error %v, want one with %q", err, want)
		}
		s.want(want+": accounts, and links closing", []int{len(s.p.Accounts()), len(s.host.closing)}, "[1 0]")
	}
}

func TestALossyConsumerNeedsASlotToSpare(t *testing.T) {
	s := newStream(t, 1)
	s.want("error", s.newPeer(Drop, "", 4).admit(), "the drop policy needs a producer with at least 2 slots, and this one has 1")
	s.join(Lossless, "", 4)
}

func TestPresentAndDepartedMembersAreLimited(t *testing.T) {
	s := newStream(t, 8)
	var first *peer
	for round := range 3 {
		for i := range MaxMembers {
			if c := s.join(Drop, "", 1); round+i == 0 {
				first = c
			}
		}
		s.want("error", s.newPeer(Drop, "", 1).admit(), "the stream already has 1024 consumers, which is the limit")
		s.wait(DefaultGrace)
		s.fence()
	}
	s.want("accounts, members, groups", []int{len(s.p.Accounts()), len(s.p.members), len(s.p.groups)}, "[1024 1024 0]")
	s.refused(first.rejoin(), ErrEvicted)
}
