package main

import (
	"testing"

	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/driver/verbs/verbstest"
)

// The lab runs the example on host memory. This test runs its GPU branches on a mock GPU and NIC. The example exits if it
// fails.
func TestWithDeviceMemory(t *testing.T) {
	for _, mode := range []string{"dmabuf", "peermem"} {
		t.Run(mode, func(t *testing.T) {
			cudatest.Install(t)
			fabric := verbstest.Install(t)
			fabric.AttachGPU(t, verbstest.GPUOptions{Withhold: true})
			fabric.NICs[0].NoDMABuf, fabric.NICs[0].NoPeerMem = mode != "dmabuf", mode != "peermem"
			main()
			if c := fabric.Counts(); c.Requests != 1 || c.Flushes != 1 {
				t.Errorf("counts %+v", c)
			}
		})
	}
}
