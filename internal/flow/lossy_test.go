package flow

import "testing"

func TestAJoinTakesItsShareBackFromFrozenConsumers(t *testing.T) {
	s := newStream(t, 8)
	first := s.join(Drop, "", 64)
	s.offer(3)
	s.join(Drop, "", 64)
	s.offer(3)
	s.wait(Stalled)
	s.want("links closed while there is room for both", s.host.closing, "[]")

	lively := s.newPeer(Drop, "", 64)
	s.refused(lively.admit(), ErrFencing)
	s.fence()
	s.must(lively.admit())
	for range 20 {
		s.offer(1)
		lively.consume()
	}
	s.want("lively", lively.account(), "streaming delivered=20")
	s.must(first.rejoin())
	s.want("frozen", first.account(), "streaming link_busy=3 link_down=23")
}

func TestMoreFrozenConsumersThanSlotsStarveNobody(t *testing.T) {
	s := newStream(t, 8)
	var awake []*peer
	for range 20 {
		awake = append(awake, s.join(Drop, "", 64))
	}
	for len(awake) > 1 { // each freezes at a different frame
		awake = awake[:len(awake)-1]
		s.offer(1)
		for _, c := range awake {
			c.consume()
		}
		s.wait(Heartbeat, awake...)
		s.fence()
	}
	s.want("lively", awake[0].account(), "streaming delivered=19")
}

func TestASlowLinkIsNotTakenForAFrozenOne(t *testing.T) {
	s := newStream(t, 8)
	slow := s.join(Drop, "", 64)
	s.offer(3)
	others := []*peer{slow, s.join(Drop, "", 1), s.join(Drop, "", 1)}
	s.wait(DefaultGrace, others...)
	s.now += DefaultGrace // the producer is frozen
	s.join(Drop, "", 1)
	s.want("links closed", s.host.closing, "[]")
}

func TestAPausedConsumerDiscountsItsPause(t *testing.T) {
	s := newStream(t, 8)
	c := s.join(Lossless, "", 1)
	for range 4 {
		s.now += Heartbeat
		c.Credit(s.now)
	}
	s.now += 3 * DefaultGrace
	c.Credit(s.now)
	s.want("silence", s.now-c.LastHeard(), "1.25s")
}
