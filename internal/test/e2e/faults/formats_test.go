//go:build linux

package faults

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

// With no eviction, a producer that waited for the frozen or the killed consumer would never go on.
func TestANewRingWaitsForLosslessConsumersOnly(t *testing.T) {
	onEachLink(t, resizeBesideLossyConsumers)
}

func resizeBesideLossyConsumers(r *rig) {
	r.resizing = true
	s := r.source(small, "--wait=3", "--slots=16", noEviction)
	recorder, frozen, killed := r.sink("--slots=4"), r.sink("--policy=drop", "--slots=4"), r.sink("--policy=latest", "--slots=4")
	s.send(5)
	recorder.await("the first format", func() bool { return recorder.next() == 5 })
	r.freeze(frozen.Process)
	killed.Kill()

	// The recorder is slow to rejoin, and a viewer is quick to join.
	r.freeze(recorder.Process)
	s.change(1)
	s.send(1)
	viewer := r.sink("--policy=latest", "--slots=4")
	thaw(recorder.Process)
	for range 3 {
		s.send(20)
		s.change(1)
	}
	s.flow()
	thaw(frozen.Process)
	for _, c := range []*sink{recorder, frozen, viewer} {
		c.catchUp(s)
	}
	s.closeInput()
	if own := recorder.Exits(0).Report(); uint64(len(recorder.output())) != s.sent.Load() || own.Reconnects > 0 {
		r.Errorf("of %d frames, the recorder reports %+v", s.sent.Load(), own)
	}
	if own := frozen.Exits(0).Report(); own.Offered != s.sent.Load() || own.Frames != uint64(len(frozen.output())) {
		r.Errorf("of %d frames, the frozen consumer reports %+v", s.sent.Load(), own)
	}
}

func TestANewRingNeedsNoNATS(t *testing.T) { onEachLink(t, resizeWithoutNATS) }

func resizeWithoutNATS(r *rig) {
	r.resizing = true
	s := r.source(small, "--wait=3", "--slots=16", noEviction)
	lossless, member, lossy := r.sink("--slots=4"), r.sink("--group=g", "--slots=4"), r.sink("--policy=drop", "--slots=16")
	r.server.Kill()
	for i := range uint64(20) {
		s.change(int(i % 2))
		s.send(2)
		// Two frames are within the lossy consumer's share, so they wait for it while it moves.
		lossy.await("both frames", func() bool { return lossy.next() == 2*(i+1) })
	}
	sent := s.end()
	for _, c := range []*sink{lossless, member, lossy} {
		if n := c.hasAll(sent).Reconnects; n > 0 {
			r.Errorf("%d reconnections", n)
		}
		r.neverSays(c.Process, "link broken")
	}
	r.neverSays(s.Process, "link broken")
}

func TestAFormatThatFitsKeepsTheConnection(t *testing.T) {
	onEachLink(t, func(r *rig) {
		s, c := r.source(small, "--slots=8"), r.sink("--slots=8")
		for range 20 {
			s.change(0)
			s.send(2)
		}
		if c.hasAll(s.end()); strings.Count(s.Log(), "consumer=") != 2 { // it joined, and finished
			r.Error("the consumer made more than one connection")
		}
	})
}

// vita streams one of the shared cases into a SigMF recording.
func (r *rig) vita(name string) (producer, consumer *proctest.Process, recording string) {
	recording = filepath.Join(r.TempDir(), "out.sigmf-meta")
	return r.newProducer(testenv.Sample(r.T, "../cases/"+name+"/in.pcap"), "--protocol=vita49", noEviction).Start(), r.consumer(recording), recording
}

func TestNineRetunesAreOneJoin(t *testing.T) {
	producer, consumer, recording := on(t, "local").vita("retune-rejoins")
	consumer.Exits(0)
	captures := proctest.ReadJSON[struct{ Captures []any }](t, recording).Captures
	if connections := strings.Count(producer.Exits(0).Log(), "policy=lossless"); len(captures) != 10 || connections != 1 {
		t.Errorf("%d captures, over %d connections", len(captures), connections)
	}
}

func TestAConsumerThatCannotTakeTheNewFormatIsNotWaitedFor(t *testing.T) {
	producer, consumer, _ := on(t, "local").vita("format-change-10s-wait")
	consumer.Exits(1, "a SigMF recording holds one kind")
	producer.Exits(exitMissing, "consumer failed")
}
