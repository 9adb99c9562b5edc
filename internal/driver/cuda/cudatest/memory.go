package cudatest

import (
	"errors"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/penstock-go/penstock/internal/base/size"
	"github.com/penstock-go/penstock/internal/driver/cuda"
	"github.com/penstock-go/penstock/internal/host/hostmem"
)

// A region is one device allocation. Callers get guard's addresses, which fault. The bytes are in data.
type region struct {
	guard, data []byte
	file        *os.File
	readOnly    bool // data is mapped that way too, so a kernel that writes to it faults
}

// Bytes returns the bytes at a range of device addresses, or nil if they are not all device memory.
func (m *Mock) Bytes(addr uintptr, n int) []byte {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.deviceBytes(addr, n)
}

func (m *Mock) find(addr uintptr) (*region, int) {
	for _, r := range m.regions {
		if offset := addr - hostmem.Addr(r.guard); offset < uintptr(len(r.guard)) {
			return r, int(offset)
		}
	}
	return nil, 0
}

func (m *Mock) deviceBytes(addr uintptr, n int) []byte {
	if r, offset := m.find(addr); r != nil && offset+n <= len(r.data) {
		return r.data[offset : offset+n]
	}
	return nil
}

// resolve returns the CPU's address for a host or device address, or 0 for a range that overruns device memory.
func (m *Mock) resolve(addr uintptr, n int) uintptr {
	if r, _ := m.find(addr); r != nil {
		return hostmem.Addr(m.deviceBytes(addr, n))
	}
	return addr
}

func (d device) FreeBytes() (int, error) {
	d.m.mu.Lock()
	defer d.m.mu.Unlock()
	free := d.m.Model.Bytes
	for _, r := range d.m.regions {
		free -= len(r.data)
	}
	return free, nil
}

func (d device) add(data []byte, file *os.File, readOnly bool) (uintptr, error) {
	guard, err := unix.Mmap(-1, 0, len(data), unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		return 0, err
	}
	d.m.mu.Lock()
	defer d.m.mu.Unlock()
	d.m.regions = append(d.m.regions, &region{guard, data, file, readOnly})
	return hostmem.Addr(guard), nil
}

func (d device) Alloc(n int) (uintptr, error) {
	if err := d.m.fault.Load(); err != nil {
		return 0, err
	}
	if free, _ := d.FreeBytes(); n > free {
		return 0, &cuda.Error{Call: "cuMemAlloc", Code: cuda.OutOfMemory, Text: "out of memory"}
	}
	data, file, err := hostmem.MapShared(size.RoundUp(n, os.Getpagesize()))
	if err != nil {
		return 0, err
	}
	return d.add(data, file, false)
}

func (d device) Free(addr uintptr) error {
	d.m.Stalls.Add(1)
	return d.Unmap(addr, 0)
}

func (d device) Unmap(addr uintptr, _ int) error {
	d.m.mu.Lock()
	defer d.m.mu.Unlock()
	r, offset := d.m.find(addr)
	if r == nil || offset != 0 {
		return invalid("cuMemFree", "%#x was not allocated", addr)
	}
	d.m.regions = slices.DeleteFunc(d.m.regions, func(other *region) bool { return other == r })
	if r.file != nil {
		r.file.Close()
	}
	return errors.Join(unix.Munmap(r.guard), hostmem.Unmap(r.data))
}

func (d device) AllocShared(n int) (uintptr, int, error) {
	addr, err := d.Alloc(n)
	if err != nil {
		return 0, 0, err
	}
	fd, err := d.export(addr, 0)
	return addr, fd, err
}

func (d device) Import(fd, n int, readOnly bool) (uintptr, error) {
	own, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return 0, err
	}
	file := os.NewFile(uintptr(own), "imported")
	defer file.Close()
	mapFile := hostmem.Import
	if readOnly {
		mapFile = hostmem.ImportReadOnly
	}
	data, err := mapFile(file, size.RoundUp(n, os.Getpagesize()))
	if err != nil {
		return 0, invalid("cuMemImportFromShareableHandle", "%v", err)
	}
	return d.add(data, nil, readOnly)
}

// ExportDMABuf returns the memfd behind a whole allocation, in place of a dma-buf.
func (d device) ExportDMABuf(addr uintptr, n int) (int, error) {
	if d.m.ExportError != nil {
		return 0, d.m.ExportError
	}
	if d.m.Attributes[cuda.DMABuf] == 0 {
		return 0, &cuda.Error{Call: "cuMemGetHandleForAddressRange", Code: cuda.NotSupported, Text: "operation not supported"}
	}
	return d.export(addr, n)
}

func (d device) export(addr uintptr, n int) (int, error) {
	d.m.mu.Lock()
	defer d.m.mu.Unlock()
	r, offset := d.m.find(addr)
	if r == nil || r.file == nil || offset != 0 || n > len(r.data) || n%os.Getpagesize() != 0 {
		return 0, invalid("cuMemGetHandleForAddressRange", "%d bytes at %#x are not whole pages of an allocation", n, addr)
	}
	return unix.FcntlInt(r.file.Fd(), unix.F_DUPFD_CLOEXEC, 0)
}

// A pinnedRange is host memory that kernels can reach.
type pinnedRange struct {
	n       int
	mapped  uintptr // the address that kernels use
	mapping []byte  // set if AllocHost made it
}

// pinnedBytes returns the bytes at a kernel's address, or nil if they are not all pinned memory.
func (m *Mock) pinnedBytes(addr uintptr, n int) []byte {
	for start, r := range m.pinned {
		if offset := addr - r.mapped; offset < uintptr(r.n) && int(offset)+n <= r.n {
			return hostmem.At(start+offset, n)
		}
	}
	return nil
}

func (d device) addPinned(addr uintptr, r pinnedRange) {
	d.m.mu.Lock()
	defer d.m.mu.Unlock()
	d.m.pinned[addr] = r
}

func (d device) removePinned(call string, addr uintptr, own bool) error {
	d.m.mu.Lock()
	defer d.m.mu.Unlock()
	r, ok := d.m.pinned[addr]
	if !ok || own != (r.mapping != nil) {
		return invalid(call, "%#x was not pinned that way", addr)
	}
	delete(d.m.pinned, addr)
	if own {
		return hostmem.Unmap(r.mapping)
	}
	return nil
}

func (d device) Pin(addr uintptr, n int) error {
	if d.m.NoHostRegister {
		return &cuda.Error{Call: "cuMemHostRegister", Code: cuda.NotSupported, Text: "operation not supported"}
	}
	r := pinnedRange{n: n, mapped: addr}
	if d.m.NoHostPointer {
		r.mapped = ^uintptr(0) - addr - uintptr(n) + 1 // in Linux's half of the address space, so it overlaps nothing
	}
	d.addPinned(addr, r)
	return nil
}

func (d device) Unpin(addr uintptr) error {
	d.m.Stalls.Add(1)
	return d.removePinned("cuMemHostUnregister", addr, false)
}

// AllocHost guarantees no more than CUDA does: its memory is neither zeroed nor page-aligned.
func (d device) AllocHost(n int) (uintptr, error) {
	const skew = 512
	mapping, err := hostmem.Map(n + skew)
	if err != nil {
		return 0, err
	}
	for i := range mapping {
		mapping[i] = 0xa5
	}
	addr := hostmem.Addr(mapping) + skew
	d.addPinned(addr, pinnedRange{n, addr, mapping})
	return addr, nil
}

func (d device) FreeHost(addr uintptr) error { return d.removePinned("cuMemFreeHost", addr, true) }

func (d device) DevicePointer(addr uintptr) (uintptr, error) {
	d.m.mu.Lock()
	defer d.m.mu.Unlock()
	for start, r := range d.m.pinned {
		if offset := addr - start; offset < uintptr(r.n) {
			return r.mapped + offset, nil
		}
	}
	return 0, invalid("cuMemHostGetDevicePointer", "%#x is not pinned", addr)
}
