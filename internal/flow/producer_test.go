package flow

import "testing"

func TestLosslessKeepsAFrameUntilItIsSentAndReceived(t *testing.T) {
	s := newStream(t, 4)
	c := s.join(Lossless, "", 2)
	s.offer(3)
	c.receive()
	s.want("frames", c.frames, "[0 1]")
	s.want("released once sent", s.host.released, "[]")
	c.consume()
	s.want("released once received", s.host.released, "[0 1]")

	s.p.Take(c.connection, 1, func(_, slot int, d *Descriptor) { s.must(c.Arrived(0, slot, d)) })
	c.confirm()
	s.want("released while the link reads", s.host.released, "[0 1]")
	s.p.Sent(c.connection, 1)
	s.want("released", s.host.released, "[0 1 2]")
}

func TestDropAndLatestSkipFramesWithoutCredit(t *testing.T) {
	for _, policy := range []Policy{Drop, Latest} {
		s := newStream(t, 16)
		c := s.join(policy, "", 2)
		s.offer(5)
		c.receive()
		s.want("released once sent", s.host.released, "[2 3 4 0 1]")
		c.consume()
		s.offer(1)
		c.consume()
		s.want("frames", c.frames, "[0 1 5]")
		s.want("account", c.account(), "streaming received=3 no_credit=3")
		_, dropped := c.Counts()
		s.want("the consumer's count", dropped[NoCredit], "3")
	}
}

func TestAFrozenLossyConsumerHoldsOnlyItsShare(t *testing.T) {
	s := newStream(t, 8)
	frozen, lively := s.join(Drop, "", 64), s.join(Drop, "", 64)
	for range 20 {
		s.offer(1)
		lively.consume()
	}
	s.want("frozen", frozen.account(), "streaming under_way=3 link_busy=17")
	s.want("lively", lively.account(), "streaming received=20")
}

func TestLossyConsumersLeaveTheProducerAQuarterOfItsRing(t *testing.T) {
	s := newStream(t, 8)
	for range 20 { // each freezes at a different frame
		s.join(Drop, "", 64)
		s.offer(2)
	}
	s.want("frames held", s.offered-len(s.host.released), "6")
}

func TestAGroupSharesFramesAmongMembersWithCredit(t *testing.T) {
	s := newStream(t, 16)
	a, b, alone := s.join(Lossless, "g", 1), s.join(Lossless, "g", 3), s.join(Lossless, "", 8)
	s.offer(6)
	late := s.join(Lossless, "g", 4)
	for _, c := range []*peer{a, b, late, alone} {
		c.receive()
	}
	s.want("frames", [][]uint64{a.frames, b.frames, late.frames, alone.frames}, "[[1] [0 2 3] [4 5] [0 1 2 3 4 5]]")
}

func TestALossyGroupCountsEachDropOnce(t *testing.T) {
	s := newStream(t, 16)
	a, b := s.join(Drop, "g", 1), s.join(Drop, "g", 1)
	a.cut()
	s.offer(4)
	s.want("accounts", []string{a.account(), b.account()}, "[streaming streaming under_way=1 no_credit=3]")
}

func TestLeavingEndsAfterTheFramesUnderWay(t *testing.T) {
	s := newStream(t, 8)
	c, stays := s.join(Lossless, "g", 2), s.join(Lossless, "g", 1)
	s.offer(5)
	c.Leave()
	c.confirm()
	s.want("ending, with frames to come", c.listen() == Running, "true")
	c.consume()
	s.want("ending", c.listen() == Finished, "true")
	c.Finish()
	c.confirm()
	s.want("account", c.account(), "ended received=2")
	for range 3 {
		stays.consume()
	}
	s.want("the frames that were waiting", stays.frames, "[0 3 4]")
}

func TestENDFollowsTheLastFrame(t *testing.T) {
	s := newStream(t, 8)
	c := s.join(Lossless, "", 1)
	s.offer(2)
	s.p.End(0, Failed, "the disk is full")
	s.refused(s.newPeer(Drop, "", 1).ask(), ErrEnding)
	for range 2 {
		s.want("running", c.listen() == Running, "true")
		c.consume()
	}
	ending, reason := c.Ending()
	s.want("ending", []any{ending == Failed, reason}, "[true the disk is full]")

	c.Summary.Bytes = 7
	c.Finish()
	c.confirm()
	s.want("idle before the fence", s.p.Idle(), "false")
	s.fence()
	s.want("idle", s.p.Idle(), "true")
	s.want("gone", []any{s.host.gone[0].Outcome, s.host.gone[0].Summary.Bytes}, "[ended 7]")
}

func TestTheAnswerToENDMayComeAfterTheLinkHasClosed(t *testing.T) {
	s := newStream(t, 8)
	c := s.join(Drop, "", 1)
	s.offer(1)
	s.p.End(0, Finished, "")
	c.receive()
	c.listen()
	c.Finish()
	c.cut()
	c.confirm()
	s.want("account", c.account(), "ended received=1")
}

func TestOnlySilenceEvicts(t *testing.T) {
	s := newStream(t, 8)
	slow, silent := s.join(Lossless, "", 1), s.join(Lossless, "", 2)
	s.offer(4)
	slow.receive()
	silent.receive()
	s.wait(DefaultGrace-1, slow)
	silent.confirm() // NATS may have sat on this, so it is no sign of life
	s.want("consumers", s.p.Consumers(), "2")
	s.wait(1, slow)
	s.want("silent", silent.account(), "evicted received=2 unsent=2")
	s.wait(100*DefaultGrace, slow)
	s.want("slow", slow.account(), "streaming received=1")
	s.fence()
	s.refused(silent.rejoin(), ErrEvicted)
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

func TestAProducerThatWasStoppedDoesNotBlameItsConsumers(t *testing.T) {
	s := newStream(t, 8)
	s.join(Lossless, "", 1)
	s.wait(DefaultGrace / 2)
	s.now += 3 * DefaultGrace
	s.wait(DefaultGrace / 4)
	s.want("consumers", s.p.Consumers(), "1")
	s.wait(DefaultGrace / 4)
	s.want("consumers", s.p.Consumers(), "0")
}
