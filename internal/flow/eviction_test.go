package flow

import "testing"

func TestOnlySilenceEvicts(t *testing.T) {
	s := newStream(t, 8)
	slow, silent := s.join(Lossless, "", 1), s.join(Lossless, "", 2)
	s.offer(4)
	slow.receive()
	silent.receive()
	s.wait(DefaultGrace-1, slow)
	silent.confirm() // a credit by NATS may be old, so it does not prevent eviction
	s.want("consumers", s.p.Consumers(), "2")
	s.wait(1, slow)
	s.want("silent", silent.account(), "evicted unconfirmed=2 unsent=2")
	s.wait(100*DefaultGrace, slow)
	s.want("slow", slow.account(), "streaming under_way=1")
	s.fence()
	s.refused(silent.rejoin(), ErrEvicted)
}

func TestACreditLeftInTheMailboxDoesNotPostponeEviction(t *testing.T) {
	s := newStream(t, 8)
	c := s.join(Drop, "", 2)
	s.offer(1)
	c.receive()
	s.wait(DefaultGrace - 1)
	s.must(s.p.Posted(s.now, c.connection, c.credit()))
	s.want("account", c.account(), "streaming under_way=1")
	s.wait(1)
	s.want("consumers", s.p.Consumers(), "0")
}

func TestAnEvictedConsumersFramesWaitForTheFence(t *testing.T) {
	s := newStream(t, 8)
	c := s.join(Lossless, "", 2)
	s.offer(2)
	s.p.Take(c.connection, 1, func(int, int, *Descriptor) {})
	s.p.Abort()
	s.want("released", s.host.released, "[]")
	s.want("account", c.account(), "evicted unconfirmed=1 unsent=1")
	s.fence()
	s.want("released", s.host.released, "[0 1]")
	s.want("account", c.account(), "evicted unconfirmed=1 unsent=1")
}

func TestAPausedProducerEvictsNobody(t *testing.T) {
	s := newStream(t, 8)
	s.join(Lossless, "", 1)
	s.wait(DefaultGrace / 2)
	s.now += 3 * DefaultGrace
	s.wait(DefaultGrace / 4)
	s.want("consumers", s.p.Consumers(), "1")
	s.wait(DefaultGrace / 4)
	s.want("consumers", s.p.Consumers(), "0")
}

func TestAKilledLossyConsumerHoldsUpTheEndOnlyForAMoment(t *testing.T) {
	s := newStream(t, 16)
	s.join(Latest, "", 4).cut()
	s.p.End(0, Finished, "")
	s.wait(2 * Stalled)
	s.want("idle", s.p.Idle(), "true")
}

func TestALossyConsumerThatNeverMovesCannotHoldUpTheEnd(t *testing.T) {
	s := newStream(t, 16)
	c := s.join(Drop, "", 4)
	s.newRing(16)
	s.offer(2)
	s.p.End(0, Finished, "")
	s.wait(Stalled, c)
	s.want("it has END", []any{c.readStatus() == Finished, c.account()}, "[true streaming no_credit=2]")
	s.wait(DefaultGrace, c)
	s.fence()
	s.want("idle", s.p.Idle(), "true")
}

func TestAConsumerThatWaitsForTheFenceIsNotEvicted(t *testing.T) {
	s := newStream(t, 8)
	c := s.join(Lossless, "", 1)
	s.wait(DefaultGrace - 1)
	s.refused(c.rejoin(), ErrFencing)
	s.wait(Heartbeat)
	s.fence()
	s.must(c.admit())
}

func TestReadmissionAccountsForTheAbsence(t *testing.T) {
	for _, r := range []Request{{Policy: Drop}, {Policy: Lossless, Follow: true}} {
		s := newStream(t, 16)
		c := s.join(r.Policy, r.Group, 8)
		c.request.Follow = r.Follow
		s.offer(3)
		c.transfer(1)
		s.wait(DefaultGrace)
		s.fence()
		s.want("while away", c.account(), "evicted unconfirmed=3")
		s.offer(4)
		s.must(c.rejoin())
		s.offer(1)
		c.consume()
		s.want("frames", c.frames, "[0 7]")
		s.want("account", c.account(), "streaming delivered=2 link_down=6")
	}
}

func TestAMemberMissesNothingThatItsGroupTook(t *testing.T) {
	s := newStream(t, 16)
	c, other := s.join(Lossless, "g", 8), s.join(Lossless, "g", 8)
	s.wait(DefaultGrace, other)
	s.fence()
	s.offer(4)
	s.must(c.rejoin())
	s.want("account", c.account(), "streaming")
}
