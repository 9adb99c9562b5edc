package gpudirect

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/base/size"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/rdma"
)

// An Obstacle is one problem that prevents a mode from working, and the change that fixes it.
type Obstacle struct {
	Found, Fix string
	Hardware   bool // the fix needs different hardware
}

// Obstacles lists everything that prevents one mode from working.
type Obstacles []Obstacle

// Found returns the problems, on one line.
func (o Obstacles) Found() string {
	return strings.Join(o.each(func(o Obstacle) string { return o.Found }), "; ")
}

// Fixes returns the changes to make, in order and without repeats.
func (o Obstacles) Fixes() []string { return o.each(func(o Obstacle) string { return o.Fix }) }

// Hardware reports whether any of the fixes needs different hardware.
func (o Obstacles) Hardware() bool {
	return slices.ContainsFunc(o, func(o Obstacle) bool { return o.Hardware })
}

func (o Obstacles) each(part func(Obstacle) string) (texts []string) {
	for _, obstacle := range o {
		if text := part(obstacle); text != "" && !slices.Contains(texts, text) {
			texts = append(texts, text)
		}
	}
	return texts
}

// String returns the problems, followed by their fixes.
func (o Obstacles) String() string {
	if fixes := o.Fixes(); len(fixes) > 0 {
		return o.Found() + "; " + strings.Join(fixes, ", then ")
	}
	return o.Found()
}

// GPUName returns a name such as "gpu:0 (Tesla V100)".
func GPUName(info gpu.Info) string { return fmt.Sprintf("gpu:%d (%s)", info.Index, info.Name) }

// The fixes that more than one rule gives.
const (
	FixMemlock = "raise the locked-memory limit (shell: ulimit -l unlimited, after the line `* - memlock unlimited` in /etc/security/limits.conf and a new login; " +
		"systemd: LimitMEMLOCK=infinity; docker: --ulimit memlock=-1; Kubernetes: the capability IPC_LOCK)"
	FixRealNIC = "add an RDMA NIC that supports GPUDirect (NVIDIA ConnectX-4 or later)"

	fixOpenModules = "install NVIDIA's open kernel modules, driver 515 or later (from NVIDIA's CUDA repository: sudo apt-get install nvidia-open), and reboot"
	fixKernel      = "boot Linux 5.12 or later"
	fixProbe       = "turn off ACS on the PCI bridges between the NIC and the GPU, and boot with iommu=pt (sudo penstock doctor lists the bridges)"
)

// GPUObstacles says why no NIC can reach a GPU's memory in any mode.
func GPUObstacles(info gpu.Info) Obstacles {
	switch {
	case info.Integrated:
		return Obstacles{{
			Found: GPUName(info) + " shares the host's memory, so a NIC cannot register its device memory",
			Fix:   "keep the ring in host or pinned memory, which the NIC reaches directly (--memory host; in Go, Device.Pinned)",
		}}
	case !info.GPUDirect:
		fix := "use a data-centre or professional GPU that has GPUDirect RDMA (such as an L4, an A100 or an RTX A4000)"
		if strings.Contains(info.Name, "GeForce") {
			fix += "; GeForce GPUs do not support it"
		}
		return Obstacles{{Found: GPUName(info) + " has no GPUDirect RDMA, so frames will be staged", Fix: fix, Hardware: true}}
	}
	return nil
}

// ExportObstacles says why a GPU's memory cannot be exported as a dma-buf.
func (h Host) ExportObstacles(info gpu.Info) (o Obstacles) {
	if info.DMABuf {
		return nil
	}
	const turing = 75
	if info.Compute < turing {
		o = append(o, Obstacle{GPUName(info) + " is older than Turing, the first architecture that can export a dma-buf", "use a Turing or later GPU", true})
	}
	if VersionBefore(h.Driver, 515, 0) {
		o = append(o, Obstacle{Found: "driver " + h.Driver + " is older than 515, the first version that supports dma-buf", Fix: fixOpenModules})
	} else if h.Flavour == Proprietary {
		o = append(o, Obstacle{Found: "the driver's kernel module is the proprietary one, and only the open kernel modules export a dma-buf", Fix: fixOpenModules})
	}
	o = append(o, h.oldKernel()...)
	switch {
	case len(o) > 0:
		return o
	case h.Flavour == Open:
		return Obstacles{{
			Found: GPUName(info) + " cannot export a dma-buf, although the open kernel modules are loaded",
			Fix:   "install the newest driver, with a libcuda of the same version; in a virtual machine, pass the whole GPU through",
		}}
	}
	return Obstacles{{Found: GPUName(info) + " cannot export a dma-buf", Fix: fixOpenModules}}
}

func (h Host) oldKernel() Obstacles {
	if VersionBefore(h.Kernel, 5, 12) {
		return Obstacles{{Found: "Linux " + h.Kernel + " is older than 5.12, the first version in which a NIC can register a dma-buf", Fix: fixKernel}}
	}
	return nil
}

func (h Host) emulated(port string) Obstacles {
	if nic, _, _ := strings.Cut(port, ":"); h.Emulated[nic] {
		return Obstacles{{port + " is emulated by the CPU, which cannot reach a GPU's memory", FixRealNIC, true}}
	}
	return nil
}

// ImportObstacles says why a port cannot register a dma-buf.
func (h Host) ImportObstacles(port string) Obstacles {
	if o := h.emulated(port); o != nil {
		return o
	}
	if o := h.oldKernel(); o != nil {
		return o
	}
	return Obstacles{{
		Found: port + " cannot register a dma-buf: that needs Linux 5.12, rdma-core 34 and support in the NIC's driver",
		Fix:   "install rdma-core 34 or later, and use a NIC whose driver supports dma-buf (mlx5: ConnectX-4 or later)",
	}}
}

// PeerMemObstacles says what the host lacks for the peermem mode.
func (h Host) PeerMemObstacles() Obstacles {
	if h.PeerMem != "" {
		return nil
	}
	const found, load = "no peer-memory module is loaded", "sudo modprobe nvidia-peermem; to load it at every boot: echo nvidia-peermem | sudo tee /etc/modules-load.d/nvidia-peermem.conf"
	var o Obstacles
	fix := "load the peer-memory module (" + load + ")"
	if !h.PeerAPI {
		o = Obstacles{{found, "install NVIDIA's DOCA-OFED (formerly MLNX_OFED), then reinstall the GPU driver so that its peer-memory module is built against it", false}}
	}
	if VersionBefore(h.Driver, 470, 0) {
		release := ""
		if VersionBefore(h.OFED, 5, 0) {
			release = " 1.1, the last version for OFED " + h.OFED + ","
		}
		return append(o, Obstacle{
			Found: found + ", and driver " + h.Driver + " is older than 470, the first version that includes one",
			Fix: "install nv_peer_mem" + release + " from github.com/Mellanox/nv_peer_memory and run sudo modprobe nv_peer_mem; " +
				"or move to driver 470 or later with a current OFED, and run sudo modprobe nvidia-peermem",
		})
	}
	return append(o, Obstacle{Found: found, Fix: fix})
}

// A Cause classifies a failure to register or reach memory.
type Cause string

// The causes that Explain distinguishes. Their values are stored in doctor's saved facts.
const (
	Unsupported  Cause = "unsupported"
	BadAddress   Cause = "bad_address"
	Chipset      Cause = "chipset"
	LockedMemory Cause = "locked_memory"
	LockedRing   Cause = "locked_ring" // a MemlockError
	Probe        Cause = "probe"
	Unanswered   Cause = "unanswered"
)

// ErrProbe is wrapped when memory registers, but the NIC cannot reach it.
var ErrProbe = errors.New("a probe write did not get through")

// A Fault is an error in a form that can be saved as JSON.
type Fault struct {
	Cause Cause `json:",omitempty"`
	Text  string
}

// FaultOf classifies an error. It returns nil if err is nil.
func FaultOf(err error) *Fault {
	if err == nil {
		return nil
	}
	if errors.As(err, new(MemlockError)) {
		return &Fault{LockedRing, err.Error()}
	}
	for _, c := range []struct {
		error
		Cause
	}{
		{rdma.ErrLockedMemory, LockedMemory}, {rdma.RetryExceeded, Unanswered}, {ErrProbe, Probe},
		{errors.ErrUnsupported, Unsupported}, {syscall.EFAULT, BadAddress},
		{syscall.Errno(524), Chipset}, // ENOTSUPP, from the GPU's driver
	} {
		if errors.Is(err, c.error) {
			return &Fault{c.Cause, err.Error()}
		}
	}
	return &Fault{Text: err.Error()}
}

// Explain gives the reason and the fix for a mode that failed on a port. memory names the owner of the memory, such as a GPU.
func (h Host) Explain(mode, port, memory string, f Fault) Obstacles {
	switch {
	case f.Cause == LockedMemory:
		return Obstacles{{Found: port + " cannot pin its buffers and queues within the locked-memory limit", Fix: FixMemlock}}
	case f.Cause == Unanswered:
		return Obstacles{{
			Found: "a loopback write from " + port + " to itself timed out",
			Fix:   "choose another GID (--gid-index), and check that no firewall drops UDP port 4791; if the NIC only lacks loopback, test it with penstock doctor --peer",
		}}
	case !IsDirect(mode): // the cases below concern GPU memory only
	case f.Cause == Probe:
		return Obstacles{ProbeFailed(port, memory, f.Text)}
	case h.emulated(port) != nil:
		return h.emulated(port)
	case f.Cause == LockedRing:
		return Obstacles{{Found: f.Text, Fix: FixMemlock}}
	case f.Cause == Chipset:
		return Obstacles{{Found: "the GPU's driver refuses peer-to-peer DMA with " + port + " on this chipset", Fix: h.FixPlacement(), Hardware: true}}
	case mode == link.DMABuf && f.Cause == Unsupported:
		return h.ImportObstacles(port)
	case mode == link.PeerMem && f.Cause == BadAddress:
		found := port + " cannot register the memory of " + memory + " (bad address)"
		if missing := h.PeerMemObstacles(); missing != nil {
			return append(Obstacles{{Found: found}}, missing...)
		}
		return Obstacles{{
			Found: found + ", although " + h.PeerMem + " is loaded",
			Fix:   "reinstall the GPU driver after the RDMA stack, so that " + h.PeerMem + " is built against it, and reboot",
		}}
	}
	return Obstacles{{Found: f.Text}}
}

// FixPlacement says where a NIC belongs.
func (h Host) FixPlacement() string {
	if h.Grace {
		return "put the NIC in a slot of the GPU's own Grace CPU"
	}
	return "put the NIC and the GPU under one PCIe switch (the server's manual shows which slots share one)"
}

// ProbeFailed returns the obstacle for memory that registers, but that the NIC cannot read or write.
func ProbeFailed(port, memory, how string) Obstacle {
	return Obstacle{Found: fmt.Sprintf("%s registered the memory of %s, but %s", port, memory, how), Fix: fixProbe}
}

// BAR1Reserved is roughly how much of BAR1 NVIDIA's driver keeps for itself.
const BAR1Reserved = 32 << 20

// FixBAR1 is how to get a larger BAR1.
const FixBAR1 = "enlarge BAR1 (Resizable BAR and Above 4G Decoding in the firmware)"

// RingTooLarge explains why a ring fails to register although a small buffer on the same GPU registers. bar1 is 0 if unknown.
func RingTooLarge(gpu string, bytes, slots, bar1 int) error {
	fault := fmt.Sprintf("small buffers on %s register, but the ring of %s (%d slots) does not", gpu, size.String(bytes), slots)
	depth := (bar1 - BAR1Reserved) / max(1, bytes/slots)
	switch {
	case bar1 == 0:
		return fmt.Errorf("%s: compare it with the free BAR1 that penstock doctor shows, and use fewer slots", fault)
	case depth >= slots:
		return fmt.Errorf("%s: BAR1 is %s, so other registrations must be using it up (see penstock doctor); use fewer slots", fault, size.String(bar1))
	case depth < 1:
		return fmt.Errorf("%s: BAR1 is %s, too small for one slot; %s", fault, size.String(bar1), FixBAR1)
	}
	return fmt.Errorf("%s: BAR1 is %s, which has room for %d slots; use --slots %[3]d, or %s", fault, size.String(bar1), depth, FixBAR1)
}
