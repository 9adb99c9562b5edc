//go:build linux

package faults

import (
	"testing"

	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
)

// A dead or frozen process's GPU memory is mapped by its peer, and a reset meets copies that are under way.
func TestFaultsWithRingsOnTheGPU(t *testing.T) {
	cudatest.Real(t)
	for _, test := range []struct {
		name, link string
		run        func(*rig)
	}{
		{"a killed producer", "local", killProducer},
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

func TestStagedCopiesAreFencedAtAReset(t *testing.T) {
	r := on(t, "tcp")
	r.onGPU, r.mockGPU = true, true
	resetMidFrame(r)
}
