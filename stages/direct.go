package stages

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/host/sysfs"
	"github.com/penstock-go/penstock/internal/link/gpudirect"
	"github.com/penstock-go/penstock/rdma"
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
	if device == nil {
		return DirectPath{}, errors.New("check for a direct path: the GPU is nil")
	}
	info, tree := device.Info(), sysfs.Open("/")
	if o := gpudirect.GPUObstacles(info); o != nil {
		return DirectPath{}, fmt.Errorf("%w: %v", ErrNoPath, o)
	}
	all, err := rdma.Ports()
	if err != nil {
		return DirectPath{}, fmt.Errorf("%w: %w", ErrNoPath, err)
	}
	ports, err := gpudirect.RankPorts(tree, &info, all, nic, nil)
	if err != nil {
		return DirectPath{}, fmt.Errorf("%w: %w", ErrNoPath, err)
	}
	var why []string
	for _, p := range ports {
		if p.Unusable != nil {
			why = append(why, p.Unusable.Error())
			continue
		}
		mode, err := gpudirect.SelectMode(tree, &info, p.Name(), func(mode string) error {
			if !gpudirect.IsDirect(mode) {
				return ErrNoPath
			}
			return gpudirect.Try(ctx, device.Memory(), mode, p.Name(), nil)
		}, func(reason string) { why = append(why, reason) })
		if ctx.Err() != nil {
			return DirectPath{}, context.Cause(ctx)
		}
		if err == nil {
			return DirectPath{p.Name(), mode}, nil
		}
	}
	return DirectPath{}, fmt.Errorf("%w: %s", ErrNoPath, strings.Join(why, "; "))
}
