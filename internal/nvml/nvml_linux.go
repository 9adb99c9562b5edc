//go:build cgo

package nvml

import (
	"errors"
	"fmt"
	"sync"

	"github.com/NVIDIA/go-nvml/pkg/dl"
	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"
)

const library = "libnvidia-ml.so.1"

// load starts the library once, for the life of the process.
var load = sync.OnceValues(func() (gonvml.Interface, error) {
	// go-nvml calls nvmlInit without looking whether the file has it.
	if err := hasFunctions("nvmlInit_v2", "nvmlErrorString"); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrUnavailable, err)
	}
	lib := gonvml.New()
	if r := lib.Init(); r != gonvml.SUCCESS {
		return nil, fmt.Errorf("%w: %s (NVML error %d)", ErrUnavailable, r.String(), int(r))
	}
	return lib, nil
})

func hasFunctions(names ...string) error {
	file := dl.New(library, dl.RTLD_LAZY)
	if file.Open() != nil {
		return errors.New(library + " cannot be loaded: install the NVIDIA driver, or give the container its utility capability")
	}
	// It stays open: the next step loads it again.
	for _, name := range names {
		if file.Lookup(name) != nil {
			return fmt.Errorf("%s has no %s: reinstall the NVIDIA driver", library, name)
		}
	}
	return nil
}

// ask calls a function of the library, if it has started and has that function.
func ask[T any](function string, call func(gonvml.Interface) (T, gonvml.Return)) (value T, err error) {
	lib, err := load()
	if err != nil {
		return value, err
	}
	if lib.Extensions().LookupSymbol(function) != nil {
		return value, fmt.Errorf("%s: %w: this driver is too old to have it", function, errors.ErrUnsupported)
	}
	switch answer, r := call(lib); r {
	case gonvml.SUCCESS:
		return answer, nil
	case gonvml.ERROR_NOT_SUPPORTED:
		return value, fmt.Errorf("%s: %w", function, errors.ErrUnsupported)
	default:
		return value, fmt.Errorf("%s: %s (NVML error %d)", function, r.String(), int(r))
	}
}

// DriverVersion returns the version of the installed driver, such as "580.65.06".
func DriverVersion() (string, error) {
	return ask("nvmlSystemGetDriverVersion", gonvml.Interface.SystemGetDriverVersion)
}

// A Device is one GPU. It needs no closing.
type Device struct{ handle gonvml.Device }

// Open returns the GPU with a UUID as nvidia-smi writes it. Indices would not do: CUDA's differ.
func Open(uuid string) (*Device, error) {
	handle, err := ask("nvmlDeviceGetHandleByUUID", func(lib gonvml.Interface) (gonvml.Device, gonvml.Return) {
		return lib.DeviceGetHandleByUUID(uuid)
	})
	if err != nil {
		return nil, err
	}
	return &Device{handle}, nil
}

func get[T any](function string, call func() (T, gonvml.Return)) (T, error) {
	return ask(function, func(gonvml.Interface) (T, gonvml.Return) { return call() })
}

// Utilization says how busy the GPU is.
func (d *Device) Utilization() (Utilization, error) {
	u, err := get("nvmlDeviceGetUtilizationRates", d.handle.GetUtilizationRates)
	return Utilization{float64(u.Gpu) / 100, float64(u.Memory) / 100}, err
}

// Memory gives the use of the GPU's memory, by all processes.
func (d *Device) Memory() (Usage, error) {
	m, err := get("nvmlDeviceGetMemoryInfo", d.handle.GetMemoryInfo)
	return Usage{m.Used, m.Total}, err
}

// BAR1 gives the use of the window through which cards reach the GPU's memory.
func (d *Device) BAR1() (Usage, error) {
	m, err := get("nvmlDeviceGetBAR1MemoryInfo", d.handle.GetBAR1MemoryInfo)
	return Usage{m.Bar1Used, m.Bar1Total}, err
}

// Throughput samples the PCIe traffic. It blocks for 20 ms in each direction.
func (d *Device) Throughput() (Throughput, error) {
	sample := func(counter gonvml.PcieUtilCounter) (uint64, error) {
		kib, err := get("nvmlDeviceGetPcieThroughput", func() (uint32, gonvml.Return) { return d.handle.GetPcieThroughput(counter) })
		return uint64(kib) << 10, err
	}
	sent, err := sample(gonvml.PCIE_UTIL_TX_BYTES)
	if err != nil {
		return Throughput{}, err
	}
	received, err := sample(gonvml.PCIE_UTIL_RX_BYTES)
	return Throughput{sent, received}, err
}

// Link describes the GPU's PCIe link.
func (d *Device) Link() (Link, error) {
	var l Link
	var errs [4]error
	l.Generation, errs[0] = get("nvmlDeviceGetCurrPcieLinkGeneration", d.handle.GetCurrPcieLinkGeneration)
	l.Width, errs[1] = get("nvmlDeviceGetCurrPcieLinkWidth", d.handle.GetCurrPcieLinkWidth)
	l.MaxGeneration, errs[2] = get("nvmlDeviceGetMaxPcieLinkGeneration", d.handle.GetMaxPcieLinkGeneration)
	l.MaxWidth, errs[3] = get("nvmlDeviceGetMaxPcieLinkWidth", d.handle.GetMaxPcieLinkWidth)
	return l, errors.Join(errs[:]...)
}

// Virtualization returns "none", "passthrough", "vgpu" (in a guest) or "host" (of vGPUs).
func (d *Device) Virtualization() (string, error) {
	mode, err := get("nvmlDeviceGetVirtualizationMode", d.handle.GetVirtualizationMode)
	switch {
	case err != nil:
		return "", err
	case mode == gonvml.GPU_VIRTUALIZATION_MODE_NONE:
		return "none", nil
	case mode == gonvml.GPU_VIRTUALIZATION_MODE_PASSTHROUGH:
		return "passthrough", nil
	case mode == gonvml.GPU_VIRTUALIZATION_MODE_VGPU:
		return "vgpu", nil
	}
	return "host", nil
}
