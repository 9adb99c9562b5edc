package gpu

import (
	"errors"
	"fmt"
	"os"

	"github.com/penstock-go/penstock/internal/base/size"
	"github.com/penstock-go/penstock/internal/driver/cuda"
	"github.com/penstock-go/penstock/internal/host/hostmem"
)

// A Memory is a place to allocate from: [Host], [Device.Pinned] or [Device.Memory]. Memory values can
// be compared with ==.
type Memory struct {
	device *Device
	paging hostmem.Paging
	pinned bool
}

// Host is ordinary host memory, and the zero Memory.
var Host Memory

// Memory returns the device's own memory, which the CPU cannot read or write.
func (d *Device) Memory() Memory { return Memory{device: d} }

// Pinned returns page-locked host memory. GPUs copy to and from it at full speed, and kernels can use it.
func (d *Device) Pinned() Memory { return Memory{device: d, pinned: true} }

// Sparse returns memory whose buffers take up each page only when it is first touched, which suits large slots for frames
// that are mostly small. That applies only to [Host], and those buffers report Host as their memory.
func (m Memory) Sparse() Memory {
	if m.device == nil {
		m.paging = hostmem.Sparse
	}
	return m
}

// OnDevice reports whether this is a GPU's own memory.
func (m Memory) OnDevice() bool { return m.device != nil && !m.pinned }

// Device returns the GPU that owns or pinned the memory, or nil for ordinary host memory.
func (m Memory) Device() *Device { return m.device }

// String returns "host", "pinned" or "gpu:N".
func (m Memory) String() string {
	switch {
	case m.pinned:
		return "pinned"
	case m.device != nil:
		return m.device.String()
	}
	return "host"
}

// devicePage is the GPU's page size. Allocations are rounded up to it so that they share no page:
// registering one with a NIC then exposes no other.
const devicePage = 2 << 20

// Alloc returns a page-aligned buffer of n bytes. Host memory starts zeroed; device memory does not.
func (m Memory) Alloc(n int) (*Buffer, error) {
	return m.newBuffer("allocate", n, func(b *Buffer) (err error) {
		switch {
		case m.pinned:
			return b.allocPinned()
		case !m.OnDevice():
			return b.mapHost(m.paging.Map(n))
		}
		b.addr, err = m.device.ctx.Alloc(size.RoundUp(n, devicePage))
		b.free = func() error { return m.device.ctx.Free(b.addr) }
		return err
	})
}

// AllocShared is like Alloc, but another process on this host can map the buffer with [Memory.Import].
func (m Memory) AllocShared(n int) (*Buffer, error) {
	return m.newBuffer("allocate shareable", n, func(b *Buffer) error {
		if !m.OnDevice() {
			data, file, err := m.paging.MapShared(n)
			b.file = file
			return b.mapHost(data, err)
		}
		addr, fd, err := m.device.ctx.AllocShared(n)
		if err == nil {
			b.addr, b.file = addr, os.NewFile(uintptr(fd), "cuda")
			b.free = func() error { return m.device.ctx.Unmap(addr, n) }
		}
		return err
	})
}

// Import maps a buffer of n bytes that another process got from AllocShared, given its
// [Buffer.File]. The caller may close the file afterwards. Device memory is mapped for m's GPU,
// which may be a peer of the GPU that holds the buffer.
func (m Memory) Import(file *os.File, n int) (*Buffer, error) {
	return m.newBuffer("import", n, func(b *Buffer) (err error) {
		if !m.OnDevice() {
			return b.mapHost(m.paging.Import(file, n))
		}
		b.addr, err = m.device.ctx.Import(int(file.Fd()), n, false)
		b.free = func() error { return m.device.ctx.Unmap(b.addr, n) }
		return err
	})
}

// ImportReadOnly is like [Memory.Import], but a copy to the buffer fails, and any other write is a fault: it crashes the process
// or, from a kernel, makes CUDA fail every later call. It is not for pinned memory.
func (m Memory) ImportReadOnly(file *os.File, n int) (*Buffer, error) {
	return m.newBuffer("import", n, func(b *Buffer) (err error) {
		b.readOnly = true
		switch {
		case m.pinned:
			return errors.New("a read-only mapping cannot be pinned, so import it as gpu.Host")
		case !m.OnDevice():
			return b.mapHost(hostmem.ImportReadOnly(file, n))
		}
		b.addr, err = m.device.ctx.Import(int(file.Fd()), n, true)
		b.free = func() error { return m.device.ctx.Unmap(b.addr, n) }
		return err
	})
}

// Wrap returns a buffer for n bytes that another library owns. The address must be in memory of this
// kind, outside the Go heap. Nothing is copied, and Free does not free the bytes.
func (m Memory) Wrap(addr uintptr, n int) (*Buffer, error) {
	return m.newBuffer("wrap", n, func(b *Buffer) (err error) {
		if addr == 0 {
			return errors.New("the address is null")
		}
		b.addr = addr
		if !m.OnDevice() {
			b.host = hostmem.At(addr, n)
		}
		if m.pinned {
			if b.mapped, err = m.device.ctx.DevicePointer(addr); err != nil {
				return fmt.Errorf("CUDA has not pinned and mapped %#x, so wrap it as gpu.Host: %w", addr, err)
			}
		}
		return nil
	})
}

// WrapBytes returns a buffer in host memory for a Go slice. Nothing is copied. The compiler puts
// the slice on the heap, so its address is valid for as long as the buffer is reachable.
func WrapBytes(data []byte) *Buffer {
	return &Buffer{host: data, addr: hostmem.Addr(data), n: len(data)}
}

// newBuffer has fill set up a buffer, and explains a failure.
func (m Memory) newBuffer(verb string, n int, fill func(*Buffer) error) (*Buffer, error) {
	if n <= 0 {
		return nil, fmt.Errorf("%s %d bytes of %s memory: the size must be positive", verb, n, m)
	}
	b := &Buffer{memory: m, n: n}
	b.memory.paging = hostmem.Resident
	err := fill(b)
	if err == nil {
		return b, nil
	}
	if b.file != nil {
		b.file.Close()
	}
	if e, ok := errors.AsType[*cuda.Error](err); ok && e.Code == cuda.OutOfMemory && m.OnDevice() {
		if free, e := m.device.ctx.FreeBytes(); e == nil {
			err = fmt.Errorf("only %s is free: %w", size.String(free), err)
		}
	}
	return nil, fmt.Errorf("%s %s of %s memory: %w", verb, size.String(n), m, err)
}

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
