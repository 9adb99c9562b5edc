//go:build linux

package faults

import (
	"slices"
	"testing"

	"github.com/penstock-go/penstock/internal/stream/status"
)

// The ends believe that they have cores to spare, so they poll shared memory while frames flow fast, and sleep in between.
// Heartbeats alone would move 16 frames a second through these rings, so the waits also show that no wake-up is lost.
func TestEndsThatPollSharedMemoryNoticeAFrozenPeer(t *testing.T) {
	r := on(t, "local")
	const cores = "GOMAXPROCS=8"
	p := r.newProducer("pattern", "--verify", "--frame-bytes=64", "--slots=4", "--wait=2").Env(cores).Start()
	steady, frozen := r.newConsumer("--verify").Env(cores).Start(), r.newConsumer("--verify").Env(cores).Start()
	awaitFrames := func(n uint64) (now uint64) {
		r.awaitProducer("frames", func(e status.End) bool {
			if i := slices.IndexFunc(e.Peers, func(p status.Peer) bool { return p.Process == nameOf(steady) }); i >= 0 {
				now = e.Peers[i].Frames
			}
			return now >= n
		})
		return now
	}
	awaitFrames(3000)
	r.freeze(frozen)
	r.awaitLine(p, "WARN", "evicted", nameOf(frozen))
	frames := awaitFrames(awaitFrames(0) + 3000)

	r.freeze(p)
	got := steady.Exits(1, "the producer was lost").Report()
	r.neverSays(steady, "corrupt")
	if got.Frames < frames || got.Bytes != got.Frames*64 {
		r.Errorf("it reports %+v, and the producer had counted %d frames", got, frames)
	}
}
