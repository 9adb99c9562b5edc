package gpudirect

import (
	"bytes"
	"cmp"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/host/pci"
	"github.com/penstock-go/penstock/internal/host/sysfs"
	"github.com/penstock-go/penstock/rdma"
)

// ReadPorts adds each port's rate, and its distance from a GPU unless that is nil.
func ReadPorts(tree *sysfs.Tree, near *gpu.Info, all []rdma.PortInfo) []Port {
	ports := make([]Port, len(all))
	for i, info := range all {
		ports[i].PortInfo = info
		// Linux writes, for example, "2.5 Gb/sec (1X SDR)". Soft-RoCE's rate says nothing of its speed, which the CPU limits.
		number, _, _ := strings.Cut(tree.Read(fmt.Sprintf("/sys/class/infiniband/%s/ports/%d/rate", info.Device, info.Number)), " ")
		if gigabits, err := strconv.ParseFloat(number, 64); err == nil && !info.Emulated {
			ports[i].Rate = int(gigabits * 1000)
		}
		if near != nil {
			ports[i].Distance = pci.Between(pci.Device{Tree: tree, Address: near.PCIAddress}, pci.Device{Tree: tree, Address: info.PCIAddress})
		}
	}
	return ports
}

// ReadPKeys returns the partition keys of an InfiniBand port that is usable, and otherwise nil.
func ReadPKeys(info rdma.PortInfo) []rdma.PKey {
	if info.LinkLayer != "InfiniBand" || info.Usable() != nil {
		return nil
	}
	port, err := rdma.Open(info.Name())
	if err != nil {
		return nil
	}
	defer port.Close()
	keys, _ := port.PKeys()
	return keys
}

// FindConnectX returns NVIDIA's NICs on the PCI bus, whether or not they have a driver.
func FindConnectX(tree *sysfs.Tree) []pci.Device { return pci.Find(tree, "0x15b3", "0x02") }

// nicMayAppear tells a host whose NIC is being reset, or has no driver yet, from one that has no RDMA to wait for. libibverbs
// lists no NIC on either.
func nicMayAppear(tree *sysfs.Tree) bool {
	return tree.Exists("/sys/class/infiniband_verbs") || len(FindConnectX(tree)) > 0
}

// The two flavours of NVIDIA's kernel module.
const (
	Open        = "open"
	Proprietary = "proprietary"
)

// A Host describes the kernel and its drivers. A field that cannot be read is empty.
type Host struct {
	Kernel   string          // "5.15.0-91-generic"
	Driver   string          // the version of NVIDIA's kernel module: "535.104.05"
	Flavour  string          // Open or Proprietary
	PeerMem  string          // the peer-memory module that is loaded
	OFED     string          // the version of NVIDIA's own RDMA stack
	PeerAPI  bool            // the RDMA stack supports peer-memory modules
	Grace    bool            // the CPU is NVIDIA's Grace, which reaches its GPUs by NVLink-C2C, and not by PCIe
	Emulated map[string]bool // by NIC name: it is Soft-RoCE
}

var driverVersion = regexp.MustCompile(`\s(\d+\.\d+(?:\.\d+)?)\s`)

// ReadHost reads a Host from /proc and /sys.
func ReadHost(tree *sysfs.Tree) Host {
	h := Host{Kernel: tree.Read("/proc/sys/kernel/osrelease"), Emulated: map[string]bool{}}
	h.Grace = tree.Read("/sys/devices/soc0/soc_id") == "jep106:036b:0241"
	// Cut the line before the name of whoever built the module, so that saved facts do not hold it.
	banner := tree.Digest("/proc/driver/nvidia/version", "nvrm", func(data []byte) string {
		line, _, _ := strings.Cut(string(data), "\n")
		line, _, _ = strings.Cut(line, "(")
		return strings.TrimSpace(line)
	})
	if match := driverVersion.FindStringSubmatch(banner + " "); match != nil {
		h.Driver, h.Flavour = match[1], Proprietary
		if strings.Contains(banner, "Open Kernel Module") {
			h.Flavour = Open
		}
	}
	for _, m := range []struct{ name, file string }{
		{"nv_peer_mem", "/sys/kernel/mm/memory_peers/nv_mem/version"},
		{"nv_peer_mem", "/sys/kernel/mm/memory_peers/nv_mem_nc/version"},
		{"nv_peer_mem", "/sys/module/nv_peer_mem/version"},
		{"nvidia-peermem", "/sys/module/nvidia_peermem/version"}, // last, because it may create the first two files too
	} {
		if tree.Read(m.file) != "" {
			h.PeerMem = m.name
		}
	}
	if tree.Exists("/sys/module/mlx_compat") {
		h.OFED = cmp.Or(tree.Read("/sys/module/mlx5_core/version"), tree.Read("/sys/module/mlx_compat/version"), "of unknown version")
	}
	// Some distributions patch the interface into their own kernels. kallsyms is slow to read, so it is checked last.
	h.PeerAPI = h.PeerMem != "" || h.OFED != "" || h.Driver != "" && tree.Digest("/proc/kallsyms", "peer-memory", func(data []byte) string {
		return strconv.FormatBool(bytes.Contains(data, []byte(" ib_register_peer_memory_client")))
	}) == "true"
	for _, nic := range tree.List("/sys/class/infiniband") {
		h.Emulated[nic] = tree.Read("/sys/class/infiniband/"+nic+"/parent") != ""
	}
	return h
}

// VersionBefore reports whether a version such as "4.15.0-20" is known, and is before major.minor.
func VersionBefore(version string, major, minor int) bool {
	var a, b int
	n, _ := fmt.Sscanf(version, "%d.%d", &a, &b)
	return n > 0 && (a < major || a == major && b < minor)
}
