package cudatest

import (
	"github.com/penstock-go/penstock/internal/driver/cuda"
	"github.com/penstock-go/penstock/internal/host/hostmem"
)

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

func (d device) Unpin(addr uintptr) error { return d.removePinned("cuMemHostUnregister", addr, false) }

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
