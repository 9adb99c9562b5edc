package linktest

import (
	"testing"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/link"
)

// RunEverywhere runs the suite between host rings, and with a GPU ring at either end or both. Such an
// end must report the given mode.
func RunEverywhere(t *testing.T, s Setup, mode string) {
	between := func(name string, t *testing.T, from, to gpu.Memory) {
		s.From, s.To = from, to
		s.Want = link.Path{Link: s.Kind.Name, Producer: link.Mode(from, mode), Consumer: link.Mode(to, mode)}
		t.Run(name, func(t *testing.T) { Run(t, s) })
	}
	between("host-host", t, gpu.Host, gpu.Host)
	cudatest.Both(t, func(t *testing.T, d *gpu.Device) {
		between("gpu-gpu", t, d.Memory(), d.Memory())
		between("gpu-host", t, d.Memory(), gpu.Host)
		between("pinned-gpu", t, d.Pinned(), d.Memory())
	})
}
