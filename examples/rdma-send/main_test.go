package main

import (
	"testing"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/driver/verbs/verbstest"
)

// The lab runs the example on Soft-RoCE, with host memory. This test runs its GPU branches against the mock NIC, with the mock
// GPU and with a real one. The example exits if it fails.
func TestGPUMemoryOnMockNIC(t *testing.T) {
	for _, mode := range []string{"dmabuf", "peermem"} {
		t.Run(mode, func(t *testing.T) {
			cudatest.Both(t, func(t *testing.T, _ *gpu.Device) {
				fabric := verbstest.Install(t)
				fabric.AttachGPU(t, verbstest.GPUOptions{Withhold: true})
				fabric.NICs[0].NoDMABuf, fabric.NICs[0].NoPeerMem = mode != "dmabuf", mode != "peermem"
				main()
				if c := fabric.Counts(); c.Requests != len(lengths) || c.Flushes != len(lengths) {
					t.Errorf("counts %+v", c)
				}
			})
		})
	}
}
