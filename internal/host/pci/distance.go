package pci

// A Distance is how far a NIC is from a GPU, in the terms of nvidia-smi topo. The values are sent to peers.
type Distance int

// The distances, nearest first.
const (
	Unknown Distance = iota // or there is no GPU
	PIX
	PXB
	PHB
	NODE
	SYS
)

func (d Distance) String() string {
	return [...]string{"unknown", "PIX", "PXB", "PHB", "NODE", "SYS"}[d]
}

// Meaning says what lies between the two devices, and what that does to a direct transfer. A Grace CPU reaches its
// GPU by NVLink-C2C, which is faster than any NIC.
func (d Distance) Meaning(grace bool) string {
	if grace && (d == PHB || d == NODE) {
		return "the GPU's own Grace CPU, and NVLink-C2C: full speed"
	}
	return [...]string{
		"one of the two is not on a PCI bus that can be seen",
		"one PCIe switch: full speed",
		"several PCIe switches, but no CPU: full speed",
		"one host bridge of the CPU: works, but on some CPUs slowly, above all out of the GPU",
		"two host bridges of one NUMA node: works, but is slow",
		"the link between CPU sockets: slowest, and fails on some boards",
	}[d]
}

// Cost ranks a distance, lowest best. An unknown distance ranks with SYS.
func (d Distance) Cost() int {
	if d == Unknown {
		return int(SYS)
	}
	return int(d)
}

// commonPath returns two devices' paths, and the length of their common prefix.
func commonPath(a, b Device) (x, y []string, shared int) {
	x, y = a.Path(), b.Path()
	for shared < min(len(x), len(y)) && x[shared] == y[shared] {
		shared++
	}
	return x, y, shared
}

// Between returns the distance between two devices.
func Between(a, b Device) Distance {
	switch x, y, shared := commonPath(a, b); {
	case x == nil || y == nil:
		return Unknown
	// With one switch between them, each path has only a downstream port and the device after the common part.
	case shared >= 2 && max(len(x), len(y))-shared <= 2:
		return PIX
	case shared >= 2:
		return PXB
	case shared == 1:
		return PHB
	case a.Node() == b.Node():
		return NODE
	}
	return SYS
}

// SwitchPorts returns the bridges that traffic between two devices crosses, if it need not go through the CPU.
func SwitchPorts(a, b Device) (ports []Device) {
	x, y, shared := commonPath(a, b)
	for _, path := range [][]string{x, y} {
		for i := shared; shared >= 2 && i < len(path)-1; i++ {
			ports = append(ports, Device{a.Tree, path[i]})
		}
	}
	return ports
}
