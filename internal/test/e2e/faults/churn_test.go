//go:build linux

package faults

import (
	"fmt"
	"syscall"
	"testing"
	"time"

	"github.com/penstock-go/penstock/internal/stream/status"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

// level starts a producer, notes what it holds once a consumer has come and gone, and returns the check
// that it is back there. Frames make no garbage, so only an eager collector would run after the consumers' going.
func (r *rig) level(args ...string) (s *source, check func()) {
	r.Helper()
	const allowedMiB = 16 // for the accounts of those who have gone, and what the allocators keep
	s = r.feed(r.newProducer("-", args...).Env("GOGC=20"), small)
	s.flow()
	r.consumer("--frames=1", "--slots=2").Exits(0)
	r.awaitConsumers(0)
	time.Sleep(time.Second) // a link that is still closing could only make the level too high
	before, memory := r.holdings(s.Process), r.memory(s.Process)
	if onVerbs && before.Registrations == 0 {
		r.Fatalf("the producer's ring is not among %+v", before)
	}
	return s, func() {
		r.Helper()
		r.awaitConsumers(0)
		r.eventually(fmt.Sprintf("the producer to hold only %+v", before), func() bool { return r.holdings(s.Process).within(before) })
		r.Logf("the producer is back at %+v", before)
		// Answering makes garbage, which sets its collector going.
		r.awaitProducer(fmt.Sprintf("its memory to return from %.1f to near %.1f MiB", r.memory(s.Process), memory),
			func(status.End) bool { return testenv.Race || r.memory(s.Process) <= memory+allowedMiB })
		r.Logf("it went from %.1f to %.1f MiB", memory, r.memory(s.Process))
		if left, _ := r.goroutines(s.Process); len(left) > 0 {
			r.Errorf("%d goroutines have outlived their connections, such as\n%s", len(left), left[0])
		}
	}
}

// As in ai-dynamo/modelexpress#555: readers leave without a word, and a later one must not hang.
func TestKilledConsumersLeaveNothingBehind(t *testing.T) {
	onEachLink(t, func(r *rig) {
		slots := either(onVerbs, 128, 512)
		s, check := r.level(fmt.Sprint("--slots=", slots))
		for i := range either(onVerbs && !full, 4, 50) {
			c := r.sink([]string{"--policy=lossless", "--policy=drop", "--group=workers", "--policy=latest"}[i%4], "--slots=256")
			c.more(1)
			c.Kill()
		}
		r.awaitConsumers(0)

		// The next one streams, and then stalls: every one of the producer's slots must fill up.
		c := r.sink("--slots=2")
		c.more(5)
		c.reading.Lock()
		s.stop()
		filled := make(chan error, 1)
		go func() {
			var err error
			for i := 0; i < slots+64 && err == nil; i++ {
				err = s.write()
			}
			filled <- err
		}()
		c.mu.Lock()
		first := c.frames[0]
		c.mu.Unlock()
		r.awaitProducer("a full ring", func(e status.End) bool {
			return len(e.Peers) == 1 && e.Frames-first-e.Peers[0].Frames == uint64(slots+2)
		}) // and its own two
		c.reading.Unlock()
		testenv.NoError(r, <-filled)
		c.Signal(syscall.SIGTERM)
		c.Exits(0)
		check()
	})
}

// It keeps the machine busy, so it runs alone, and a short run takes one link.
func TestACrowdJoinsAtOnce(t *testing.T) {
	for _, link := range either(full, links, links[len(links)-1:]) {
		t.Run(link, func(t *testing.T) {
			r, n := newRig(t, link), either(onVerbs && !full, 6, 200)
			if testenv.Race {
				n = min(n, 25) // each process takes several times the CPU and memory
			}
			s, check := r.level("--slots=16", noEviction)
			s.stop()

			// They are all waiting for a producer that is frozen.
			r.freeze(s.Process)
			var crowd []*sink
			for range n {
				crowd = append(crowd, r.tap(r.newConsumer("-", "--slots=4", "--frames=5")))
			}
			for _, c := range crowd {
				c.AwaitLog("waiting for a producer")
			}
			thaw(s.Process)
			began := time.Now()
			for _, c := range crowd {
				c.AwaitLog("msg=joined")
			}
			r.Logf("%d joined in %v, and the producer held %+v", n, time.Since(began).Round(time.Millisecond), r.holdings(s.Process))
			s.flow()
			for _, c := range crowd {
				c.Exits(0)
				if frames := c.output(); len(frames) != 5 || frames[4] != frames[0]+4 {
					t.Fatalf("a consumer got the frames %v", frames)
				}
			}
			check()
		})
	}
}
