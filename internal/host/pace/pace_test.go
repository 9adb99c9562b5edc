package pace

import (
	"math/rand/v2"
	"testing"
	"testing/synctest"
	"time"
)

// A slowCore wakes late, as a virtual machine's does: by 30 to 150 µs from a long sleep, and by 10 to 30 from a short one.
type slowCore struct {
	random  *rand.Rand
	wakeUps int
}

func (c *slowCore) sleep(d time.Duration) {
	least, most := 10, 30
	if d > 300*time.Microsecond {
		least, most = 30, 150
	}
	c.wakeUps++
	time.Sleep(d + time.Duration(least+c.random.IntN(most-least))*time.Microsecond)
}

func (*slowCore) close() {}

func TestTicksAreOnTimeWithLittleSpinning(t *testing.T) {
	const settling, ticks = 100, 200
	for _, c := range []struct {
		rate              float64
		mostLate, wakeUps int
		mostSpin          time.Duration
	}{{60, ticks / 5, 2, 10 * time.Microsecond}, {1000, ticks * 2 / 5, 1, 35 * time.Microsecond}} {
		synctest.Test(t, func(t *testing.T) {
			p, core := New(c.rate), &slowCore{random: rand.New(rand.NewPCG(1, 2))}
			p.fine = core
			var late int
			var spin time.Duration
			for i := range settling + ticks {
				if i == settling {
					late, spin, core.wakeUps = 0, 0, 0
				}
				due, _ := p.Wait(t.Context())
				early := time.Until(due) // a real clock would have moved on while the pacer spun
				if early < 0 {
					late++
				}
				spin += max(early, 0)
				time.Sleep(early)
			}
			if late > c.mostLate || spin/ticks > c.mostSpin || core.wakeUps != c.wakeUps*ticks {
				t.Errorf("at %v a second, %d of %d ticks were late, with %d wake-ups, and each spun for %v", c.rate, late, ticks, core.wakeUps, spin/ticks)
			}
		})
	}
}
