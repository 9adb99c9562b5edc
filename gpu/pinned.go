package gpu

import (
	"errors"
	"os"

	"github.com/penstock-go/penstock/internal/base/size"
	"github.com/penstock-go/penstock/internal/host/hostmem"
)

// pin registers the buffer's mapping with CUDA. If that fails, it frees the mapping.
func (b *Buffer) pin() (err error) {
	ctx, unmap := b.memory.device.ctx, b.free
	if err := ctx.Pin(b.addr, b.n); err != nil {
		return errors.Join(err, unmap())
	}
	b.free = func() error { return errors.Join(ctx.Unpin(b.addr), unmap()) }
	if b.mapped, err = ctx.DevicePointer(b.addr); err != nil {
		return errors.Join(err, b.free())
	}
	return nil
}

// allocPinned first maps memory itself and registers it with CUDA, because such a mapping is checked
// against the memory limit and gets huge pages. Some systems refuse the registration. Others, such as
// WSL2, give kernels a different address. The fallback is cuMemHostAlloc, which has one address everywhere.
func (b *Buffer) allocPinned() error {
	data, err := hostmem.Map(b.n)
	if err != nil {
		return err
	}
	if b.mapHost(data, nil) == nil {
		if b.mapped == b.addr {
			return nil
		}
		if err := b.free(); err != nil {
			return err
		}
	}
	// The driver packs small allocations together, but a NIC gets access to whole pages. So take whole pages.
	ctx, page := b.memory.device.ctx, os.Getpagesize()
	start, err := ctx.AllocHost(size.RoundUp(b.n, page) + page)
	if err != nil {
		return err
	}
	b.addr = start + -start%uintptr(page)
	b.mapped, b.host = b.addr, hostmem.At(b.addr, b.n)
	b.free = func() error { return ctx.FreeHost(start) }
	clear(b.host)
	return nil
}
