package flow

import (
	"testing"
	"time"
)

func TestCreditsSurviveLossRepetitionAndReordering(t *testing.T) {
	s := newStream(t, 16)
	c := s.join(Lossless, "", 4)
	s.offer(10)
	c.receive()
	var credits [][]byte
	for _, slot := range []int{2, 0, 3} { // slot 1 stays held
		c.Free(0, slot)
		credits = append(credits, c.credit())
	}
	for _, i := range []int{1, 0, 1, 2, 2} {
		_, err := s.p.Credit(0, credits[i])
		s.must(err)
		c.receive()
	}
	s.want("slots", c.held, "[0 1 2 3 2 0 3]")
	s.want("frames", c.frames, "[0 1 2 3 4 5 6]")
}

func TestGrantsThatExceedOneMessageAreSentInParts(t *testing.T) {
	s := newStream(t, MaxSlots)
	c := s.join(Lossless, "", MaxSlots)
	s.offer(MaxSlots)
	c.receive()
	for slot := MaxSlots - 1; slot >= 0; slot-- {
		c.Free(0, slot)
	}
	c.confirm()
	s.offer(MaxSlots)
	for c.receive(); len(c.frames) < 2*MaxSlots; c.receive() {
		s.want("the next part is due", c.Due(), "0s")
		c.confirm()
	}
	s.want("the last slot", c.held[len(c.held)-1], "0")
}

func TestCreditsCoalesce(t *testing.T) {
	s := newStream(t, 16)
	c := s.join(Lossless, "", 16)
	c.readStatus()
	s.offer(3)
	c.receive()
	c.release()
	s.want("due, with few changes", c.Due(), creditDelay.String())
	s.want("grants before that", c.Grant(0, nil), "[]")
	s.offer(1)
	c.receive()
	s.want("due, with a quarter of the ring to confirm", c.Due(), "0s")

	s.offer(10)
	c.receive()
	c.Grant(0, nil)
	c.confirm()
	s.offer(2)
	c.receive()
	s.want("due, with nothing to grant", c.Due(), creditDelay.String())
	c.Free(0, c.held[0])
	s.want("due, with the producer nearly out of credit", c.Due(), "0s")
}

// Frames that come within creditDelay of each other put a batched credit off until the next heartbeat.
func TestALossyMembersLoadIsReportedPromptly(t *testing.T) {
	s := newStream(t, 64)
	c := s.join(Drop, "g", 64)
	c.readStatus()
	s.offer(1)
	c.receive()
	c.SetReleased(1)
	s.want("due", c.Due(), "5ms")
	c.Grant(loadDelay, nil)
	c.Credit(loadDelay)
	c.SetReleased(1)
	if due := c.changesDue(); due < creditDelay {
		t.Errorf("with no change of load, a credit is due at %v", due)
	}
}

func TestALargeGroupConfirmsBeforeItFillsTheProducersRing(t *testing.T) {
	s := newStream(t, 16)
	var members []*peer
	for range 8 {
		members = append(members, s.join(Lossless, "g", 16))
	}
	s.offer(16)
	for _, c := range members {
		c.readStatus()
		c.receive()
		s.want("due", c.Due(), "0s")
	}
}

func TestCreditsGoOnTheLinkWhileNATSLags(t *testing.T) {
	s := newStream(t, 4)
	c := s.join(Lossless, "", 4)
	c.readStatus()
	var last []byte
	ways := func(after time.Duration, want string) {
		t.Helper()
		s.now += after
		c.Grant(s.now, nil)
		message, byNATS, byLink := c.Credit(s.now)
		last = message
		s.want("by NATS, by link", []bool{byNATS, byLink}, want)
	}
	frame := func() {
		s.offer(1)
		c.receive()
		c.release()
	}
	echo := func() {
		_, err := s.p.Credit(s.now, last)
		s.must(err)
		s.now += echoDelay
		c.readStatus()
	}

	frame()
	ways(0, "[true false]")
	s.want("due", c.Due(), lagLimit.String())
	ways(lagLimit, "[false true]")
	frame()
	ways(0, "[true true]")
	ways(Heartbeat, "[true true]")

	echo() // late, so NATS is not trusted yet
	frame()
	ways(0, "[true true]")
	echo()
	frame()
	ways(0, "[true false]")
	echo()
	s.want("lagging", c.Lagging(s.now+time.Hour), "false")
	ways(Heartbeat, "[false true]")
}

func TestABadCreditClosesOnlyItsConnection(t *testing.T) {
	for name, bad := range map[string]credit{
		"a slot outside the ring":   {runs: []byte{4, 0, 1, 0}},
		"more grants than slots":    {runs: []byte{0, 0, 4, 0, 0, 0, 1, 0}},
		"half a run":                {runs: []byte{0, 0}},
		"frames that were not sent": {received: 1},
		"done before END":           {flags: flagDone},
		"another's connection":      {connection: 2},
		"too long":                  {runs: make([]byte, MaxMessage)},
	} {
		t.Run(name, func(t *testing.T) {
			s := newStream(t, 4)
			c, other := s.join(Drop, "", 4), s.join(Drop, "", 4)
			bad.connection, bad.serial = max(bad.connection, c.connection), 9
			s.refused(s.p.Message(0, c.connection, append(bad.appendHeader(nil), bad.runs...)), ErrProtocol)
			s.want("closing", s.host.closing, "[1]")
			s.offer(1)
			other.receive()
			s.want("the other's frames", other.frames, "[0]")
		})
	}
}

func TestAConsumerRefusesWhatNoProducerMaySend(t *testing.T) {
	s := newStream(t, 4)
	c := s.join(Drop, "", 2)
	s.refused(c.Arrived(0, 1, &Descriptor{}), ErrProtocol)            // not the first grant
	s.refused(c.Arrived(0, 0, &Descriptor{Transfer: 1}), ErrProtocol) // not the first transfer
	s.must(c.Arrived(0, 0, &Descriptor{}))
	s.refused(c.Message(0, (&status{ending: Finished}).append(nil)), ErrProtocol) // END counts too few
	s.must(c.Message(0, (&status{ending: Finished, transfers: 1}).append(nil)))
	s.refused(c.Arrived(0, 1, &Descriptor{Transfer: 1}), ErrProtocol) // after END
	c.Connect(0, 9, s.ring)
	s.refused(c.Arrived(0, 1, &Descriptor{Transfer: 1}), ErrProtocol) // before any grant
}
