package cudatest

import (
	"fmt"
	"maps"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/cuda"
)

// A Mock is a CUDA driver. Set its fields before a device is first opened.
type Mock struct {
	// GPUs is the number of devices. They differ only in the last byte of their UUIDs, and share their memory.
	GPUs       int
	Attributes map[cuda.Attribute]int
	Model      cuda.Identity
	// OnFlush is called for each GPUDirect flush.
	OnFlush func()
	// ExportError, if set, is what exporting a dma-buf fails with.
	ExportError error
	// NoHostRegister makes cuMemHostRegister fail.
	NoHostRegister bool
	// NoHostPointer gives kernels another address for registered memory, as where
	// CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM is 0.
	NoHostPointer bool

	// Copies counts the copies enqueued on streams.
	Copies atomic.Int64

	fault atomic.Pointer[cuda.Error] // set by a kernel that faults; every later wait reports it

	mu        sync.Mutex
	changed   sync.Cond // a stream has work, or has done some
	regions   []*region
	pinned    map[uintptr]pinnedRange // by host address
	opened    map[int]bool
	streams   map[cuda.Stream]*stream
	events    map[cuda.Event]*point
	modules   map[cuda.Module]string
	functions []Kernel
	handles   uintptr
}

// New returns a mock that answers like a recent data-centre GPU.
func New() *Mock {
	f := &Mock{
		Attributes: map[cuda.Attribute]int{
			cuda.Multiprocessors: 4, cuda.ComputeMajor: 9, cuda.VirtualMemory: 1, cuda.FileHandles: 1,
			cuda.GPUDirect: 1, cuda.GPUDirectVMM: 1, cuda.DMABuf: 1,
			cuda.FlushOptions: cuda.FlushFromHost, cuda.WriteOrdering: cuda.OrderedForOwner,
		},
		GPUs:    1,
		Model:   cuda.Identity{Name: "mock GPU (test double)", PCI: "ffff:00:00.0", Bytes: 4 << 30},
		pinned:  map[uintptr]pinnedRange{},
		opened:  map[int]bool{},
		streams: map[cuda.Stream]*stream{},
		events:  map[cuda.Event]*point{},
		modules: map[cuda.Module]string{},
	}
	f.changed.L = &f.mu
	return f
}

// Install puts a new mock in the driver's place until the test ends. Such tests cannot be parallel.
func Install(t testing.TB) *Mock {
	if runtime.GOOS != "linux" {
		t.Skip("the mock GPU needs Linux")
	}
	f := New()
	t.Cleanup(cuda.Install(f))
	return f
}

// Device opens the installed mock.
func (f *Mock) Device(t testing.TB) *gpu.Device {
	t.Helper()
	d, err := gpu.Open(0)
	if err != nil {
		t.Fatal(err)
	}
	return d
}

// Version implements cuda.Driver.
func (*Mock) Version() int { return 13000 }

// Count implements cuda.Driver.
func (f *Mock) Count() (int, error) { return f.GPUs, nil }

// Identity implements cuda.Driver.
func (f *Mock) Identity(ordinal int) (cuda.Identity, error) {
	id := f.Model
	id.UUID[15] += byte(ordinal)
	return id, nil
}

// Open implements cuda.Driver.
func (f *Mock) Open(ordinal int) (cuda.Context, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.opened[ordinal] = true
	return device{f}, nil
}

// Contexts returns the ordinals of the devices that have a context, in order.
func (f *Mock) Contexts() []int {
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.Sorted(maps.Keys(f.opened))
}

// Buffers returns how many device allocations and pinned ranges are live.
func (f *Mock) Buffers() int {
	f.mu.Lock()
	defer f.mu.Unlock()
	return len(f.regions) + len(f.pinned)
}

// device is the mock's cuda.Context.
type device struct{ f *Mock }

func (d device) Handle() uintptr                { return 1 }
func (d device) Attribute(a cuda.Attribute) int { return d.f.Attributes[a] }

func (d device) FlushRemoteWrites() error {
	if d.f.OnFlush != nil {
		d.f.OnFlush()
	}
	return nil
}

func invalid(call, format string, args ...any) error {
	return &cuda.Error{Call: call, Code: 1, Text: "invalid argument: " + fmt.Sprintf(format, args...)}
}
