//go:build linux

package faults

import (
	"context"
	"errors"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/penstock-go/penstock/internal/stream/status"
	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
)

// awaitDrops waits until the producer has had to skip frames for each of the consumers.
func (r *rig) awaitDrops(consumers ...*sink) {
	r.Helper()
	r.awaitProducer("dropped frames", func(e status.End) bool {
		return !slices.ContainsFunc(consumers, func(c *sink) bool {
			return !slices.ContainsFunc(e.Peers, func(p status.Peer) bool { return p.Process == nameOf(c.Process) && len(p.Dropped) > 0 })
		})
	})
}

func TestFrozenLossyConsumersHoldUpNobody(t *testing.T) {
	onEachLink(t, func(r *rig) {
		const slots = 32
		s := r.source(either(onVerbs, small, large), "--wait=4", "--slots=32", noEviction)
		lossless, lossy := r.sink("--slots=8"), r.sink("--policy=drop", "--slots=32")
		// Over tcp, one runs out of credit, and the other fills its sockets and holds the producer's slots.
		frozen := []*sink{r.sink("--policy=latest", "--slots=4"), r.sink("--policy=drop", "--slots=48")}
		s.flow(lossless, lossy)
		for _, c := range frozen {
			c.more(2)
			r.freeze(c.Process)
		}
		r.awaitDrops(frozen...)
		lossless.more(slots + window)
		for _, c := range frozen {
			thaw(c.Process)
			c.catchUp(s)
		}
		sent := s.end()
		lossless.hasAll(sent)
		lossy.hasAll(sent)
		for _, c := range frozen {
			r.Log(c.addsUp(sent).Dropped)
		}
	})
}

// Two are cut off, each with all of its share, before the third joins.
func TestCutOffLossyConsumersGiveUpTheirShareToANewcomer(t *testing.T) {
	r := on(t, "tcp")
	x := r.relay()
	s := r.source(large, append(x.flags, "--wait=3", "--slots=32", noEviction)...)
	lossless := r.sink()
	x.spare()
	// With more sockets to fill, the second stalls later, and so holds other frames.
	cut := []*sink{r.sink("--policy=drop", "--slots=128", "--connections=1"), r.sink("--policy=latest", "--slots=128", "--connections=3")}
	s.flow(lossless)
	cut[0].more(2)
	x.cutAfter(large / 2)
	r.awaitDrops(cut...)

	newcomer := r.sink("--policy=drop", "--slots=32", "--link=local")
	newcomer.more(1)
	s.flow(lossless, newcomer)
	newcomer.more(40)
	x.restore()
	for _, c := range cut {
		c.catchUp(s)
	}
	sent := s.end()
	lossless.hasAll(sent)
	if dropped := newcomer.reconcile(sent).Dropped; len(dropped) > 0 {
		t.Errorf("the newcomer dropped %v", dropped)
	}
	for _, c := range cut {
		t.Log(c.addsUp(sent).Dropped)
	}
}

func TestConsumersWakeAfterEviction(t *testing.T) {
	onEachLink(t, func(r *rig) {
		s := r.source(small, "--wait=4", "--slots=16")
		steady, lossy, lossless, follower := r.sink(), r.sink("--policy=drop", "--slots=4"), r.sink("--slots=4"), r.sink("--slots=4", "--follow")
		s.flow(steady)
		frozen := []*sink{lossy, lossless, follower}
		for _, c := range frozen {
			c.more(2)
		}
		for _, c := range frozen {
			r.freeze(c.Process)
		}
		for _, c := range frozen {
			r.awaitLine(s.Process, "evicted", nameOf(c.Process))
		}
		steady.catchUp(s)
		for _, c := range frozen {
			thaw(c.Process)
		}
		// One that was promised every frame does not hide the gap.
		lossless.Exits(1, "evicted this consumer")
		if n := len(lossless.output()); lossless.next() != uint64(n) {
			r.Errorf("its %d frames end at %d", n, lossless.next())
		}
		follower.catchUp(s)
		lossy.catchUp(s)
		sent := s.endShort()
		steady.hasAll(sent)
		lossy.addsUp(sent)
		follower.Signal(syscall.SIGTERM)
		follower.lacks = true
		if own := follower.addsUp(sent); own.Dropped["link_down"] == 0 || !logged(follower.Process, "frames are missing", "before frame") {
			r.Errorf("the follower reports %+v", own)
		}
	})
}

func TestASlowLosslessConsumerIsWaitedFor(t *testing.T) {
	onEachLink(t, func(r *rig) {
		s := r.source(large, "--slots=4")
		c := r.sink("--slots=4")
		s.flow()
		c.more(10)
		c.reading.Lock()
		producer, consumer := r.memory(s.Process), r.memory(c.Process)
		time.Sleep(either(full, 2*time.Minute, grace*3/2))
		if ahead := s.sent.Load() - c.next(); ahead > 4+4+2 { // the rings, and the pipes
			r.Errorf("the producer is %d frames ahead", ahead)
		}
		r.checkMemory("the producer", s.Process, producer, 8)
		r.checkMemory("the consumer", c.Process, consumer, 8)
		c.reading.Unlock()
		c.catchUp(s)
		c.hasAll(s.end())
		r.neverSays(s.Process, "evicted", "link broken")
	})
}

func TestAKilledLosslessConsumerIsEvicted(t *testing.T) { onEachLink(t, killConsumer) }

func killConsumer(r *rig) {
	s := r.source(small, "--wait=2", "--slots=8")
	steady, doomed := r.sink(), r.sink()
	s.flow(steady)
	doomed.more(5)
	killed := time.Now()
	doomed.Kill()
	r.awaitLine(s.Process, "WARN", "evicted", nameOf(doomed.Process), "grace="+grace.String())
	if took := time.Since(killed); took < grace/2 {
		r.Errorf("it was evicted after only %v", took)
	}
	r.logTime("the eviction", killed)
	steady.more(20)
	sent := s.endShort()
	steady.hasAll(sent)
	if a := r.accountOf(sent, doomed.Process); a.State != "evicted" || a.Dropped["unsent"]+a.Unconfirmed == 0 {
		r.Errorf("its account is %+v", a)
	}
}

func TestConsumersThatStopAreNotWaitedFor(t *testing.T) {
	onEachLink(t, func(r *rig) {
		s := r.source(small, "--wait=3", "--slots=8", noEviction)
		steady, interrupted := r.sink(), r.sink()
		s.flow(steady)
		ctx, cancel := context.WithCancel(r.Context())
		defer cancel()
		p := pipeline.New("cancelled")
		p.From(proctest.Subscribe(r, r.nc, stream, stages.OverLink(r.link), stages.Slots(4))).
			To(pipeline.SinkFunc(func(context.Context, pipeline.Frame) error { cancel(); return nil }))
		if err := p.Run(ctx); !errors.Is(err, context.Canceled) {
			r.Errorf("Run returned %v", err)
		}
		interrupted.Signal(syscall.SIGINT)
		interrupted.Exits(0)
		r.awaitLine(s.Process, "consumer finished", nameOf(interrupted.Process))
		steady.more(20)
	})
}

func TestAGroupOutlivesAMember(t *testing.T) {
	onEachLink(t, func(r *rig) {
		s := r.source(small, "--wait=4", "--slots=64")
		var members []*sink
		for range 4 {
			members = append(members, r.sink("--group=workers", "--slots=8"))
		}
		doomed, rest := members[0], members[1:]
		s.flow()
		doomed.more(3)
		r.freeze(doomed.Process) // so that some frames are sure to die with it
		rest[0].more(4)
		doomed.Kill()
		r.awaitLine(s.Process, "evicted", nameOf(doomed.Process))
		members = append(members, r.sink("--group=workers", "--slots=8"))
		for _, c := range members[1:] {
			c.more(3)
		}

		sent := s.endShort()
		lost, seen := r.accountOf(sent, doomed.Process), doomed.output()
		total := accounted(lost)
		for _, c := range members[1:] {
			total += accounted(c.reconcile(sent))
			seen = append(seen, c.output()...)
		}
		slices.Sort(seen)
		if n := len(seen); len(slices.Compact(seen)) != n {
			r.Error("a frame came twice")
		}
		// It may have written a frame that it had not yet confirmed, but never the reverse.
		missing, untold := int(sent.Frames)-len(seen), len(doomed.output())-int(lost.Frames)
		if total != sent.Frames || lost.Unconfirmed == 0 || untold < 0 || missing != int(lost.Unconfirmed+lost.Dropped["unsent"])-untold {
			r.Errorf("%d of %d frames are missing, %d are accounted for, and the dead member's account is %+v", missing, sent.Frames, total, lost)
		}
		r.Logf("of %d frames, %d are missing and %d unconfirmed", sent.Frames, missing, lost.Unconfirmed)
	})
}

func TestAGroupsMembersMustAgree(t *testing.T) {
	r := on(t, "tcp")
	s := r.source(small)
	c := r.sink("--group=workers")
	s.flow(c)
	r.consumer("--group=workers", "--policy=drop").Exits(1, "its members must agree")
	c.more(2)
	c.hasAll(s.end())
}
