package locallink

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/linktest"
)

func withSpareCores(t *testing.T, n int32) {
	old := spareCores.Swap(n)
	t.Cleanup(func() { spareCores.Store(old) })
}

func TestOnlyAFastStreamSpins(t *testing.T) {
	withSpareCores(t, 1)
	synctest.Test(t, func(t *testing.T) {
		var s spinner
		frames := uint64(0)
		spins := func(burst uint64, every time.Duration) (n int) {
			for range 200 {
				time.Sleep(every)
				if frames += burst; s.worthwhile(frames) {
					n++
				}
			}
			return n
		}
		for _, c := range []struct {
			name        string
			burst       uint64
			every       time.Duration
			least, most int
		}{
			{"a camera", 1, time.Second / 60, 0, 0},
			{"a camera's bursts", 30, time.Second, 0, 0},
			{"5,000 frames a second", 1, 200 * time.Microsecond, 0, 0},
			{"a ring of 8 that goes round in 186 µs", 8, 186 * time.Microsecond, 180, 200},
			{"a camera again", 1, time.Second / 60, 0, 0},
		} {
			if n := spins(c.burst, c.every); n < c.least || n > c.most {
				t.Errorf("%s: it spun in %d of 200 waits", c.name, n)
			}
		}
	})
}

func TestConformanceWhileGathering(t *testing.T) {
	GatherAtAnyRate(t)
	linktest.Run(t, linktest.Setup{Kind: Kind, Want: link.Path{Link: link.Local, Producer: link.Host, Consumer: link.Host}})
}

func TestConformanceWhileSpinning(t *testing.T) {
	withSpareCores(t, 2)
	linktest.Run(t, linktest.Setup{Kind: Kind, Want: link.Path{Link: link.Local, Producer: link.Host, Consumer: link.Host}})
}
