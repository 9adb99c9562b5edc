package doctor

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/driver/verbs/verbstest"
	"github.com/penstock-go/penstock/internal/host/pci"
	"github.com/penstock-go/penstock/internal/host/sysfs"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

// tree makes a machine's files.
func tree(t *testing.T, files map[string]string) *sysfs.Tree {
	root := t.TempDir()
	for name, text := range files {
		path := filepath.Join(root, name)
		testenv.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
		testenv.NoError(t, os.WriteFile(path, []byte(text), 0o644))
	}
	return sysfs.Open(root)
}

// The NIC is a mock, which moves real bytes in and out of the GPU's memory.
func TestTrialsFindTheModeThatWorksOnGPU(t *testing.T) {
	type faults = map[verbstest.Method]verbstest.Fault
	const dmabuf, peermem = "try.gpu0.mock0:1.dmabuf", "try.gpu0.mock0:1.peermem"
	for name, c := range map[string]struct {
		nic verbstest.NIC
		expectation
	}{
		"all is well": {verbstest.NIC{}, expectation{byDMABuf, nil, map[string]string{dmabuf: "ok", peermem: "ok", "mock0:1.dmabuf": "ok driver supports dma-buf"}}},
		"no dma-buf":  {verbstest.NIC{NoDMABuf: true}, expectation{byPeerMem, nil, map[string]string{dmabuf: "warn rdma-core 34", "mock0:1.dmabuf": "warn"}}},
		"writes land nowhere, or fail": {
			verbstest.NIC{Faults: faults{verbstest.DMABuf: verbstest.Silent, verbstest.PeerMem: verbstest.Loud}},
			expectation{staged, [][]string{{"ACS"}}, map[string]string{dmabuf: "fail with the wrong bytes", peermem: "fail status 4"}},
		},
	} {
		t.Run(name, func(t *testing.T) {
			cudatest.Both(t, func(t *testing.T, _ *gpu.Device) {
				fabric := verbstest.Install(t, verbstest.NewNIC("mock0", "192.0.2.1"))
				fabric.NICs[0].NoDMABuf, fabric.NICs[0].Faults = c.nic.NoDMABuf, c.nic.Faults
				fabric.AttachGPU(t, verbstest.GPUOptions{Withhold: true})
				c.check(t, Diagnose(Gather(t.Context(), tree(t, nil), Choice{GPU: new(0)}, Ask)))
			})
		})
	}
}

func TestAFartherNICIsTriedIfTheFirstIsNotDirect(t *testing.T) {
	cudatest.Install(t)
	first, second := verbstest.NewNIC("first", "192.0.2.1"), verbstest.NewNIC("second", "192.0.2.2")
	first.NoDMABuf, first.NoPeerMem = true, true
	verbstest.Install(t, first, second).AttachGPU(t, verbstest.GPUOptions{})
	r := Diagnose(Gather(t.Context(), tree(t, nil), Choice{}, Ask))
	expectation{byDMABuf, nil, map[string]string{"try.gpu0.first:1.dmabuf": "warn"}}.check(t, r)
	wantWords(t, "the reason", r.BestPath.Why, "--device second:1")
}

func TestSavedFactsGiveTheSameReportAndHoldNoSecrets(t *testing.T) {
	cudatest.Install(t)
	verbstest.Install(t).AttachGPU(t, verbstest.GPUOptions{})
	machine := tree(t, map[string]string{
		"proc/sys/kernel/osrelease":  "6.8.0\n",
		"proc/driver/nvidia/version": "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  580.65.06  Release Build  (SECRET@builder)  Sun Jul 27\nGCC version: 12\n",
		"proc/self/environ":          "NATS_TOKEN=SECRET\x00KUBERNETES_SERVICE_HOST=SECRET\x00",
		"proc/self/limits":           "Max open files            1024                 4096                 files\nMax locked memory         8388608              unlimited            bytes\n",
		"proc/kallsyms":              "SECRET T ib_register_peer_memory_client\t[ib_uverbs]\n",
	})
	facts := Gather(t.Context(), machine, Choice{}, Ask)
	live := diagnose(facts, machine).String()
	wantWords(t, "the report", live, "580.65.06 with the open kernel module|limited to 8 MiB|Kubernetes|GID 3, 192.0.2.1")

	path := filepath.Join(t.TempDir(), "facts.json")
	encoded, err := facts.Encode()
	testenv.NoError(t, err)
	testenv.NoError(t, os.WriteFile(path, encoded, 0o666))
	loaded, err := Load(path)
	testenv.NoError(t, err)
	if Diagnose(loaded).String() != live {
		t.Errorf("live:\n%s\nsaved:\n%v", live, Diagnose(loaded))
	}
	if text, _ := os.ReadFile(path); strings.Contains(string(text), "SECRET") {
		t.Errorf("a secret was saved:\n%s", text)
	}
}

func TestACrashCostsOneTrial(t *testing.T) {
	cudatest.Install(t)
	verbstest.Install(t, verbstest.NewNIC("mock0", "192.0.2.1")).AttachGPU(t, verbstest.GPUOptions{})
	ask := func(ctx context.Context, q Question, answer func(Answer)) error {
		if len(q.Trials) > 0 && q.Trials[0].Mode == "dmabuf" {
			return errors.New("it crashed (signal: segmentation fault)")
		}
		return Ask(ctx, q, answer)
	}
	expectation{byPeerMem, nil, map[string]string{"try.gpu0.mock0:1.dmabuf": "warn segmentation fault|dmesg"}}.
		check(t, Diagnose(Gather(t.Context(), tree(t, nil), Choice{}, ask)))
}

func TestChildThatHangsIsLeftBehind(t *testing.T) {
	err := Child(50*time.Millisecond, "/bin/sh", "-c", "exec sleep 600")(t.Context(), Question{}, func(Answer) { t.Error("an answer") })
	wantWords(t, "the error", errorText(err), "no answer within 50ms")
}

func TestGIDsOfOtherNamespacesOnMock(t *testing.T) {
	var nics []*verbstest.NIC
	for _, name := range []string{"hidden", "host", "shared"} {
		nic := verbstest.NewNIC(name, "192.0.2.1", "192.0.2.200")
		for i := range nic.Ports[0].GIDs {
			nic.Ports[0].GIDs[i].Foreign = i < 4 || name != "shared"
		}
		nic.OFED, nics = name != "host", append(nics, nic)
	}
	cudatest.Install(t)
	verbstest.Install(t, nics...).AttachGPU(t, verbstest.GPUOptions{})
	r := Diagnose(Gather(t.Context(), tree(t, nil), Choice{}, Ask))
	wantWords(t, "the report", strings.Join(strings.Fields(r.String()), " "),
		"hidden:1 has no GID in this network namespace|belongs to another network namespace|GID 5, 192.0.2.200")
	wantWords(t, "the reason", r.BestPath.Why, "shared:1")
}

func TestGPUHasTheSameBAR1InSysfsAndNVML(t *testing.T) {
	cudatest.Real(t)
	g := gatherCUDA(t.Context(), Ask).GPUs[0]
	tree := sysfs.Open("/")
	resources := tree.Read("/sys/bus/pci/devices/" + g.PCIAddress + "/resource")
	if resources == "" || g.BAR1.Total == 0 {
		t.Skip("this machine hides the GPU's PCI regions, or NVML does not give its BAR1")
	}
	if got := (pci.Device{Tree: tree, Address: g.PCIAddress}).BAR1(); got != int(g.BAR1.Total) {
		t.Errorf("BAR1 is %d bytes by NVML, and %d by these regions:\n%s", g.BAR1.Total, got, resources)
	}
}
