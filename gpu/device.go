// Package gpu gives Go programs NVIDIA devices, buffers, streams, events and kernels.
//
// The CUDA driver is loaded at run time, so a program builds without it, and runs on host memory
// where there is none. All work goes to a device's primary context, which the CUDA runtime and
// PyTorch share. Every call may come from any goroutine, and no call parks a thread while the GPU
// works.
package gpu

import (
	"errors"
	"fmt"
	"sync"

	"github.com/penstock-go/penstock/internal/driver/cuda"
)

// ErrUnavailable is wrapped by the errors that mean that this machine has no usable GPU.
var ErrUnavailable = errors.New("no usable GPU")

// A Device is one GPU. It stays open for the life of the process.
type Device struct {
	ctx     cuda.Context
	info    Info
	watcher watcher
	copier  func() (*Stream, error) // the stream behind Copy
}

// Info describes a device.
type Info struct {
	Index           int    // among the devices that CUDA shows to this process
	Name            string // such as "NVIDIA H100 80GB HBM3"
	UUID            string // as nvidia-smi writes it
	PCIAddress      string // as sysfs writes it: "0000:3b:00.0"
	Bytes           int    // of device memory
	Multiprocessors int
	Compute         int  // the compute capability times ten: 90 for 9.0
	Driver          int  // the newest CUDA version that the driver serves: 13000 for 13.0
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

var opened struct {
	sync.Mutex
	devices map[deviceKey]*Device
}

// Count returns the number of GPUs. Where there are none, the error says why.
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
	opened.Lock()
	defer opened.Unlock()
	key := deviceKey{driver, index}
	if d := opened.devices[key]; d != nil {
		return d, nil
	}
	d, err := open(driver, index)
	if err != nil {
		return nil, fmt.Errorf("open GPU %d: %w", index, err)
	}
	if opened.devices == nil {
		opened.devices = map[deviceKey]*Device{}
	}
	opened.devices[key] = d
	return d, nil
}

// OpenUUID is Open for the GPU with an [Info.UUID]. It takes no memory on the others.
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
	// Drivers before 11.3 know no GPUDirect attribute, though their GPUs may well support it.
	if driver.Version() < 11030 {
		d.info.GPUDirect = !d.info.Integrated
	}
	d.watcher.init()
	d.copier = sync.OnceValues(d.NewStream)
	return d, nil
}

// Info describes the device.
func (d *Device) Info() Info { return d.info }

// String returns "gpu:N".
func (d *Device) String() string { return fmt.Sprintf("gpu:%d", d.info.Index) }

// Handle returns the device's primary CUcontext, for use with other CUDA libraries.
func (d *Device) Handle() uintptr { return d.ctx.Handle() }

// FlushRemoteWrites makes the writes that a NIC has completed visible to the device's kernels,
// running ones included. It does nothing on a device that orders them by itself, or that offers no
// flush; there, work submitted after the completion sees the writes.
func (d *Device) FlushRemoteWrites() error {
	if !d.info.NeedsFlush || !d.info.CanFlush {
		return nil
	}
	return d.ctx.FlushRemoteWrites()
}
