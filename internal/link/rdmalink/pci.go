package rdmalink

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// pciDevices is a variable for tests.
var pciDevices = "/sys/bus/pci/devices"

// A distance is how far a card is from a GPU, in the steps of nvidia-smi topo.
type distance int

const (
	unknownDistance distance = iota // or there is no GPU
	oneSwitch
	severalSwitches
	oneHostBridge
	oneNUMANode
	acrossSockets
)

func (d distance) String() string {
	return [...]string{"unknown", "PIX", "PXB", "PHB", "NODE", "SYS"}[d]
}

// cost orders distances. Any card that is known to be on the GPU's NUMA node beats one that may not be.
func (d distance) cost() int {
	if d == unknownDistance {
		return int(acrossSockets)
	}
	return int(d)
}

// pciPath returns a device's host bridge, the bridges below that, and the device.
func pciPath(address string) []string {
	dir, err := filepath.EvalSymlinks(filepath.Join(pciDevices, address))
	parts := strings.Split(dir, string(filepath.Separator))
	root := slices.IndexFunc(parts, func(part string) bool { return strings.HasPrefix(part, "pci") && strings.Contains(part, ":") })
	if address == "" || err != nil || root < 0 {
		return nil
	}
	return parts[root:]
}

func pciDistance(a, b string) distance {
	x, y := pciPath(a), pciPath(b)
	if x == nil || y == nil {
		return unknownDistance
	}
	shared := 0
	for shared < min(len(x), len(y)) && x[shared] == y[shared] {
		shared++
	}
	switch {
	// Below the shared upstream port of one switch lie only a downstream port and the device.
	case shared >= 2 && max(len(x), len(y))-shared <= 2:
		return oneSwitch
	case shared >= 2:
		return severalSwitches
	case shared == 1:
		return oneHostBridge
	case readPCI(a, "numa_node") == readPCI(b, "numa_node"):
		return oneNUMANode
	}
	return acrossSockets
}

func readPCI(address, file string) string {
	text, _ := os.ReadFile(filepath.Join(pciDevices, address, file))
	return string(text)
}

// bar1Size returns the size of the window through which cards reach a GPU's memory, or 0 if it is unknown.
func bar1Size(address string) int {
	lines := strings.Split(readPCI(address, "resource"), "\n")
	var start, end uint64
	if len(lines) < 2 {
		return 0
	}
	if _, err := fmt.Sscanf(lines[1], "0x%x 0x%x", &start, &end); err != nil || end <= start {
		return 0
	}
	return int(end - start + 1)
}
