//go:build linux

package faults

import (
	"fmt"
	"testing"

	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/stream/status"
)

// A dead or frozen process's GPU memory is mapped by its peer, and a reset meets copies that are under way.
func TestFaultsWithRingsOnTheGPU(t *testing.T) {
	cudatest.Real(t)
	for _, test := range []struct {
		name, link string
		run        func(*rig)
	}{
		{"a killed producer", "local", killProducer},
		{"a producer killed with a copy queued", "local", killProducerMidCopy},
		{"a killed consumer", "local", killConsumer},
		{"a frozen producer", "local", freezeProducer},
		{"a producer frozen in a probe", "local", freezeProducerInProbe},
		{"a consumer frozen before a probe", "local", freezeConsumerBeforeProbe},
		{"a consumer frozen in a probe", "local", freezeConsumerInProbe},
		{"sharers that wake after eviction", "local", wakeSharers},
		{"killed sharers", "local", killSharers},
		{"a sharer's lost producer", "local", loseLender},
		{"a killed producer", "tcp", killProducer},
		{"a producer frozen in a probe", "tcp", freezeProducerInProbe},
		{"a consumer frozen in a probe", "tcp", freezeConsumerInProbe},
		{"resets", "tcp", resetMidFrame},
		{"a site's churn", "local", churnSite},
		{"new rings beside lossy consumers", "local", resizeBesideLossyConsumers},
		{"new rings without NATS", "local", resizeWithoutNATS},
		{"new rings without NATS", "tcp", resizeWithoutNATS},
	} {
		t.Run(test.link+"/"+test.name, func(t *testing.T) {
			r := on(t, test.link)
			r.onGPU = true
			test.run(r)
		})
	}
}

// The producer is paced, so it copies each frame early, and the frames are so large that the GPU is seldom without one. The
// consumer polls, so it checks each frame as soon as the GPU has signalled it.
func killProducerMidCopy(r *rig) {
	const size = 256 << 20
	p := r.pattern(fmt.Sprint("--frame-bytes=", size), "--fps=1000", "--slots=3", noEviction)
	c := r.consumer("--verify", "--busy-poll", "--slots=3")
	r.awaitProducer("frames", func(e status.End) bool { return len(e.Peers) > 0 && e.Peers[0].Frames > 20 })
	p.Kill()
	got := c.Exits(1, "the producer was lost").Report()
	r.neverSays(c, "corrupt")
	if got.Frames <= 20 || got.Bytes != got.Frames*size {
		r.Errorf("it reports %+v", got)
	}
}

// The benchmarks' rate depends on it. Frames of 1 MiB usually get 16 slots.
func TestThePatternOnAGPUGetsARingForFullSpeed(t *testing.T) {
	r := on(t, "local")
	r.onGPU, r.mockGPU = true, true
	p := r.pattern("--frame-bytes=1048576")
	if got := r.awaitProducer("its ring", func(e status.End) bool { return e.Slots > 0 }).Slots; got != 32 {
		t.Errorf("its ring has %d slots", got)
	}
	p.Kill()
}

func TestStagedCopiesAreFencedAtAReset(t *testing.T) {
	r := on(t, "tcp")
	r.onGPU, r.mockGPU = true, true
	resetMidFrame(r)
}
