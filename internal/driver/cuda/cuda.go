// Package cuda is the one door to the CUDA driver API, which it loads at run time.
package cuda

import (
	"sync/atomic"
	"time"
)

// Driver handles.
type (
	// Stream is a CUstream.
	Stream uintptr
	// Event is a CUevent.
	Event uintptr
	// Module is a CUmodule.
	Module uintptr
	// Function is a CUfunction.
	Function uintptr
)

// Attribute is a CUdevice_attribute.
type Attribute int

// The attributes in use.
const (
	Multiprocessors Attribute = 16
	Integrated      Attribute = 18
	ComputeMajor    Attribute = 75
	ComputeMinor    Attribute = 76
	VirtualMemory   Attribute = 102
	FileHandles     Attribute = 103
	GPUDirectVMM    Attribute = 110
	GPUDirect       Attribute = 116
	FlushOptions    Attribute = 117
	WriteOrdering   Attribute = 118
	DMABuf          Attribute = 124
)

// Values of the FlushOptions and WriteOrdering attributes.
const (
	FlushFromHost   = 1
	OrderedForOwner = 100
)

// A Driver is an initialised CUDA driver.
type Driver interface {
	Version() int
	Count() (int, error)
	// Identity makes no context, which would take hundreds of megabytes of the device's memory.
	Identity(ordinal int) (Identity, error)
	// Open retains a device's primary context for the life of the process.
	Open(ordinal int) (Context, error)
}

// Identity says which GPU an ordinal stands for.
type Identity struct {
	Name, PCI string
	UUID      [16]byte
	Bytes     int
}

// Launch is the geometry of one kernel launch.
type Launch struct {
	Grid, Block [3]uint32
	Shared      uint32
}

// A Context is a device's primary context. Its methods may be called from any goroutine: each
// makes the context current on whichever thread it runs, and then restores what was. Addresses are unified.
type Context interface {
	Handle() uintptr
	// Attribute returns 0 for one that the driver does not know.
	Attribute(Attribute) int
	FreeBytes() (int, error)

	Alloc(n int) (uintptr, error)
	Free(addr uintptr) error
	// AllocShared returns virtual memory and a descriptor by which another process can import it.
	// Like Import and Unmap, it rounds n up to the allocation granularity.
	AllocShared(n int) (addr uintptr, fd int, err error)
	Import(fd, n int) (uintptr, error)
	Unmap(addr uintptr, n int) error
	Pin(addr uintptr, n int) error
	Unpin(addr uintptr) error
	// AllocHost returns pinned memory that kernels reach at its host address. It is not zeroed.
	AllocHost(n int) (uintptr, error)
	FreeHost(addr uintptr) error
	// DevicePointer returns the address at which kernels reach pinned memory.
	DevicePointer(addr uintptr) (uintptr, error)
	ExportDMABuf(addr uintptr, n int) (fd int, err error)
	FlushRemoteWrites() error

	NewStream() (Stream, error)
	DestroyStream(Stream) error
	NewEvent() (Event, error)
	NewTimingEvent() (Event, error)
	// Elapsed takes two timing events that have happened.
	Elapsed(from, to Event) (time.Duration, error)
	DestroyEvent(Event) error
	Record(Event, Stream) error
	Query(Event) (done bool, err error)
	Wait(Stream, Event) error
	Copy(s Stream, dst, src uintptr, n int) error

	Load(ptx string) (Module, error)
	Unload(Module) error
	Function(m Module, name string) (Function, error)
	// Launch takes the kernel's parameters packed as the kernel lays them out.
	Launch(s Stream, f Function, l Launch, params []byte) error
}

var double atomic.Pointer[Driver]

// Load returns the driver, or says why there is none.
func Load() (Driver, error) {
	if d := double.Load(); d != nil {
		return *d, nil
	}
	return load()
}

// Install makes Load return a test double until restore is called.
func Install(d Driver) (restore func()) {
	previous := double.Swap(&d)
	return func() { double.Store(previous) }
}
