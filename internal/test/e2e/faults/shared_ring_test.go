//go:build linux

package faults

import (
	"sync"
	"testing"
)

const retiring = "moving to a new ring"

// sharer starts a consumer that reads the producer's own slots.
func (r *rig) sharer(args ...string) *sink {
	r.Helper()
	c := r.sink(append(args, "--shared-ring")...)
	if !logged(c.Process, "msg=joined", "shared ring") {
		r.Fatalf("it does not share the ring: %s", c.Log())
	}
	return c
}

// block stops reading a consumer's output. A large frame does not fit the pipe, so the consumer stops in the middle of a slot,
// and writes the rest of it after resume. If the slot has been reused by then, its output is corrupt.
func (c *sink) block() (resume func()) {
	c.more(2)
	c.reading.Lock()
	resume = sync.OnceFunc(c.reading.Unlock)
	c.r.Cleanup(resume)
	return resume
}

func TestSharersWakeAfterEvictionWithWholeFrames(t *testing.T) { wakeSharers(on(t, "local")) }

func wakeSharers(r *rig) {
	s := r.source(large, "--wait=4", "--slots=8")
	steady, copying, lossy, lossless := r.sharer(), r.sink(), r.sharer("--policy=drop"), r.sharer()
	s.flow(steady, copying)
	resumeLossy := lossy.block()
	r.awaitDrops(lossy)
	steady.more(20) // it holds its share, and nobody waits
	resumeLossless := lossless.block()
	r.eventually("a backlog", func() bool { return s.sent.Load() >= lossless.next()+4 })
	for _, c := range []*sink{lossy, lossless} {
		r.freeze(c.Process)
	}
	for _, c := range []*sink{lossy, lossless} {
		r.awaitLine(s.Process, "evicted", nameOf(c.Process))
	}
	r.awaitLine(s.Process, retiring)
	steady.more(20)
	resumeLossy()
	resumeLossless()
	thaw(lossy.Process)
	thaw(lossless.Process)
	lossless.Exits(1, "evicted this consumer")
	if n := len(lossless.output()); lossless.next() != uint64(n) {
		r.Errorf("its %d frames end at %d", n, lossless.next())
	}
	lossy.catchUp(s)
	sent := s.endShort()
	copying.hasAll(sent)
	if a, b := steady.hasAll(sent), lossy.addsUp(sent); !a.Path.SharedRing || !b.Path.SharedRing || !r.accountOf(sent, steady.Process).Path.SharedRing {
		r.Errorf("in the new ring, the paths are %+v and %+v", a.Path, b.Path)
	}
}

func TestKilledSharersGiveBackTheirSlots(t *testing.T) { killSharers(on(t, "local")) }

// Two of them have all the slots that lossy consumers may have.
func killSharers(r *rig) {
	s := r.source(large, "--slots=8", noEviction)
	steady := r.sharer()
	s.flow(steady)
	for range 3 {
		doomed := r.sharer("--policy=drop")
		resume := doomed.block()
		r.awaitDrops(doomed)
		doomed.Kill()
		resume()
		doomed.output()
	}
	steady.more(10)
	steady.hasAll(s.end())
}

func TestASharerKeepsItsFramesWhenItsProducerFreezesOrDies(t *testing.T) { loseLender(on(t, "local")) }

func loseLender(r *rig) {
	s := r.source(large, "--wait=2", "--slots=8")
	steady, holding := r.sharer("--policy=drop"), r.sharer("--policy=drop")
	s.flow()
	resume := holding.block()
	r.awaitDrops(holding)
	r.freeze(s.Process)
	holding.AwaitLog("link broken")
	thaw(s.Process)
	r.awaitLine(s.Process, retiring, nameOf(holding.Process))
	steady.more(20)
	resume()
	holding.catchUp(s)

	resume = holding.block()
	steady.more(8)
	s.Kill()
	steady.Exits(1, "the producer was lost")
	resume()
	if n := len(holding.output()); holding.Exits(1, "the producer was lost").Report().Frames != uint64(n) {
		r.Errorf("it wrote %d frames, and reports %+v", n, holding.Report())
	}
}
