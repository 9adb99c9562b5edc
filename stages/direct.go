package stages

import (
	"context"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/stream"
)

// A DirectPath is a NIC port that can reach a GPU's memory without staging, and the mode in which it does.
type DirectPath struct {
	Card string // the port, as "NAME:PORT"; pass it to [Card]
	Mode string // "dmabuf" or "peermem"
}

// CheckDirect tests whether an RDMA NIC can reach a GPU's memory directly. It registers 1 MiB, writes into it and out of it
// through a loopback connection, and checks the bytes. nic is "NAME" or "NAME:PORT". If it is "", every port is tried in the
// order that a stream prefers, nearest to the GPU first.
//
// If no port works, the error wraps [ErrNoPath], and gives each reason with its fix.
func CheckDirect(ctx context.Context, device *gpu.Device, nic string) (DirectPath, error) {
	port, mode, err := stream.CheckDirect(ctx, device, nic)
	return DirectPath{port, mode}, err
}
