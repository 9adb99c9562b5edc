//go:build linux

package faults

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"github.com/penstock-go/penstock/internal/stream/status"
	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

// The ways in which a frame could go missing without a word, or be counted wrongly.

// evictionOf returns the start of the producer's warning.
func evictionOf(c *sink) string {
	return fmt.Sprintf(`it was silent for the grace period" stream=%s consumer=%s `, stream, nameOf(c.Process))
}

func (r *rig) awaitFrames(n uint64) {
	r.Helper()
	r.awaitProducer(fmt.Sprint(n, " frames"), func(e status.End) bool { return e.Frames+proctest.Total(e.Dropped)-e.Dropped["no_consumer"] >= n })
}

// The producer admits the consumer, which never hears so.
func TestAConsumerThatIsCutOffAsItJoinsDoesNotStartAfresh(t *testing.T) {
	r := on(t, "tcp")
	x := r.relay()
	x.setMute(true)
	s := r.source(small, append(x.flags, "--slots=8")...)
	s.flow()
	c := r.tap(r.newConsumer("-"))
	s.AwaitLog("consumer joined")
	x.cutAfter(0)
	x.setMute(false)
	s.AwaitLog(evictionOf(c))
	x.restore()
	if c.Exits(1, "evicted this consumer"); len(c.output()) > 0 {
		t.Errorf("it wrote the frames %v", c.output())
	}
	s.endShort()
}

func TestALosslessConsumerCountsTheSourcesDrops(t *testing.T) {
	onEachLink(t, func(r *rig) {
		s := r.source(small, "--live", "--wait=1", "--slots=4", noEviction)
		c := r.sink("--policy=lossless", "--slots=4")
		s.send(1)
		c.await("the first frame", func() bool { return c.count() == 1 })
		r.freeze(c.Process)
		s.send(50)
		r.awaitFrames(51)
		thaw(c.Process)
		s.flow()
		c.catchUp(s)
		s.closeInput()
		sent := s.Exits(0).ProducerReport() // a consumer's own exit 4 is no failure of it
		c.lacks = true
		own := c.reconcile(sent)
		if lost := sent.Dropped["source_overrun"]; lost == 0 || own.Dropped["source_overrun"] != lost || own.Offered != s.sent.Load() {
			r.Errorf("of %d frames the source lost %d, and the consumer reports %+v", s.sent.Load(), lost, own)
		}
	})
}

// At 25 frames a second, five seconds are 125 frames. A ring for these would otherwise have 64.
func TestARecorderOfALiveStreamRidesOutAStallOrSaysWhereItDidNot(t *testing.T) {
	for frames, code := range map[int]int{120: 0, 140: exitMissing} {
		t.Run(fmt.Sprint(frames), func(t *testing.T) {
			r := on(t, "local")
			s, out := r.source(large, "--live", "--wait=1", "--slots=512", noEviction), filepath.Join(t.TempDir(), "out.y4m")
			c := r.consumer(out).AwaitLog("msg=joined")
			r.freeze(c)
			s.send(frames)
			r.awaitFrames(uint64(frames))
			thaw(c)
			r.awaitProducer("a free slot", func(e status.End) bool { return e.Peers[0].Frames > 0 })
			s.send(1)
			s.end()
			own := c.Exits(code, either(code == 0, "none dropped", "15 before frame 140")).Report()
			file, err := os.Open(out)
			testenv.NoError(r, err)
			defer file.Close()
			var written uint64
			if testenv.NoError(r, readFrames(file, func(uint64) error { written++; return nil })); written != own.Frames || written != uint64(min(frames, 125)+1) {
				t.Errorf("the file has %d frames, and the report is %+v", written, own)
			}
		})
	}
}

func TestALoneConsumerThatIsEvicted(t *testing.T) {
	evict := func(r *rig, args ...string) (*source, *sink) {
		s, c := r.source(small, "--slots=8"), r.sink(append(args, "--slots=4")...)
		s.flow()
		c.more(2)
		r.freeze(c.Process)
		s.AwaitLog(evictionOf(c))
		r.awaitFrames(s.sent.Load() + 5)
		thaw(c.Process)
		return s, c
	}
	t.Run("fails if it is all of a lossless group", func(t *testing.T) {
		s, c := evict(on(t, links[0]), "--group=g", "--policy=lossless")
		c.Exits(1, "evicted this consumer")
		s.endShort()
	})
	t.Run("says so if it follows, and its producer has gone", func(t *testing.T) {
		r := on(t, links[0])
		s, c := r.source(small, "--slots=8"), r.sink("--follow", "--slots=4")
		s.flow()
		c.more(2)
		r.freeze(c.Process)
		s.AwaitLog(evictionOf(c))
		s.endShort()
		thaw(c.Process)
		c.AwaitLog("waiting for the next producer").Signal(syscall.SIGTERM)
		c.Exits(exitMissing, "this consumer was evicted")
	})
	t.Run("counts what it missed if it is lossy", func(t *testing.T) {
		s, c := evict(on(t, links[0]), "--policy=drop")
		c.catchUp(s)
		if own := c.addsUp(s.end()); own.Dropped["link_down"] < 5 {
			t.Errorf("it reports %+v", own)
		}
	})
}

// blocked starts a consumer whose output takes nothing after its first frame.
func (r *rig) blocked(args ...string) *sink {
	c := r.sink(args...)
	c.reading.Lock()
	r.Cleanup(c.reading.Unlock)
	return c
}

func TestFramesInADeadMembersRingAreUnconfirmed(t *testing.T) {
	onEachLink(t, func(r *rig) {
		s := r.source(large, "--wait=2", "--slots=16")
		stuck, working := r.blocked("--group=g", "--slots=4"), r.sink("--group=g", "--slots=4")
		s.send(20)
		s.closeInput()
		working.Exits(0)
		stuck.Kill()
		sent := s.endShort()
		// Its first frame may have been read from the pipe.
		if lost := r.accountOf(sent, stuck.Process); lost.Unconfirmed < 3 || lost.Frames > 1 || lost.Offered+uint64(len(working.output())) != 20 {
			r.Errorf("its account is %+v", lost)
		}
	})
}

func TestAReplacementTakesTheBacklog(t *testing.T) {
	onEachLink(t, func(r *rig) {
		s := r.source(large, "--slots=32", "--grace="+(3*grace).String())
		stuck := r.blocked("--group=g", "--slots=2")
		s.send(20)
		s.closeInput()
		r.awaitFrames(20)
		stuck.Kill()
		frames := r.sink("--group=g", "--slots=4").output()
		sent := s.endShort()
		if lost := r.accountOf(sent, stuck.Process); len(frames) < 17 || lost.Offered+uint64(len(frames)) != 20 || len(sent.Groups[0].Dropped) > 1 {
			r.Errorf("the replacement has %v, and the producer reports %+v", frames, sent)
		}
	})
}

// A consumer that fails is not one that leaves. Either way every frame is in a count, which proctest checks.
func TestTheOnlyConsumerOfAFileEndsEarly(t *testing.T) {
	for name, c := range map[string]struct {
		args               []string
		consumer, producer int
		frames             uint64
	}{
		"it has enough":        {[]string{"--frames=10"}, 0, 0, 10},
		"its group has enough": {[]string{"--frames=10", "--group=g"}, 0, 0, 10},
		"its disk is full":     {[]string{"-"}, 1, exitMissing, 0},
	} {
		t.Run(name, func(t *testing.T) {
			r := on(t, links[0])
			p := r.pattern("--frames=2000", "--frame-bytes=64", noEviction)
			consumer := r.newConsumer(append(c.args, "--slots=8")...)
			disk, err := os.OpenFile("/dev/full", os.O_WRONLY, 0)
			testenv.NoError(r, err)
			defer disk.Close()
			consumer.Cmd.Stdout = disk
			own, sent := consumer.Start().Exits(c.consumer).Report(), p.Exits(c.producer).ProducerReport()
			if a := sent.Consumers[0]; own.Frames != c.frames || a.Frames != c.frames || a.Offered+sent.Dropped["no_consumer"] != 2000 ||
				a.State != either(c.consumer == 0, "ended", "failed") {
				t.Errorf("it reports %+v, and its producer %+v", own, sent)
			}
		})
	}
}

func TestAFilteredFrameIsCountedOnce(t *testing.T) {
	r := on(t, links[0])
	s, c := r.source(small, "--slots=8"), r.sink("--process=every:10", "--slots=8")
	s.send(100)
	if own := c.addsUp(s.end()); own.Frames != 10 || own.Dropped["filtered"] != 90 {
		t.Errorf("it reports %+v", own)
	}
}

func TestALossyGroupsDropsAreNoMembers(t *testing.T) {
	r := on(t, links[0])
	s := r.source(small, "--wait=3", "--slots=64", noEviction)
	var members []*sink
	for range 3 {
		c := r.sink("--group=g", "--policy=drop", "--slots=2")
		r.freeze(c.Process)
		members = append(members, c)
	}
	s.send(20)
	r.awaitFrames(20)
	for _, c := range members {
		thaw(c.Process)
	}
	sent := s.end()
	for _, c := range members {
		if own := c.reconcile(sent); own.Frames != 2 || len(own.Dropped) > 0 || own.GroupDropped["no_credit"] != 14 {
			t.Errorf("a member reports %+v", own)
		}
	}
	if g := sent.Groups[0]; g.Offered != 20 || g.Frames != 6 || g.Dropped["no_credit"] != 14 {
		t.Errorf("the group's report is %+v", g)
	}
}

// Two frames are on the link when it stalls. Of the rest, only the newest may follow them.
func TestLatestSendsNoOldFrameOverASlowLink(t *testing.T) {
	r := on(t, "tcp")
	x := r.relay()
	s := r.source(64*width, append(x.flags, "--slots=64", noEviction)...)
	c := r.sink("--policy=latest")
	x.cutAfter(0)
	s.send(30)
	r.awaitFrames(30)
	x.restore()
	c.addsUp(s.end())
	if frames := c.output(); !slices.Contains(frames, 29) || slices.ContainsFunc(frames, func(n uint64) bool { return n > 1 && n != 29 }) {
		t.Errorf("it got the frames %v", frames)
	}
	if crossed := x.carried() / s.size; crossed > 3 {
		t.Errorf("%d frames crossed the link", crossed)
	}
}
