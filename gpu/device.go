package gpu

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/penstock-go/penstock/internal/driver/cuda"
)

// ErrUnavailable is wrapped by the error if this machine has no usable GPU.
var ErrUnavailable = errors.New("no usable GPU")

// A Device is one GPU. It stays open for the life of the process.
type Device struct {
	ctx        cuda.Context
	info       Info
	watcher    watcher
	copier     func() (*Stream, error) // returns the stream that Copy uses
	shared     sharedStreams
	modules    loadedModules
	pinnedPool pinnedPool
}

// Info describes a device.
type Info struct {
	Index           int    // its number among the devices that this process can see
	Name            string // such as "NVIDIA H100 80GB HBM3"
	UUID            string // as nvidia-smi writes it
	PCIAddress      string // as sysfs writes it: "0000:3b:00.0"
	Bytes           int    // the size of its memory
	Multiprocessors int
	Compute         int  // the compute capability times ten: 90 for 9.0
	Driver          int  // the newest CUDA version that the driver supports: 13000 for 13.0
	Integrated      bool // it shares the host's memory
	GPUDirect       bool // a NIC can reach its memory
	DMABuf          bool // its memory can be exported as a dma-buf
	// NeedsFlush says that a NIC's completed writes may not yet be visible to running kernels.
	// CanFlush says that [Device.FlushRemoteWrites] can make them so.
	NeedsFlush, CanFlush bool
}

type deviceKey struct {
	driver cuda.Driver
	index  int
}

var (
	openMu      sync.Mutex
	openDevices = map[deviceKey]*Device{}
)

// Count returns the number of GPUs. If there are none, the error says why.
func Count() (int, error) {
	_, n, err := loadDriver()
	return n, err
}

func loadDriver() (cuda.Driver, int, error) {
	driver, err := cuda.Load()
	n := 0
	if err == nil {
		n, err = driver.Count()
	}
	if err == nil && n == 0 {
		err = errors.New("the driver shows no device: check CUDA_VISIBLE_DEVICES")
	}
	if err != nil {
		return nil, 0, fmt.Errorf("%w: %w", ErrUnavailable, err)
	}
	return driver, n, nil
}

// Open returns the GPU with the given index. It returns the same Device each time.
func Open(index int) (*Device, error) {
	driver, n, err := loadDriver()
	if err != nil {
		return nil, err
	}
	if index < 0 || index >= n {
		return nil, fmt.Errorf("there is no GPU %d: choose from 0 to %d", index, n-1)
	}
	openMu.Lock()
	defer openMu.Unlock()
	key := deviceKey{driver, index}
	if d := openDevices[key]; d != nil {
		return d, nil
	}
	d, err := open(driver, index)
	if err != nil {
		return nil, fmt.Errorf("open GPU %d: %w", index, err)
	}
	openDevices[key] = d
	return d, nil
}

// Opened returns the GPUs that this process has opened so far, in no particular order. It does not load the driver.
func Opened() []*Device {
	openMu.Lock()
	defer openMu.Unlock()
	return slices.Collect(maps.Values(openDevices))
}

// OpenUUID returns the GPU with the given [Info.UUID]. It uses no memory on the other GPUs.
func OpenUUID(uuid string) (*Device, error) {
	driver, n, err := loadDriver()
	if err != nil {
		return nil, err
	}
	for index := range n {
		if id, err := driver.Identity(index); err == nil && uuidText(id.UUID) == uuid {
			return Open(index)
		}
	}
	return nil, fmt.Errorf("the GPU %.64q is not visible: check CUDA_VISIBLE_DEVICES", uuid)
}

func uuidText(u [16]byte) string {
	return fmt.Sprintf("GPU-%x-%x-%x-%x-%x", u[:4], u[4:6], u[6:8], u[8:10], u[10:])
}

func open(driver cuda.Driver, index int) (*Device, error) {
	ctx, err := driver.Open(index)
	if err != nil {
		return nil, err
	}
	id, err := driver.Identity(index)
	if err != nil {
		return nil, err
	}
	has := func(a cuda.Attribute) bool { return ctx.Attribute(a) != 0 }
	d := &Device{ctx: ctx, info: Info{
		Index: index, Name: id.Name, PCIAddress: id.PCI, Bytes: id.Bytes, Driver: driver.Version(),
		UUID:            uuidText(id.UUID),
		Multiprocessors: ctx.Attribute(cuda.Multiprocessors),
		Compute:         10*ctx.Attribute(cuda.ComputeMajor) + ctx.Attribute(cuda.ComputeMinor),
		Integrated:      has(cuda.Integrated),
		GPUDirect:       has(cuda.GPUDirect),
		DMABuf:          has(cuda.DMABuf),
		NeedsFlush:      ctx.Attribute(cuda.WriteOrdering) < cuda.OrderedForOwner,
		CanFlush:        ctx.Attribute(cuda.FlushOptions)&cuda.FlushFromHost != 0,
	}}
	// Drivers before 11.3 lack the GPUDirect attribute, though their GPUs may support GPUDirect.
	if driver.Version() < 11030 {
		d.info.GPUDirect = !d.info.Integrated
	}
	d.watcher.wake, d.watcher.sleepers.New = make(chan struct{}, 1), newSleeper
	d.modules.byPTX = map[string]*loadedModule{}
	d.copier = sync.OnceValues(d.NewStream)
	return d, nil
}

// Info describes the device.
func (d *Device) Info() Info { return d.info }

// FreeBytes returns how much of the device's memory no process has allocated.
func (d *Device) FreeBytes() (int, error) { return d.ctx.FreeBytes() }

// String returns "gpu:N".
func (d *Device) String() string { return fmt.Sprintf("gpu:%d", d.info.Index) }

// Handle returns the device's primary CUcontext, for use with other CUDA libraries.
func (d *Device) Handle() uintptr { return d.ctx.Handle() }

// FlushRemoteWrites makes the writes that a NIC has completed visible to the device's kernels,
// including those already running. It does nothing unless [Info] has both NeedsFlush and CanFlush.
// Work that is enqueued after the NIC's completion sees the writes without a flush.
func (d *Device) FlushRemoteWrites() error {
	if !d.info.NeedsFlush || !d.info.CanFlush {
		return nil
	}
	return d.ctx.FlushRemoteWrites()
}
