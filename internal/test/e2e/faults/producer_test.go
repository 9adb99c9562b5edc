//go:build linux

package faults

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/penstock-go/penstock/internal/stream/control"
	"github.com/penstock-go/penstock/internal/stream/status"
	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
)

// Unpaced and this large, a frame is nearly always on its way.
func TestAKilledProducerLeavesNoHalfFrame(t *testing.T) { onEachLink(t, killProducer) }

func killProducer(r *rig) {
	size := either(onVerbs, 1<<20, 8<<20)
	p := r.pattern(fmt.Sprint("--frame-bytes=", size), "--slots=3", noEviction)
	c := r.consumer("--verify", "--slots=3")
	r.awaitProducer("frames", func(e status.End) bool { return len(e.Peers) > 0 && e.Peers[0].Frames > 3 })
	p.Kill()
	killed := time.Now()
	got := c.Exits(1, "the producer was lost").Report()
	r.logTime("giving up", killed)
	r.neverSays(c, "corrupt")
	if got.Frames <= 3 || got.Bytes != got.Frames*uint64(size) {
		r.Errorf("it reports %+v", got)
	}
}

// As in openucx/ucx#10873: the peer dies in the middle of a message, and nothing says so.
func TestAProducerVanishesMidFrame(t *testing.T) {
	r := on(t, "tcp")
	x := r.relay()
	s := r.source(large, x.flags...)
	c := r.sink("--slots=1", "--connections=1")
	x.cutAfter(2*large + large/2)
	s.flow()
	r.eventually("the cut", x.isCut)
	s.Kill()
	killed := time.Now()
	c.Exits(1, "the link was silent", "the producer was lost")
	r.logTime("giving up", killed)
	if n := len(c.output()); n != 2 || c.Report().Frames != 2 {
		t.Errorf("it wrote %d frames of two and a half, and reports %+v", n, c.Report())
	}
}

func TestAFailingProducerEndsItsConsumersAfterTheirWholeFrames(t *testing.T) {
	onEachLink(t, func(r *rig) {
		s := r.source(small, noEviction)
		c := r.sink("--slots=2")
		for range 10 {
			testenv.NoError(r, s.write())
		}
		_, err := s.in.WriteString(frameLine + "half")
		testenv.NoError(r, errors.Join(err, s.in.Close()))
		s.Exits(1)
		c.Exits(1, "it failed")
		if n := len(c.output()); n != 10 {
			r.Errorf("it wrote %d frames", n)
		}
	})
}

func TestAFollowerTakesUpEachNextProducer(t *testing.T) {
	onEachLink(t, func(r *rig) {
		raw, y4m := filepath.Join(r.TempDir(), "out.raw"), filepath.Join(r.TempDir(), "out.y4m")
		anyFormat := r.consumer("--follow", "--slots=4").AwaitLog("waiting for a producer")
		toRaw := r.consumer(raw, "--follow", "--slots=4").AwaitLog("waiting for a producer")
		toY4M := r.consumer(y4m, "--follow", "--slots=4").AwaitLog("waiting for a producer")
		var want []byte
		var first holdings
		// A frozen producer is like one whose host has died: neither its link nor NATS says so.
		for i, end := range []func(*proctest.Process){(*proctest.Process).Kill, r.freeze, (*proctest.Process).Kill, nil} {
			size, started := small*max(i, 1), time.Now()
			s := r.source(size, noEviction, "--slots=8", either(i < 2, "--wait=3", "--wait=1"))
			for n := range uint64(3) {
				testenv.NoError(r, s.write())
				if i < 2 {
					want = appendFrame(want, n, size)
				}
			}
			r.eventually("the next producer's frames", func() bool {
				time.Sleep(50 * time.Millisecond) // ends limit their answers
				ends, _ := status.Ask(r.Context(), r.control(), status.Query{}, 300*time.Millisecond)
				return slices.ContainsFunc(ends, func(e status.End) bool {
					return e.Process.PID == anyFormat.Cmd.Process.Pid && e.Frames == uint64(3*(i+1))
				})
			})
			r.logTime(fmt.Sprint("switching to producer ", i), started)
			switch i {
			case 0:
				first = r.holdings(anyFormat)
				fallthrough
			case 1:
				r.eventually("the files", func() bool {
					got, _ := os.ReadFile(raw)
					info, err := os.Stat(y4m)
					return bytes.Equal(got, want) && err == nil && int(info.Size()) == len(y4mHeader(small))+3*(i+1)*(len(frameLine)+small)
				})
			case 2:
				toY4M.Exits(1, "a Y4M file holds one format")
				toRaw.Exits(1, "raw bytes would not show where")
			}
			if end != nil {
				end(s.Process)
			}
		}
		r.eventually("the old rings to be given up", func() bool { return r.holdings(anyFormat).within(first) })
		anyFormat.Signal(syscall.SIGTERM)
		if got := anyFormat.Exits(0).Report(); got.Frames != 12 || got.Bytes != 3*(1+1+2+3)*small {
			r.Errorf("it reports %+v", got)
		}
	})
}

func TestAFollowerOutlivesAProducerThatDiesAsItJoins(t *testing.T) {
	r := on(t, "tcp")
	x := r.relay()
	x.cutAfter(1)
	doomed := r.source(small, x.flags...)
	c := r.tap(r.newConsumer("-", "--follow"))
	r.eventually("the consumer's hello", x.isCut)
	doomed.Kill()
	x.reset(func(*wire) bool { return true })
	r.source(small).flow()
	c.more(3)
}

func TestAFrozenProducerIsGivenUpOrResumed(t *testing.T) { onEachLink(t, freezeProducer) }

func freezeProducer(r *rig) {
	s := r.source(small, "--wait=2", "--slots=8")
	plain, follower := r.sink("--slots=4"), r.sink("--slots=4", "--follow")
	s.flow()
	plain.more(3)

	r.freeze(s.Process)
	plain.AwaitLog("link broken")
	thaw(s.Process)
	plain.catchUp(s)

	r.freeze(s.Process)
	plain.Exits(1, "the producer was lost")
	if n := len(plain.output()); plain.next() != uint64(n) {
		r.Errorf("its %d frames end at %d", n, plain.next())
	}
	thaw(s.Process)
	r.awaitLine(s.Process, "evicted", nameOf(plain.Process))
	follower.catchUp(s)
	sent := s.endShort()
	follower.Signal(syscall.SIGTERM)
	follower.hasAll(sent)
}

// A holder is a sink that may keep every slot for as long as its test takes.
type holder pipeline.Handler

func (h holder) OpenSink(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	env.ReleasesLater()
	return pipeline.Handler(h), nil
}

// A local producer writes to the consumer's ring by itself, and cannot be made to stop.
func TestAProducerThatWakesChangesNoHeldFrame(t *testing.T) {
	onEachLink(t, func(r *rig) {
		const slots = 8
		var mu sync.Mutex
		held := map[pipeline.Frame][]byte{}
		holds := func(n int) func() bool {
			return func() bool {
				mu.Lock()
				defer mu.Unlock()
				return len(held) == n
			}
		}
		p := pipeline.New("holder")
		p.From(proctest.Subscribe(r, r.nc, stream, stages.OverLink(r.link), stages.Slots(slots), stages.Follow())).
			To(holder(func(_ context.Context, f pipeline.Frame) error {
				mu.Lock()
				defer mu.Unlock()
				if len(held) < slots/2 || f.Sequence() >= 1e6 {
					held[f.Retain()] = bytes.Clone(f.Data().Bytes())
				}
				return nil
			}))
		ended := make(chan error, 1)
		go func() { ended <- p.Run(r.Context()) }()

		// It freezes with credit for half of the ring, and wakes with frames that are overdue.
		old := r.pattern("--frame-bytes=65536", "--fps=20", "--slots=8")
		r.awaitProducer("frames", func(e status.End) bool { return len(e.Peers) > 0 && e.Peers[0].Frames > slots })
		r.freeze(old)
		r.pattern("--frame-bytes=65536", "--first-sequence=1000000", "--slots=8")
		r.eventually("a whole ring of the next producer's frames", holds(slots/2+slots))
		thaw(old)
		old.Exits(1, "already has a producer")

		p.Drain()
		testenv.NoError(r, <-ended)
		for f, was := range held {
			if !bytes.Equal(f.Data().Bytes(), was) {
				r.Errorf("frame %d has changed", f.Sequence())
			}
			f.Release(nil)
		}
	})
}

func TestASecondProducerIsRefused(t *testing.T) {
	r := on(t, "tcp")
	s := r.source(small)
	c := r.sink()
	s.flow(c)
	r.pattern().Exits(1, "already has a producer, "+nameOf(s.Process))
	c.more(2)
	c.hasAll(s.end())
}

func TestOfProducersThatStartTogetherOneStays(t *testing.T) {
	r := on(t, "tcp")
	// With a listener that never answers, each waits for the others, and finds none.
	r.overhear(r.control().Subject(control.VerbDescribe))
	var rivals []*proctest.Process
	for range 4 {
		rivals = append(rivals, r.pattern("--frames=3", "--frame-bytes=64"))
	}
	r.eventually("all but one to give up", func() bool {
		gone := 0
		for _, p := range rivals {
			gone += either(p.Exited(), 1, 0)
		}
		return gone >= len(rivals)-1
	})
	if n := r.consumer("--verify", "--timeout=30s").Exits(0).Report().Frames; n != 3 {
		t.Errorf("%d frames", n)
	}
}
