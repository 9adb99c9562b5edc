//go:build cgo

package verbs

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
)

// A sysfsDevice is a NIC's folder, /sys/class/infiniband/NAME. A file that cannot be read counts as empty.
type sysfsDevice string

func (d sysfsDevice) read(format string, args ...any) string {
	text, _ := os.ReadFile(filepath.Join(string(d), fmt.Sprintf(format, args...)))
	return strings.TrimSpace(string(text))
}

var pciAddress = regexp.MustCompile(`^[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]$`)

// location returns the NIC's PCI address and NUMA node, and whether it is a software device.
func (d sysfsDevice) location() (pci string, numaNode int, emulated bool) {
	if d.read("parent") != "" { // only software devices name the interface that they run on
		return "", -1, true
	}
	// A sub-function is a child of its PCI function, so search the parent folders too.
	dir, err := filepath.EvalSymlinks(filepath.Join(string(d), "device"))
	for ; err == nil && dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if pciAddress.MatchString(filepath.Base(dir)) {
			node, err := strconv.Atoi(sysfsDevice(dir).read("numa_node"))
			if err != nil {
				node = -1
			}
			return filepath.Base(dir), node, false
		}
	}
	return "", -1, false
}

func (d sysfsDevice) netdev(port, index int) string {
	return d.read("ports/%d/gid_attrs/ndevs/%d", port, index)
}

// gids reads a port's table, skipping holes and the unreadable entries of other network namespaces.
func (d sysfsDevice) gids(port, length int, ethernet bool) []GID {
	var gids []GID
	for i := range length {
		addr, err := netip.ParseAddr(d.read("ports/%d/gids/%d", port, i))
		if raw := addr.As16(); err != nil || [8]byte(raw[8:]) == [8]byte{} {
			continue
		}
		gid := GID{Index: i, Raw: addr.As16(), Netdev: d.netdev(port, i)}
		if ethernet {
			switch d.read("ports/%d/gid_attrs/types/%d", port, i) {
			case "RoCE v2":
				gid.Type = GIDRoCEv2
			case "IB/RoCE v1":
				gid.Type = GIDRoCEv1
			default:
				continue
			}
		}
		gids = append(gids, gid)
	}
	return gids
}
