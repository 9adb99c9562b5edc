package doctor

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"unicode"

	"github.com/penstock-go/penstock/internal/driver/verbs/verbstest"
	"github.com/penstock-go/penstock/internal/link/gpudirect"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/rdma"
)

func fixture(t testing.TB, name string) *Facts {
	t.Helper()
	f, err := Load(filepath.Join("testdata", name+".json"))
	testenv.NoError(t, err)
	return f
}

// wantWords checks that a text has each of some words, which are separated by "|".
func wantWords(t *testing.T, what, text, words string) {
	t.Helper()
	for word := range strings.SplitSeq(words, "|") {
		if !strings.Contains(text, word) {
			t.Errorf("%s does not say %q: %s", what, word, text)
		}
	}
}

// An expectation is a verdict. A check's text is its status, a space, and words of its detail or fix.
// Every check that fails must be listed.
type expectation struct {
	path   string
	plans  [][]string // the words of each change
	checks map[string]string
}

func (want expectation) check(t *testing.T, r *Report) {
	t.Helper()
	if r.BestPath.String() != want.path {
		t.Errorf("the path is %v, want %s", r.BestPath, want.path)
	}
	if !slices.EqualFunc(r.Plans, want.plans, func(p Plan, w []string) bool { return len(p.Changes) == len(w) }) {
		t.Fatalf("the plans are %q, want %q", r.Plans, want.plans)
	}
	for i, plan := range want.plans {
		for n, words := range plan {
			wantWords(t, "a change", r.Plans[i].Changes[n], words)
		}
	}
	seen := map[string]bool{}
	for _, c := range r.Checks {
		if seen[c.ID] || c.Detail == "" || (c.Status == OK) != (c.Fix == "") {
			t.Errorf("a check is repeated, says nothing, or has a fix just when it needs none: %+v", c)
		}
		seen[c.ID] = true
		status, words, _ := strings.Cut(want.checks[c.ID], " ")
		if status != string(c.Status) && (status != "" || c.Status == Fail) {
			t.Errorf("want %q, not %+v", status, c)
		}
		wantWords(t, c.ID, c.Detail+" "+c.Fix, words)
	}
	for id := range want.checks {
		if !seen[id] {
			t.Errorf("there is no check %s", id)
		}
	}
	if t.Failed() {
		t.Log(r)
	}
}

const (
	byDMABuf      = "rdma, dmabuf to dmabuf, zero-copy"
	byPeerMem     = "rdma, peermem to peermem, zero-copy"
	byHost        = "rdma, host to host, zero-copy"
	staged        = "rdma, staged to staged, not zero-copy"
	tcpStaged     = "tcp, staged to staged, not zero-copy, encrypted"
	tcpOnLoopback = "tcp, staged to staged, not zero-copy"
	tcpHost       = "tcp, host to host, not zero-copy, encrypted"
	healthy       = "two-sockets-four-gpus"
)

func TestMachines(t *testing.T) {
	for name, want := range map[string]expectation{
		"a-rtx6000-no-module": {staged, [][]string{{"open kernel modules|nvidia-open"}, {"DOCA-OFED", "modprobe nvidia-peermem"}}, map[string]string{
			"gpu0.dmabuf": "fail proprietary", "card.peermem": "fail no peer-memory module", "try.gpu0.mlx5_0:1.peermem": "fail bad address",
			"gpu0.distance": "warn NODE|works, but is slow", "mlx5_0:1.gid": "ok GID 3|RoCE v2|never by LID", "mlx5_0:1.mtu": "warn ip link set ens1np0 mtu",
		}},
		"b-quadro-k600": {staged, [][]string{{"data-centre or professional GPU"}}, map[string]string{
			"gpu0.gpudirect": "fail no GPUDirect RDMA|will be staged|GPU_DIRECT_RDMA_SUPPORTED|local protection error (status 4)|IOMMU or ACS",
		}},
		"c-working-pair": {byDMABuf, nil, map[string]string{
			"gpu0.acs": "unknown only root|sudo penstock doctor", "try.gpu0.mlx5_0:1.dmabuf": "ok", "try.gpu0.mlx5_0:1.peermem": "ok",
		}},
		"d-v100-old-stack": {staged, [][]string{{"nv_peer_mem 1.1|driver 470 or later|nvidia-peermem"}}, map[string]string{
			"gpu0.dmabuf": "warn not possible|Turing|515|5.12", "gpu0.gpudirect": "unknown", "card.peermem": "fail 455.32.00", "try.gpu0.mlx5_0:1.peermem": "fail",
		}},
		"e-a5000-peermem": {byPeerMem, nil, map[string]string{
			"gpu0.dmabuf": "warn proprietary|open kernel modules", "card.peermem": "ok nvidia-peermem", "gpu0.bar1": "warn 256 MiB|21 frames",
		}},
		"geforce": {staged, [][]string{{"GeForce GPUs do not support it"}}, map[string]string{
			"gpu0.gpudirect": "fail", "process.memlock": "warn 8 MiB", "mlx5_0:1.link": "warn PCIe 3 ×16|PCIe 4 slot",
		}},
		"jetson": {staged, [][]string{{"--memory host"}}, map[string]string{"gpu0.gpudirect": "fail shares the host's memory"}},
		"container-without-devices": {tcpHost, [][]string{{"--gpus all", "--device /dev/infiniband", "libibverbs1", "--ulimit memlock=-1"}}, map[string]string{
			"gpu": "fail 560.35.03", "card.library": "fail", "card.devices": "fail mlx5_0", "process.memlock": "fail 64 KiB",
			"process.xdp": "warn --cap-add NET_ADMIN --cap-add BPF --cap-add IPC_LOCK|SYS_ADMIN", "nats": "warn penstock serve", "try": "unknown",
		}},
		"h100-without-nic": {tcpStaged, [][]string{{"add an RDMA NIC"}}, map[string]string{
			"card.devices": "fail", "gpu.driver": "ok open kernel module", "gpu0.dmabuf": "ok", "gpu0.bar1": "ok 128 GiB", "gpu0.link": "ok PCIe 5 ×16",
		}},
		healthy: {byDMABuf, nil, nil},
	} {
		t.Run(name, func(t *testing.T) { want.check(t, Diagnose(fixture(t, name))) })
	}
}

func TestHealthyServerIsAllOKAndPairsEachGPU(t *testing.T) {
	r := Diagnose(fixture(t, healthy))
	for _, c := range r.Checks {
		if c.Status != OK {
			t.Errorf("%+v", c)
		}
	}
	wantWords(t, "the report", r.String(), "--memory gpu:0 --device mlx5_1:1|"+
		"gpu:0    NODE      PIX*      SYS       SYS\n|gpu:1    PIX*      NODE      SYS       SYS\n|"+
		"gpu:2    SYS       SYS       NODE      PIX*\n|gpu:3    SYS       SYS       PIX*      NODE\n")
}

// noNICError returns the error that package rdma gives when libibverbs lists no device.
func noNICError(t *testing.T) string {
	fabric := verbstest.Install(t)
	fabric.Do(func() { fabric.NICs = nil })
	_, err := rdma.Ports()
	return errorText(err)
}

// Each case breaks the working pair in one way.
func TestFaults(t *testing.T) {
	const port, nic, bridge = "mlx5_0:1", "/sys/bus/pci/devices/0000:1a:00.0", "/sys/bus/pci/devices/0000:18:01.0"
	fail := func(f *Facts, cause gpudirect.Cause, modes ...string) {
		for i, trial := range f.Trials {
			if slices.Contains(modes, trial.Mode) {
				f.Trials[i].Fault = &gpudirect.Fault{Cause: cause, Text: "a probe write did not get through"}
			}
		}
	}
	noPorts := func(f *Facts, why string) { f.Verbs.Ports, f.Trials, f.Verbs.Error = nil, nil, why }
	onlyHost := func(f *Facts, why string) { f.CUDA, f.Trials = CUDA{Error: why}, f.Trials[:1] }
	for name, c := range map[string]struct {
		change func(*Facts)
		expectation
	}{
		"ACS and IOMMU block the write": {func(f *Facts) {
			f.Files[bridge+"/config#acs"], f.Files[nic+"/iommu_group/type"] = "0x001d", "DMA-FQ"
			fail(f, gpudirect.Probe, "dmabuf", "peermem")
		}, expectation{staged, [][]string{{"ACS|iommu=pt"}}, map[string]string{
			"gpu0.acs": "fail setpci -s 0000:18:01.0 ECAP_ACS+0x6.w=0000", "gpu0.iommu": "fail iommu=pt",
			"try.gpu0.mlx5_0:1.dmabuf": "fail", "try.gpu0.mlx5_0:1.peermem": "fail",
		}}},
		"ACS only slows it": {func(f *Facts) { f.Files[bridge+"/config#acs"] = "0x001d" },
			expectation{byDMABuf, nil, map[string]string{"gpu0.acs": "warn 0000:18:01.0"}}},
		"a virtual machine's bus is not trusted": {func(f *Facts) { f.Files["/proc/cpuinfo#hypervisor"] = "true" },
			expectation{byDMABuf, nil, map[string]string{"gpu0.acs": "unknown ATS", "gpu0.distance": "unknown virtual machine"}}},
		"the chipset refuses dma-buf": {func(f *Facts) { fail(f, gpudirect.Chipset, "dmabuf") },
			expectation{byPeerMem, nil, map[string]string{"try.gpu0.mlx5_0:1.dmabuf": "warn one PCIe switch"}}},
		"peermem is built for another stack": {func(f *Facts) { fail(f, gpudirect.Chipset, "dmabuf"); fail(f, gpudirect.BadAddress, "peermem") },
			expectation{staged, [][]string{{"reinstall the GPU driver"}}, map[string]string{"try.gpu0.mlx5_0:1.dmabuf": "fail", "try.gpu0.mlx5_0:1.peermem": "fail although nvidia-peermem is loaded"}}},
		"port down": {func(f *Facts) { f.Verbs.Ports[0].State, f.Trials = "down", nil },
			expectation{tcpStaged, [][]string{{"ip link set ens1np0 up"}}, map[string]string{port + ".state": "fail"}}},
		"no subnet manager": {func(f *Facts) {
			f.Verbs.Ports[0].State, f.Verbs.Ports[0].LinkLayer, f.Trials = "initializing", "InfiniBand", nil
		}, expectation{tcpStaged, [][]string{{"opensm"}}, map[string]string{port + ".state": "fail"}}},
		"a pod without the interface": {func(f *Facts) {
			f.Verbs.Ports[0].GIDs, f.Trials, f.Files["/proc/self/environ#kubernetes"] = nil, nil, "true"
		}, expectation{tcpStaged, [][]string{{"ip addr add|macvlan"}}, map[string]string{port + ".gid": "fail", "process.rights": "ok Kubernetes"}}},
		"no such GID": {func(f *Facts) { f.Choice.GIDIndex, f.Trials = new(7), nil },
			expectation{tcpStaged, [][]string{{"--gid-index 3"}}, map[string]string{port + ".gid": "fail no GID with index 7"}}},
		"a link-local GID": {func(f *Facts) { f.Choice.GIDIndex = new(1) },
			expectation{byDMABuf, nil, map[string]string{port + ".gid": "warn no router forwards|GID 3"}}},
		"no such NIC": {func(f *Facts) { f.Choice.Device, f.Trials = "mlx5_9", nil },
			expectation{tcpStaged, [][]string{{"--device one of mlx5_0:1"}}, map[string]string{"card.devices": "fail"}}},
		"locked memory": {func(f *Facts) {
			f.Trials, f.Files["/proc/self/limits#memlock"] = f.Trials[:1], "65536"
			fail(f, gpudirect.LockedMemory, "host")
		}, expectation{tcpStaged, [][]string{{"ulimit -l unlimited"}}, map[string]string{"process.memlock": "fail", "try.mlx5_0:1.host": "fail"}}},
		"a user namespace lifts no limit": {func(f *Facts) {
			f.Files["/proc/self/limits#memlock"], f.Files["/proc/self/status#CapEff"], f.Files["/proc/self/uid_map"] = "8388608", "1ffffffffff", "0 1000 1"
		}, expectation{byDMABuf, nil, map[string]string{"process.memlock": "warn"}}},
		"no provider, in facts that an earlier release saved": {func(f *Facts) { noPorts(f, fixture(t, "h100-without-nic").Verbs.Error) },
			expectation{tcpStaged, [][]string{{"ibverbs-providers"}}, map[string]string{"card.devices": "fail"}}},
		"no provider": {func(f *Facts) { noPorts(f, noNICError(t)) },
			expectation{tcpStaged, [][]string{{"ibverbs-providers"}}, map[string]string{"card.devices": "fail"}}},
		"no access": {func(f *Facts) { noPorts(f, "open mlx5_0: permission denied") },
			expectation{tcpStaged, [][]string{{"chmod"}}, map[string]string{"card.devices": "fail"}}},
		"no ib_uverbs": {func(f *Facts) { noPorts(f, "none"); delete(f.Files, "/sys/class/infiniband_verbs/") },
			expectation{tcpStaged, [][]string{{"modprobe ib_uverbs"}}, map[string]string{"card.devices": "fail"}}},
		"no RDMA driver": {func(f *Facts) {
			noPorts(f, "none")
			f.Files["/sys/class/infiniband/"], f.Files["/sys/bus/pci/devices#0x15b3:0x02"] = "", "0000:1a:00.0"
		}, expectation{tcpStaged, [][]string{{"modprobe -a mlx5_ib"}}, map[string]string{"card.devices": "fail 0000:1a:00.0"}}},
		"nouveau": {func(f *Facts) {
			onlyHost(f, "libcuda.so.1 cannot be loaded")
			f.Files["/proc/driver/nvidia/version#nvrm"], f.Files["/sys/bus/pci/devices/0000:19:00.0/driver@"] = "", "/sys/bus/pci/drivers/nouveau"
		}, expectation{byHost, [][]string{{"nvidia-open"}}, map[string]string{"gpu": "fail bound to the driver nouveau"}}},
		"hidden GPUs": {func(f *Facts) { onlyHost(f, "cuInit: no CUDA-capable device is detected (CUDA error 100)") },
			expectation{byHost, [][]string{{"unset CUDA_VISIBLE_DEVICES"}}, map[string]string{"gpu": "fail"}}},
		"no such GPU": {func(f *Facts) { f.Choice.GPU, f.Trials = new(3), f.Trials[:1] },
			expectation{byHost, [][]string{{"gpu:0 to gpu:0"}}, map[string]string{"gpu": "fail no GPU 3"}}},
		"a lossy network": {func(f *Facts) { f.Files["/sys/class/infiniband/mlx5_0/ports/1/hw_counters/packet_seq_err"] = "912" },
			expectation{byDMABuf, nil, map[string]string{port + ".errors": "warn packet_seq_err is 912|PFC"}}},
	} {
		t.Run(name, func(t *testing.T) {
			f := fixture(t, "c-working-pair")
			c.change(f)
			c.check(t, Diagnose(f))
		})
	}
}

func TestFilesThatAreNotFacts(t *testing.T) {
	whole, err := os.ReadFile("testdata/jetson.json")
	testenv.NoError(t, err)
	for text, words := range map[string]string{
		"":                                      "truncated",
		string(whole[:len(whole)/2]):            "truncated",
		`{"best_path": {}, "checks": []}`:       "--json gives a report",
		`[1]`:                                   "holds no facts",
		`{"CUDA": 1, "PenstockDoctorFacts": 2}`: "version 2",
		strings.Repeat(" ", maxFactsBytes+1):    "over 8 MiB",
		`{"PenstockDoctorFacts": 1, "CUDA": {"GPUs": [{}` + strings.Repeat(",{}", maxDevices) + `]}}`: "257 GPUs",
	} {
		if _, err := parse([]byte(text)); err == nil || !strings.Contains(err.Error(), words) {
			t.Errorf("%.40q: the error is %v, want %q", text, err, words)
		}
	}
	mailed, err := parse([]byte("\ufeff" + strings.ReplaceAll(string(whole), "\n", "\r\n")))
	testenv.NoError(t, err)
	if Diagnose(mailed).String() != Diagnose(fixture(t, "jetson")).String() {
		t.Error("a BOM and CRLF change the report")
	}
}

// Facts come from other people's bug reports, so they are untrusted.
func FuzzFacts(f *testing.F) {
	files, err := filepath.Glob("testdata/[a-j]*.json")
	testenv.NoError(f, err)
	for _, file := range files {
		text, err := os.ReadFile(file)
		testenv.NoError(f, err)
		f.Add(text)
	}
	f.Add([]byte(`{"PenstockDoctorFacts": 1, "Note": "\u001b[2J", "CUDA": {"GPUs": [{}]}, "Verbs": {"Ports": [{"State": "active"}]}, "Peer": {"Legs": [{}]}}`))
	f.Fuzz(func(t *testing.T, text []byte) {
		if facts, err := parse(text); err == nil {
			if report := Diagnose(facts).String(); strings.ContainsFunc(report, func(r rune) bool { return r != '\n' && unicode.IsControl(r) }) {
				t.Errorf("control codes in %q", report)
			}
		}
	})
}

// The keys are those that released versions have saved. Renaming a field must not change them.
func TestSavedKeysAreStable(t *testing.T) {
	f, err := parse([]byte(`{"PenstockDoctorFacts": 1, "CUDA": {"GPUs": [{"Virtualization": "vgpu"}]},
		"Peer": {"Legs": [{"Step": "send", "Link": "rdma", "Frames": 7}]}}`))
	testenv.NoError(t, err)
	if f.CUDA.GPUs[0].Virtualization != "vgpu" || len(f.Peer.Steps) != 1 || f.Peer.Steps[0] != (StepResult{Step: stepSend, Link: "rdma", Frames: 7}) {
		t.Errorf("got %+v and %+v", f.CUDA, f.Peer)
	}
}

// These facts are invented. They are changes to the saved facts of a machine that works.
func TestSitesOnMockFacts(t *testing.T) {
	const gpu = "/sys/bus/pci/devices/0000:19:00.0"
	// On a GH200 the GPU has a host bridge of its own, and the NIC is on one of the CPU's others.
	ownBridge := func(f *Facts) {
		f.Files[gpu+"@"], f.Files[gpu+"/numa_node"] = "/sys/devices/pci0009:00/0009:00:00.0/0000:19:00.0", "0"
		f.Files["/sys/bus/pci/devices/0000:1a:00.0/numa_node"] = "0"
	}
	grace := func(f *Facts) { ownBridge(f); f.Files["/sys/devices/soc0/soc_id"] = "jep106:036b:0241" }
	for name, c := range map[string]struct {
		change       func(*Facts)
		checks       map[string]string
		says, avoids string
	}{
		"peermem and a locked-memory limit": {func(f *Facts) {
			f.Choice.RDMAMode, f.Files["/proc/self/limits#memlock"] = "peermem", "67108864"
		}, map[string]string{"process.memlock": "warn 64 MiB|GPU rings in the peermem mode"}, "must fit within its locked-memory limit of 64 MiB", ""},
		"dmabuf and a locked-memory limit": {func(f *Facts) { f.Files["/proc/self/limits#memlock"] = "67108864" }, nil, "", "must fit"},
		"a 64-bit BAR0": {func(f *Facts) {
			const unused = "0x0000000000000000 0x0000000000000000 0x0000000000000000\n"
			f.CUDA.GPUs[0].BAR1.Total = 0 // no NVML
			f.Files[gpu+"/resource"] = "0x0000206042000000 0x0000206042ffffff 0x000000000014220c\n" + unused +
				"0x0000202000000000 0x0000203fffffffff 0x000000000014220c\n" + unused +
				"0x0000206040000000 0x0000206041ffffff 0x000000000014220c\n" + unused
		}, map[string]string{"gpu0.bar1": "ok is 128 GiB"}, "", ""},
		"no switch":     {ownBridge, map[string]string{"gpu0.distance": "warn NODE|one PCIe switch|--rdma-mode staged"}, "", ""},
		"Grace":         {grace, map[string]string{"gpu0.distance": "ok NVLink-C2C"}, "", "slow"},
		"another Grace": {func(f *Facts) { grace(f); f.Files[gpu+"/numa_node"] = "1" }, map[string]string{"gpu0.distance": "warn own Grace CPU"}, "", "under one PCIe switch"},
		"Maxwell":       {func(f *Facts) { f.CUDA.GPUs[0].Compute = 52 }, map[string]string{"gpu0.kernels": "warn Pascal|compute 5.2"}, "", ""},
		"CUDA 9":        {func(f *Facts) { f.CUDA.GPUs[0].Driver = 9020 }, map[string]string{"gpu0.kernels": "warn driver 410"}, "", ""},
	} {
		t.Run(name, func(t *testing.T) {
			f := fixture(t, "c-working-pair")
			c.change(f)
			r, want := Diagnose(f), expectation{byDMABuf, nil, c.checks}
			if f.Choice.RDMAMode != "" {
				want.path = byPeerMem
			}
			want.check(t, r)
			wantWords(t, "the verdict", r.BestPath.Why, c.says)
			if c.avoids != "" && strings.Contains(r.String(), c.avoids) {
				t.Errorf("the report says %q:\n%v", c.avoids, r)
			}
		})
	}
}
