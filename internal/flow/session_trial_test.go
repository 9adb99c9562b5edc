package flow

import (
	"errors"
	"slices"
	"testing"
	"time"
)

// The better of two links passes every probe, and then breaks after a while.
func TestAFlappingLinkIsTriedLessOftenUntilItHasBeenSteady(t *testing.T) {
	var now time.Duration
	down := errors.New("the port is down")
	s, _ := NewSession(now, SessionConfig{Unfenced: []bool{false, false}})
	offer := Offer{Epoch: 1, Ring: 1, Grace: DefaultGrace}
	complete := func(step Step) Step {
		for step.Do != Receive {
			step = s.Done(now)
		}
		return step
	}
	complete(s.Offered(now, offer))

	var waits []time.Duration
	for _, lasts := range []int{5, 5, 5, 5, 5, 5, 59, 60, 5} {
		now += time.Duration(lasts) * time.Second
		s.Failed(now, LinkBroken, down)
		s.Offered(now, offer)
		wait := complete(s.Failed(now, LinkOutage, down)).TrialAfter
		waits, now = append(waits, wait/time.Second), now+wait
		s.StartTrial(now)
		s.Offered(now, offer)
		complete(s.Detoured(now)) // as if the NIC's second port had no cable
	}
	if want := []time.Duration{1, 2, 4, 8, 16, 30, 30, 1, 2}; !slices.Equal(waits, want) {
		t.Errorf("the waits for trials were %d seconds, not %d", waits, want)
	}
}
