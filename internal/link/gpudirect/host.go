// Package gpudirect holds the rules for whether a NIC can reach a GPU's memory, and the trial that
// settles it. The rdma link's reasons for stepping down, stages.CheckDirect and `penstock doctor` all
// take their words from here.
package gpudirect

import (
	"bytes"
	"cmp"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/penstock-go/penstock/internal/host/sysfs"
)

// The flavours of NVIDIA's kernel module.
const (
	Open        = "open"
	Proprietary = "proprietary"
)

// A Host is what the kernel says of itself and its drivers. What it does not say is empty.
type Host struct {
	Kernel   string // "5.15.0-91-generic"
	Driver   string // of NVIDIA's kernel module: "535.104.05"
	Flavour  string
	PeerMem  string // the peer-memory module that is loaded
	OFED     string // the version of NVIDIA's own RDMA stack
	PeerAPI  bool   // the RDMA stack takes a peer-memory module
	Emulated map[string]bool
}

var driverVersion = regexp.MustCompile(`\s(\d+\.\d+(?:\.\d+)?)\s`)

// ReadHost reads a host's facts.
func ReadHost(tree *sysfs.Tree) Host {
	h := Host{Kernel: tree.Read("/proc/sys/kernel/osrelease"), Emulated: map[string]bool{}}
	// The first line goes on to name whoever built the module.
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
		{"nvidia-peermem", "/sys/module/nvidia_peermem/version"}, // last, as it may make the first two as well
	} {
		if tree.Read(m.file) != "" {
			h.PeerMem = m.name
		}
	}
	if tree.Exists("/sys/module/mlx_compat") {
		h.OFED = cmp.Or(tree.Read("/sys/module/mlx5_core/version"), tree.Read("/sys/module/mlx_compat/version"), "of unknown version")
	}
	// Some distributions patch the interface into their own kernels. The list is long, so it is the last resort.
	h.PeerAPI = h.PeerMem != "" || h.OFED != "" || h.Driver != "" && tree.Digest("/proc/kallsyms", "peer-memory", func(data []byte) string {
		return strconv.FormatBool(bytes.Contains(data, []byte(" ib_register_peer_memory_client")))
	}) == "true"
	for _, card := range tree.List("/sys/class/infiniband") {
		h.Emulated[card] = tree.Read("/sys/class/infiniband/"+card+"/parent") != ""
	}
	return h
}

// Older reports whether a version such as "4.15.0-20" is known, and is before major.minor.
func Older(version string, major, minor int) bool {
	var a, b int
	n, _ := fmt.Sscanf(version, "%d.%d", &a, &b)
	return n > 0 && (a < major || a == major && b < minor)
}
