package cudatest

import (
	"github.com/penstock-go/penstock/internal/driver/cuda"
	"github.com/penstock-go/penstock/internal/host/hostmem"
)

// A pinnedRange is host memory that kernels can reach.
type pinnedRange struct {
	n       int
	mapped  uintptr // where they reach it
	mapping []byte  // if it is the mock's own
}

// pinnedBytes returns what lies at a kernel's address, or nil if it is not all pinned memory.
func (f *Mock) pinnedBytes(addr uintptr, n int) []byte {
	for start, r := range f.pinned {
		if offset := addr - r.mapped; offset < uintptr(r.n) && int(offset)+n <= r.n {
			return hostmem.At(start+offset, n)
		}
	}
	return nil
}

func (d device) addPinned(addr uintptr, r pinnedRange) {
	d.f.mu.Lock()
	defer d.f.mu.Unlock()
	d.f.pinned[addr] = r
}

func (d device) removePinned(call string, addr uintptr, own bool) error {
	d.f.mu.Lock()
	defer d.f.mu.Unlock()
	r, ok := d.f.pinned[addr]
	if !ok || own != (r.mapping != nil) {
		return invalid(call, "%#x was not pinned that way", addr)
	}
	delete(d.f.pinned, addr)
	if own {
		return hostmem.Unmap(r.mapping)
	}
	return nil
}

func (d device) Pin(addr uintptr, n int) error {
	if d.f.NoHostRegister {
		return &cuda.Error{Call: "cuMemHostRegister", Code: cuda.NotSupported, Text: "operation not supported"}
	}
	r := pinnedRange{n: n, mapped: addr}
	if d.f.NoHostPointer {
		r.mapped = ^uintptr(0) - addr - uintptr(n) + 1 // in the kernel's half, so no other memory is there
	}
	d.addPinned(addr, r)
	return nil
}

func (d device) Unpin(addr uintptr) error { return d.removePinned("cuMemHostUnregister", addr, false) }

// AllocHost promises no more than CUDA does: its memory is neither zeroed nor page-aligned.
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
	d.f.mu.Lock()
	defer d.f.mu.Unlock()
	for start, r := range d.f.pinned {
		if offset := addr - start; offset < uintptr(r.n) {
			return r.mapped + offset, nil
		}
	}
	return 0, invalid("cuMemHostGetDevicePointer", "%#x is not pinned", addr)
}
