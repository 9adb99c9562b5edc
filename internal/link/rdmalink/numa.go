package rdmalink

import (
	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/host/hostmem"
	"github.com/penstock-go/penstock/rdma"
)

// moveNear moves a ring in ordinary host memory to a NIC's NUMA node. It must come before the
// registration, which pins the pages. A ring that stays where it is works all the same.
func moveNear(port *rdma.Port, ring *gpu.Buffer) {
	if info, err := port.Info(); err == nil && info.NUMANode >= 0 && ring.Memory() == gpu.Host {
		_ = hostmem.MoveTo(ring.Span().Bytes(), info.NUMANode)
	}
}
