package pace

import (
	"math/rand/v2"
	"testing"
	"testing/synctest"
	"time"
)

// A slowCore wakes 90 to 130 µs late, as a virtual machine's does from a long sleep.
type slowCore struct {
	random  *rand.Rand
	wakeUps int
}

func (c *slowCore) sleep(d time.Duration) {
	c.wakeUps++
	time.Sleep(d + time.Duration(90+c.random.IntN(40))*time.Microsecond)
}

func (*slowCore) close() {}

func TestMostTicksAreOnTimeFromTheFirstSecond(t *testing.T) {
	const ticks = 60
	synctest.Test(t, func(t *testing.T) {
		p, core := New(ticks), &slowCore{random: rand.New(rand.NewPCG(1, 2))}
		p.fine = core
		late, spin := 0, time.Duration(0)
		for range ticks + 1 { // the first is due at once
			due, _ := p.Wait(t.Context())
			early := time.Until(due) // a real clock would have moved on while the pacer spun
			if early < 0 {
				late++
			}
			spin += max(early, 0)
			time.Sleep(early)
		}
		if late > ticks*2/5 || spin/ticks > 20*time.Microsecond || core.wakeUps != ticks {
			t.Errorf("%d of %d ticks were late, with %d wake-ups, and each spun for %v", late, ticks, core.wakeUps, spin/ticks)
		}
	})
}
