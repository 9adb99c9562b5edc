package stream

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/host/sysfs"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/gpudirect"
	"github.com/penstock-go/penstock/internal/link/rdmalink"
)

// CheckDirect implements stages.CheckDirect.
func CheckDirect(ctx context.Context, device *gpu.Device, nic string) (port, mode string, err error) {
	if device == nil {
		return "", "", errors.New("check for a direct path: the GPU is nil")
	}
	if o := gpudirect.GPUObstacles(device.Info()); o != nil {
		return "", "", fmt.Errorf("%w: %v", ErrNoPath, o)
	}
	var why []string
	o := link.Options{Device: nic, RDMAMode: link.Direct, OnFallback: func(reason string) { why = append(why, reason) }}
	selector, err := gpudirect.NewSelector(sysfs.Open("/"), device.Memory(), o)
	if err != nil {
		return "", "", fmt.Errorf("%w: %w", ErrNoPath, err)
	}
	for _, c := range selector.Choices {
		err := selector.Try(c.Port.Name(), c.Mode, true, func() error { return rdmalink.Try(ctx, device.Memory(), c.Port.Name(), c.Mode, link.Options{}) })
		if ctx.Err() != nil {
			return "", "", context.Cause(ctx)
		}
		if err == nil {
			return c.Port.Name(), c.Mode, nil
		}
	}
	return "", "", fmt.Errorf("%w: %s", ErrNoPath, strings.Join(why, "; "))
}
