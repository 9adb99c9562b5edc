package stages_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/cuda"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/driver/verbs/verbstest"
	"github.com/penstock-go/penstock/stages"
)

func TestCheckDirectOnGPU(t *testing.T) {
	cudatest.Both(t, func(t *testing.T, _ *gpu.Device) {
		blocked, old, good := verbstest.NewNIC("blocked", "192.0.2.1"), verbstest.NewNIC("old", "192.0.2.2"), verbstest.NewNIC("good", "192.0.2.3")
		blocked.NoPeerMem, blocked.Faults, old.NoDMABuf = true, map[verbstest.Method]verbstest.Fault{verbstest.DMABuf: verbstest.Silent}, true
		device := verbstest.Install(t, blocked, good, old).AttachGPU(t, verbstest.GPUOptions{Withhold: true})
		for nic, want := range map[string]string{"": "good:1 dmabuf", "old": "old:1 peermem", "good:1": "good:1 dmabuf"} {
			if path, err := stages.CheckDirect(t.Context(), device, nic); path.Card+" "+path.Mode != want || err != nil {
				t.Errorf("NIC %q gives %s, %s, %v; want %s", nic, path.Card, path.Mode, err, want)
			}
		}
		notDirect(t, device, "blocked", "no dmabuf", "with the wrong bytes", "ACS", "no peermem", "bad address")
		notDirect(t, device, "mlx5_9", "this machine has blocked:1, good:1, old:1")
	})
}

func TestCheckDirectWithoutGPUDirect(t *testing.T) {
	mock := cudatest.Install(t)
	mock.Attributes[cuda.GPUDirect] = 0
	notDirect(t, mock.Device(t), "", "has no GPUDirect RDMA", "data-centre")
}

func notDirect(t *testing.T, device *gpu.Device, nic string, words ...string) {
	t.Helper()
	_, err := stages.CheckDirect(t.Context(), device, nic)
	for _, word := range words {
		if !errors.Is(err, stages.ErrNoPath) || !strings.Contains(err.Error(), word) {
			t.Errorf("NIC %q: the error %v does not say %q", nic, err, word)
		}
	}
}
