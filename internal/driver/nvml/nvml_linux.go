//go:build cgo

package nvml

import (
	"errors"
	"unsafe"

	"golang.org/x/sys/unix"
)

// DriverVersion returns the version of the installed driver, such as "580.65.06".
func DriverVersion() (string, error) {
	var text [80]byte // NVML_SYSTEM_DRIVER_VERSION_BUFFER_SIZE
	err := call("nvmlSystemGetDriverVersion", uintptr(unsafe.Pointer(&text)), uintptr(len(text)), 0)
	return unix.ByteSliceToString(text[:]), err
}

// A Device is one GPU. It needs no closing.
type Device struct{ handle uintptr }

// Open returns the GPU with a UUID as nvidia-smi writes it. Indices would not do: CUDA's differ.
func Open(uuid string) (*Device, error) {
	d, text := new(Device), []byte(uuid+"\x00")
	if err := call("nvmlDeviceGetHandleByUUID", uintptr(unsafe.Pointer(&text[0])), uintptr(unsafe.Pointer(&d.handle)), 0); err != nil {
		return nil, err
	}
	return d, nil
}

// get calls a function that takes a device, and a place for a result that is laid out as T is.
func get[T any](d *Device, function string) (value T, err error) {
	out := new(T)
	if err := call(function, d.handle, uintptr(unsafe.Pointer(out)), 0); err != nil {
		return value, err
	}
	return *out, nil
}

// Utilization says how busy the GPU is.
func (d *Device) Utilization() (Utilization, error) {
	percent, err := get[struct{ gpu, memory uint32 }](d, "nvmlDeviceGetUtilizationRates")
	return Utilization{float64(percent.gpu) / 100, float64(percent.memory) / 100}, err
}

// usage calls a function that fills in an nvmlMemory_t or an nvmlBAR1Memory_t.
func (d *Device) usage(function string) (Usage, error) {
	bytes, err := get[struct{ total, _, used uint64 }](d, function)
	return Usage{bytes.used, bytes.total}, err
}

// Memory gives the use of the GPU's memory, by all processes.
func (d *Device) Memory() (Usage, error) { return d.usage("nvmlDeviceGetMemoryInfo") }

// BAR1 gives the use of the window through which NICs reach the GPU's memory.
func (d *Device) BAR1() (Usage, error) { return d.usage("nvmlDeviceGetBAR1MemoryInfo") }

// Throughput samples the PCIe traffic. It blocks for 20 ms in each direction.
func (d *Device) Throughput() (Throughput, error) {
	var kib [2]uint32 // by nvmlPcieUtilCounter_t: sent, then received
	for counter := range kib {
		if err := call("nvmlDeviceGetPcieThroughput", d.handle, uintptr(counter), uintptr(unsafe.Pointer(&kib[counter]))); err != nil {
			return Throughput{}, err
		}
	}
	return Throughput{uint64(kib[0]) << 10, uint64(kib[1]) << 10}, nil
}

// Link describes the GPU's PCIe link.
func (d *Device) Link() (Link, error) {
	var errs []error
	number := func(function string) int {
		n, err := get[uint32](d, function)
		errs = append(errs, err)
		return int(n)
	}
	l := Link{
		Generation: number("nvmlDeviceGetCurrPcieLinkGeneration"), Width: number("nvmlDeviceGetCurrPcieLinkWidth"),
		MaxGeneration: number("nvmlDeviceGetMaxPcieLinkGeneration"), MaxWidth: number("nvmlDeviceGetMaxPcieLinkWidth"),
	}
	return l, errors.Join(errs...)
}

// Virtualization returns "none", "passthrough", "vgpu" (in a guest) or "host" (of vGPUs).
func (d *Device) Virtualization() (string, error) {
	mode, err := get[uint32](d, "nvmlDeviceGetVirtualizationMode")
	if err != nil {
		return "", err
	}
	names := [...]string{"none", "passthrough", "vgpu", "host"} // by nvmlGpuVirtualizationMode_t, whose later values are hosts too
	return names[min(int(mode), len(names)-1)], nil
}
