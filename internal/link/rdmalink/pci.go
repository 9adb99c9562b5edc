package rdmalink

import (
	"github.com/penstock-go/penstock/internal/host/pci"
	"github.com/penstock-go/penstock/internal/host/sysfs"
)

// systemRoot holds /sys and /proc. It is a variable for tests.
var systemRoot = "/"

type distance = pci.Distance

// acrossSockets is the greatest distance.
const acrossSockets = pci.SYS

func pciDistance(a, b string) distance {
	tree := sysfs.Open(systemRoot)
	return pci.Between(pci.Device{Tree: tree, Address: a}, pci.Device{Tree: tree, Address: b})
}
