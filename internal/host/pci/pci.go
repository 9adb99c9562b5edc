// Package pci reads the PCI topology from sysfs. pci.go describes one device, and distance.go the path between two.
package pci

import (
	"encoding/binary"
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/penstock-go/penstock/internal/host/sysfs"
)

const devices = "/sys/bus/pci/devices"

// A Device is one PCI function. A property that cannot be read is returned as zero.
type Device struct {
	Tree    *sysfs.Tree
	Address string // "0000:3b:00.0"
}

func (d Device) file(name string) string { return devices + "/" + d.Address + "/" + name }

// Find returns the devices of a vendor whose class starts as given: "0x10de" and "0x03" for NVIDIA's GPUs.
func Find(tree *sysfs.Tree, vendor, class string) (found []Device) {
	for _, address := range tree.Select(devices, vendor+":"+class, func(t *sysfs.Tree, address string) bool {
		d := Device{t, address}
		return t.Read(d.file("vendor")) == vendor && strings.HasPrefix(t.Read(d.file("class")), class)
	}) {
		found = append(found, Device{tree, address})
	}
	return found
}

// Driver returns the name of the kernel driver that holds the device.
func (d Device) Driver() string {
	if dir := d.Tree.Resolve(d.file("driver")); dir != "" {
		return path.Base(dir)
	}
	return ""
}

// Path returns the host bridge, the bridges below that, and the device.
func (d Device) Path() []string {
	if d.Address == "" {
		return nil
	}
	parts := strings.Split(d.Tree.Resolve(devices+"/"+d.Address), "/")
	root := slices.IndexFunc(parts, func(part string) bool { return strings.HasPrefix(part, "pci") && strings.Contains(part, ":") })
	if root < 0 {
		return nil
	}
	return parts[root:]
}

// Node returns the NUMA node as sysfs writes it.
func (d Device) Node() string { return d.Tree.Read(d.file("numa_node")) }

// BAR1 returns the size of the window through which NICs reach a GPU's memory. That is the GPU's second memory region. A
// 64-bit region takes two of the six registers, so on a GPU such as the H100 it is on the third line of the file.
func (d Device) BAR1() int {
	const registers, isMemory = 6, 0x200
	lines, regions := strings.Split(d.Tree.Read(d.file("resource")), "\n"), 0
	for _, line := range lines[:min(len(lines), registers)] {
		var start, end, flags uint64
		if _, err := fmt.Sscanf(line, "0x%x 0x%x 0x%x", &start, &end, &flags); err != nil || end <= start || flags&isMemory == 0 {
			continue
		}
		if regions++; regions == 2 {
			return int(end - start + 1)
		}
	}
	return 0
}

// IOMMU returns how the device's addresses are translated: "identity", "DMA" or "DMA-FQ".
func (d Device) IOMMU() string { return d.Tree.Read(d.file("iommu_group/type")) }

// A Link is the generation and width of a PCIe link.
type Link struct{ Generation, Width int }

var speeds = []float64{2.5, 5, 8, 16, 32, 64} // GT/s, by generation

func (d Device) link(which string) (l Link) {
	number, _, _ := strings.Cut(d.Tree.Read(d.file(which+"_link_speed")), " ")
	speed, _ := strconv.ParseFloat(number, 64)
	l.Generation = slices.Index(speeds, speed) + 1
	// A device that is not on a real link gives 0 or 255.
	if l.Width, _ = strconv.Atoi(d.Tree.Read(d.file(which + "_link_width"))); l.Generation == 0 || l.Width < 1 || l.Width > 32 {
		return Link{}
	}
	return l
}

// Links returns the current link, and the fastest links that the device and its slot support.
func (d Device) Links() (now, device, slot Link) {
	if p := d.Path(); len(p) > 2 {
		slot = Device{d.Tree, p[len(p)-2]}.link("max")
	}
	return d.link("current"), d.link("max"), slot
}

// String gives, for example, "PCIe 4 ×16 (32 GB/s)".
func (l Link) String() string {
	if l.Generation < 1 || l.Generation > len(speeds) {
		return fmt.Sprintf("PCIe %d ×%d", l.Generation, l.Width)
	}
	coding := 128.0 / 130
	if l.Generation < 3 {
		coding = 0.8
	}
	return fmt.Sprintf("PCIe %d ×%d (%.3g GB/s)", l.Generation, l.Width, speeds[l.Generation-1]*coding*float64(l.Width)/8)
}

// Redirects reports whether a bridge's Access Control Services (ACS) redirect peer-to-peer traffic to the
// CPU. Only root can read that.
func (d Device) Redirects() (redirects, known bool) {
	text := d.Tree.Digest(d.file("config"), "acs", acsControl)
	control, err := strconv.ParseUint(text, 0, 16)
	const requests, completions = 0x04, 0x08
	return control&(requests|completions) != 0, err == nil || text == "none"
}

// acsControl finds the ACS control word in a configuration space.
func acsControl(config []byte) string {
	const extended, acs = 0x100, 0x0d
	if len(config) < extended { // other users can read only the first 64 bytes
		return "needs root"
	}
	// A capability takes at least 4 bytes, which limits the steps if the list has a loop.
	for at, steps := extended, 0; at >= extended && at+8 <= len(config) && steps < len(config)/4; steps++ {
		header := binary.LittleEndian.Uint32(config[at:])
		if header&0xffff == acs {
			return fmt.Sprintf("0x%04x", binary.LittleEndian.Uint16(config[at+6:]))
		}
		at = int(header>>20) &^ 3
	}
	return "none"
}
