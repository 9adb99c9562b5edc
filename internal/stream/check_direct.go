package stream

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

// CheckDirect implements stages.CheckDirect.
func CheckDirect(ctx context.Context, device *gpu.Device, nic string) (port, mode string, err error) {
	if device == nil {
		return "", "", errors.New("check for a direct path: the GPU is nil")
	}
	info, tree := device.Info(), sysfs.Open("/")
	if o := gpudirect.GPUObstacles(info); o != nil {
		return "", "", fmt.Errorf("%w: %v", ErrNoPath, o)
	}
	all, err := rdma.Ports()
	if err != nil {
		return "", "", fmt.Errorf("%w: %w", ErrNoPath, err)
	}
	ports, err := gpudirect.RankPorts(tree, &info, all, nic, nil)
	if err != nil {
		return "", "", fmt.Errorf("%w: %w", ErrNoPath, err)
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
			return "", "", context.Cause(ctx)
		}
		if err == nil {
			return p.Name(), mode, nil
		}
	}
	return "", "", fmt.Errorf("%w: %s", ErrNoPath, strings.Join(why, "; "))
}
