// Package cuda calls the CUDA driver API, which it loads at run time. Package gpu is built on it.
//
// cuda.go defines the interfaces, which package cudatest implements as a mock, and chooses between the mock
// and libcuda. driver_linux.go and context_linux.go call libcuda, and errors.go classifies its errors.
package cuda

import (
	"sync/atomic"
	"time"

	"github.com/penstock-go/penstock/internal/driver/dynlib"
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

// LegacyStream is CU_STREAM_LEGACY, and PerThreadStream is CU_STREAM_PER_THREAD.
const (
	LegacyStream    Stream = 1
	PerThreadStream Stream = 2
)

// Attribute is a CUdevice_attribute.
type Attribute int

// The attributes in use.
const (
	Multiprocessors Attribute = 16
	Integrated      Attribute = 18
	ComputeMajor    Attribute = 75
	ComputeMinor    Attribute = 76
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
	// Identity does not create a context, which would take hundreds of megabytes of the device's memory.
	Identity(ordinal int) (Identity, error)
	// Open retains a device's primary context for the life of the process.
	Open(ordinal int) (Context, error)
	// Owner returns the ordinal of the device for which memory was allocated, which may be managed memory.
	Owner(addr uintptr) (int, error)
	// Current returns the device of the calling thread's context, if it has one.
	Current() (ordinal int, ok bool)
}

// Identity describes the GPU that has a given ordinal.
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

// A Context is a device's primary context. Any goroutine may call its methods: each makes the context
// current on its thread, and then restores the previous one. Host and device addresses share one address space.
type Context interface {
	Handle() uintptr
	// Attribute returns 0 for an attribute that the driver does not know.
	Attribute(Attribute) int
	FreeBytes() (int, error)

	Alloc(n int) (uintptr, error)
	Free(addr uintptr) error
	// AllocShared returns device memory, and a file descriptor with which another process can import it.
	// Like Import and Unmap, it rounds n up to the allocation granularity.
	AllocShared(n int) (addr uintptr, fd int, err error)
	Import(fd, n int, readOnly bool) (uintptr, error)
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
	// Elapsed returns the time between two completed timing events.
	Elapsed(from, to Event) (time.Duration, error)
	DestroyEvent(Event) error
	Record(Event, Stream) error
	Query(Event) (done bool, err error)
	Wait(Stream, Event) error
	Copy(s Stream, dst, src uintptr, n int) error

	Load(ptx string) (Module, error)
	Unload(Module) error
	Function(m Module, name string) (Function, error)
	// Launch takes the kernel's parameters as bytes, at the offsets that the kernel expects.
	Launch(s Stream, f Function, l Launch, params []byte) error

	// These two cover all the context's streams, including those of other libraries.

	// RecordAll records an event that completes after all work enqueued so far. Before CUDA 12.5 it fails with NotSupported.
	RecordAll(Event) error
	// SyncAll blocks its thread until all work enqueued so far has finished.
	SyncAll() error
}

var search = dynlib.Search{
	Name: "the CUDA driver", Files: []string{"libcuda.so.1"}, SystemOnly: true,
	Install: "the NVIDIA driver, or give the container a GPU",
}

// lib holds the driver's functions. Declare each by its versioned name, such as cuMemAlloc_v2: the
// bare name of such a function is an obsolete ABI.
var lib dynlib.Library

var installed atomic.Pointer[Driver]

// Load returns the driver, or an error that says why there is none.
func Load() (Driver, error) {
	if d := installed.Load(); d != nil {
		return *d, nil
	}
	return load()
}

// Install makes Load return a mock until restore is called.
func Install(d Driver) (restore func()) {
	previous := installed.Swap(&d)
	return func() { installed.Store(previous) }
}
