package gpu

import (
	"errors"
	"os"

	"github.com/penstock-go/penstock/internal/base/size"
	"github.com/penstock-go/penstock/internal/host/hostmem"
)

// mapHost makes the buffer the owner of a new mapping. For pinned memory it also registers the mapping
// with CUDA, and frees the mapping if that fails.
func (b *Buffer) mapHost(data []byte, err error) error {
	if err != nil {
		return err
	}
	unmap := func() error { return hostmem.Unmap(data) }
	b.host, b.addr, b.free = data, hostmem.Addr(data), unmap
	if !b.memory.pinned {
		return nil
	}
	ctx := b.memory.device.ctx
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
