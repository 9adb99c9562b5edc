package main

import (
	"testing"

	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/driver/verbs/verbstest"
)

// The lab runs the example on host memory. This runs its GPU branches, on doubles; it exits if it fails.
func TestWithDeviceMemory(t *testing.T) {
	for _, mode := range []string{"dmabuf", "peermem"} {
		t.Run(mode, func(t *testing.T) {
			cudatest.Install(t)
			fabric := verbstest.Install(t)
			fabric.AttachGPU(t, verbstest.GPUOptions{Withhold: true})
			fabric.Cards[0].NoDMABuf, fabric.Cards[0].NoPeerMem = mode != "dmabuf", mode != "peermem"
			main()
			if c := fabric.Counts(); c.Requests != 1 || c.Flushes != 1 {
				t.Errorf("counts %+v", c)
			}
		})
	}
}
