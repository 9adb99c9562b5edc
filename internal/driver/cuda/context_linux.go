//go:build cgo

package cuda

// #include <stdlib.h>
// #include "abi.h"
import "C"

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"syscall"
	"time"
	"unsafe"

	"github.com/penstock-go/penstock/internal/base/size"
)

var (
	cuDeviceGetAttribute           = lib.Optional("cuDeviceGetAttribute")
	cuMemGetInfo                   = lib.Optional("cuMemGetInfo_v2")
	cuMemAlloc                     = lib.Optional("cuMemAlloc_v2")
	cuMemFree                      = lib.Optional("cuMemFree_v2")
	cuMemGetAllocationGranularity  = lib.Optional("cuMemGetAllocationGranularity")
	cuMemCreate                    = lib.Optional("cuMemCreate")
	cuMemRelease                   = lib.Optional("cuMemRelease")
	cuMemAddressReserve            = lib.Optional("cuMemAddressReserve")
	cuMemAddressFree               = lib.Optional("cuMemAddressFree")
	cuMemMap                       = lib.Optional("cuMemMap")
	cuMemUnmap                     = lib.Optional("cuMemUnmap")
	cuMemSetAccess                 = lib.Optional("cuMemSetAccess")
	cuMemExportToShareableHandle   = lib.Optional("cuMemExportToShareableHandle")
	cuMemImportFromShareableHandle = lib.Optional("cuMemImportFromShareableHandle")
	cuMemHostRegister              = lib.Optional("cuMemHostRegister_v2")
	cuMemHostUnregister            = lib.Optional("cuMemHostUnregister")
	cuMemHostAlloc                 = lib.Optional("cuMemHostAlloc")
	cuMemFreeHost                  = lib.Optional("cuMemFreeHost")
	cuMemHostGetDevicePointer      = lib.Optional("cuMemHostGetDevicePointer_v2")
	cuMemGetHandleForAddressRange  = lib.Optional("cuMemGetHandleForAddressRange")
	cuFlushGPUDirectRDMAWrites     = lib.Optional("cuFlushGPUDirectRDMAWrites")
	cuStreamCreate                 = lib.Optional("cuStreamCreate")
	cuStreamDestroy                = lib.Optional("cuStreamDestroy_v2")
	cuStreamWaitEvent              = lib.Optional("cuStreamWaitEvent")
	cuEventCreate                  = lib.Optional("cuEventCreate")
	cuEventDestroy                 = lib.Optional("cuEventDestroy_v2")
	cuEventRecord                  = lib.Optional("cuEventRecord")
	cuEventQuery                   = lib.Optional("cuEventQuery")
	cuEventElapsedTime             = lib.Optional("cuEventElapsedTime")
	cuCtxRecordEvent               = lib.Optional("cuCtxRecordEvent")
	cuCtxSynchronize               = lib.Optional("cuCtxSynchronize")
	cuMemcpyAsync                  = lib.Optional("cuMemcpyAsync")
	cuModuleLoadDataEx             = lib.Optional("cuModuleLoadDataEx")
	cuModuleUnload                 = lib.Optional("cuModuleUnload")
	cuModuleGetFunction            = lib.Optional("cuModuleGetFunction")
)

func (c *context) Handle() uintptr { return uintptr(c.handle) }

func (c *context) Attribute(a Attribute) int {
	v, _ := result[C.int](c, cuDeviceGetAttribute, uintptr(a), c.device) // 0 if the driver does not know it
	return int(v)
}

func (c *context) FreeBytes() (int, error) {
	var free, total C.size_t
	err := c.call(cuMemGetInfo, uintptr(unsafe.Pointer(&free)), uintptr(unsafe.Pointer(&total)))
	return int(free), err
}

func (c *context) Alloc(n int) (uintptr, error) { return result[uintptr](c, cuMemAlloc, uintptr(n)) }
func (c *context) Free(addr uintptr) error      { return c.call(cuMemFree, addr) }

func (c *context) location() C.ps_location {
	return C.ps_location{_type: C.PS_LOCATION_DEVICE, id: C.int(c.device)}
}

// sharedAllocation returns the properties of shareable memory on this device, and n rounded up to its granularity.
func (c *context) sharedAllocation(n int) (*C.ps_allocation, uintptr, error) {
	prop := &C.ps_allocation{_type: C.PS_ALLOCATION_PINNED, handle_types: C.PS_HANDLE_FD, location: c.location()}
	prop.flags.gpudirect = C.uchar(c.Attribute(GPUDirectVMM))
	var unit C.size_t
	if err := c.call(cuMemGetAllocationGranularity, uintptr(unsafe.Pointer(&unit)), uintptr(unsafe.Pointer(prop)), 0); err != nil {
		return nil, 0, err
	}
	return prop, uintptr(size.RoundUp(n, int(unit))), nil
}

func (c *context) AllocShared(n int) (uintptr, int, error) {
	prop, length, err := c.sharedAllocation(n)
	if err != nil {
		return 0, 0, err
	}
	var handle uintptr
	if err := c.call(cuMemCreate, uintptr(unsafe.Pointer(&handle)), length, uintptr(unsafe.Pointer(prop)), 0); err != nil {
		return 0, 0, err
	}
	defer c.release(handle)
	fd, err := result[C.int](c, cuMemExportToShareableHandle, handle, C.PS_HANDLE_FD, 0)
	if err != nil {
		return 0, 0, err
	}
	syscall.CloseOnExec(int(fd))
	addr, err := c.mapHandle(handle, length, C.PS_ACCESS_READ_WRITE)
	if err != nil {
		_ = syscall.Close(int(fd))
	}
	return addr, int(fd), err
}

func (c *context) Import(fd, n int, readOnly bool) (uintptr, error) {
	_, length, err := c.sharedAllocation(n)
	if err != nil {
		return 0, err
	}
	handle, err := result[uintptr](c, cuMemImportFromShareableHandle, uintptr(fd), C.PS_HANDLE_FD)
	if err != nil {
		return 0, err
	}
	defer c.release(handle)
	if readOnly {
		return c.mapHandle(handle, length, C.PS_ACCESS_READ)
	}
	return c.mapHandle(handle, length, C.PS_ACCESS_READ_WRITE)
}

// release drops a handle. A mapping keeps the memory alive without it.
func (c *context) release(handle uintptr) { _ = c.call(cuMemRelease, handle) }

func (c *context) mapHandle(handle, length uintptr, rights C.int) (uintptr, error) {
	addr, err := result[uintptr](c, cuMemAddressReserve, length, 0, 0, 0)
	if err != nil {
		return 0, err
	}
	if err = c.call(cuMemMap, addr, length, 0, handle, 0); err == nil {
		access := C.ps_access{location: c.location(), flags: rights}
		if err = c.call(cuMemSetAccess, addr, length, uintptr(unsafe.Pointer(&access)), 1); err == nil {
			return addr, nil
		}
		_ = c.call(cuMemUnmap, addr, length)
	}
	_ = c.call(cuMemAddressFree, addr, length)
	return 0, err
}

func (c *context) Unmap(addr uintptr, n int) error {
	_, length, err := c.sharedAllocation(n)
	if err != nil {
		return err
	}
	return errors.Join(c.call(cuMemUnmap, addr, length), c.call(cuMemAddressFree, addr, length))
}

func (c *context) Pin(addr uintptr, n int) error {
	return c.call(cuMemHostRegister, addr, uintptr(n), C.PS_PIN_PORTABLE|C.PS_PIN_MAPPED)
}

func (c *context) Unpin(addr uintptr) error { return c.call(cuMemHostUnregister, addr) }

func (c *context) AllocHost(n int) (uintptr, error) {
	return result[uintptr](c, cuMemHostAlloc, uintptr(n), C.PS_HOST_PORTABLE|C.PS_HOST_MAPPED)
}

func (c *context) FreeHost(addr uintptr) error { return c.call(cuMemFreeHost, addr) }

func (c *context) DevicePointer(addr uintptr) (uintptr, error) {
	return result[uintptr](c, cuMemHostGetDevicePointer, addr, 0)
}

func (c *context) ExportDMABuf(addr uintptr, n int) (int, error) {
	fd, err := result[C.int](c, cuMemGetHandleForAddressRange, addr, uintptr(n), C.PS_RANGE_DMA_BUF, 0)
	if err == nil {
		syscall.CloseOnExec(int(fd))
	}
	return int(fd), err
}

func (c *context) FlushRemoteWrites() error {
	return c.callNoAlloc(cuFlushGPUDirectRDMAWrites, C.PS_FLUSH_CURRENT_CONTEXT, C.PS_FLUSH_TO_OWNER, 0, 0)
}

func (c *context) NewStream() (Stream, error) {
	return result[Stream](c, cuStreamCreate, C.PS_STREAM_NON_BLOCKING)
}

func (c *context) NewEvent() (Event, error) {
	return result[Event](c, cuEventCreate, C.PS_EVENT_NO_TIMING)
}

func (c *context) DestroyStream(s Stream) error { return c.call(cuStreamDestroy, uintptr(s)) }
func (c *context) DestroyEvent(e Event) error   { return c.call(cuEventDestroy, uintptr(e)) }
func (c *context) Record(e Event, s Stream) error {
	return c.callNoAlloc(cuEventRecord, uintptr(e), uintptr(s), 0, 0)
}

func (c *context) RecordAll(e Event) error {
	return c.callNoAlloc(cuCtxRecordEvent, uintptr(c.handle), uintptr(e), 0, 0)
}

func (c *context) SyncAll() error { return c.call(cuCtxSynchronize) }

func (c *context) NewTimingEvent() (Event, error) { return result[Event](c, cuEventCreate, 0) }

// elapsedPool holds heap variables for the driver to write to, so that timing a frame allocates nothing.
var elapsedPool = sync.Pool{New: func() any { return new(float32) }}

func (c *context) Elapsed(from, to Event) (time.Duration, error) {
	milliseconds := elapsedPool.Get().(*float32)
	defer elapsedPool.Put(milliseconds)
	err := c.callNoAlloc(cuEventElapsedTime, uintptr(unsafe.Pointer(milliseconds)), uintptr(from), uintptr(to), 0)
	return time.Duration(float64(*milliseconds) * float64(time.Millisecond)), err
}

func (c *context) Wait(s Stream, e Event) error {
	return c.callNoAlloc(cuStreamWaitEvent, uintptr(s), uintptr(e), 0, 0)
}

func (c *context) Copy(s Stream, dst, src uintptr, n int) error {
	return c.callNoAlloc(cuMemcpyAsync, dst, src, uintptr(n), uintptr(s))
}

func (c *context) Load(ptx string) (Module, error) {
	const logSize = 4096
	text, log := C.CString(ptx), C.calloc(1, logSize+1)
	defer C.free(unsafe.Pointer(text))
	defer C.free(log)
	var m Module
	options := [2]C.int{C.PS_JIT_ERROR_LOG, C.PS_JIT_ERROR_LOG_SIZE}
	values := [2]uintptr{uintptr(log), logSize}
	err := c.call(cuModuleLoadDataEx, uintptr(unsafe.Pointer(&m)), uintptr(unsafe.Pointer(text)), 2,
		uintptr(unsafe.Pointer(&options)), uintptr(unsafe.Pointer(&values)))
	if detail := strings.TrimSpace(C.GoString((*C.char)(log))); err != nil && detail != "" {
		err = fmt.Errorf("%w: %s", err, detail)
	}
	return m, err
}

func (c *context) Unload(m Module) error { return c.call(cuModuleUnload, uintptr(m)) }

func (c *context) Function(m Module, name string) (Function, error) {
	text := C.CString(name)
	defer C.free(unsafe.Pointer(text))
	return result[Function](c, cuModuleGetFunction, uintptr(m), uintptr(unsafe.Pointer(text)))
}
