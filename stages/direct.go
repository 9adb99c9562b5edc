package stages

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/host/sysfs"
	"github.com/penstock-go/penstock/internal/link/gpudirect"
	"github.com/penstock-go/penstock/rdma"
)

// A DirectPath is a way by which a NIC reaches a GPU's memory.
type DirectPath struct {
	Card string // as "NAME:PORT", for [Card]
	Mode string // "dmabuf" or "peermem"
}

// CheckDirect finds out whether an RDMA NIC can reach a GPU's memory, by trying: it registers 1 MiB,
// writes into it and out of it through the NIC's loopback, and checks the bytes. NIC is "NAME" or
// "NAME:PORT"; with "" each is tried, nearest to the GPU first.
//
// If none can, the error wraps [ErrNoPath], and gives each reason with its fix.
func CheckDirect(ctx context.Context, device *gpu.Device, card string) (DirectPath, error) {
	if device == nil {
		return DirectPath{}, errors.New("check for a direct path: the GPU is nil")
	}
	var why []string
	info, tree := device.Info(), sysfs.Open("/")
	if o := gpudirect.GPUObstacles(info); o != nil {
		return DirectPath{}, fmt.Errorf("%w: %v", ErrNoPath, o)
	}
	ports, err := rdma.Ports()
	if err != nil {
		return DirectPath{}, fmt.Errorf("%w: %w", ErrNoPath, err)
	}
	host := sync.OnceValue(func() gpudirect.Host { return gpudirect.ReadHost(tree) })
	var others []string
	for _, p := range gpudirect.Nearest(tree, info.PCIAddress, ports) {
		if card != "" && card != p.Device && card != p.Name() {
			others = append(others, p.Name())
			continue
		}
		if err := p.Usable(); err != nil {
			why = append(why, err.Error())
			continue
		}
		try := func(mode string) error { return gpudirect.Try(ctx, device.Memory(), mode, p.Name(), rdma.GID{}) }
		mode := gpudirect.Climb(host, info, p.Name(), try, func(reason string) { why = append(why, reason) })
		if ctx.Err() != nil {
			return DirectPath{}, context.Cause(ctx)
		}
		if mode != "" {
			return DirectPath{p.Name(), mode}, nil
		}
	}
	if len(why) == 0 {
		why = []string{fmt.Sprintf("there is no RDMA port %q; this machine has %s", card, strings.Join(others, ", "))}
	}
	return DirectPath{}, fmt.Errorf("%w: %s", ErrNoPath, strings.Join(why, "; "))
}
