// Package nvml is the one door to NVIDIA's management library, through go-nvml.
//
// Only commands may import it: a shared library that links go-nvml fails to load without a driver.
// go-nvml kills the process when it calls a function that is not loaded, so every call here is
// checked first. Everything is safe for concurrent use.
package nvml

import "errors"

// ErrUnavailable is wrapped by the errors that mean that the library is absent or does not start.
// A question that one GPU or driver cannot answer gives [errors.ErrUnsupported] instead.
var ErrUnavailable = errors.New("NVML is not available")

// Usage is how many bytes of something are in use.
type Usage struct{ Used, Total uint64 }

// Utilization is the share of the driver's last sample period, from 0 to 1, in which a kernel ran,
// and in which memory was read or written.
type Utilization struct{ Kernels, Memory float64 }

// Throughput is the whole GPU's PCIe traffic, in bytes a second, seen from the GPU.
type Throughput struct{ Sent, Received uint64 }

// Link is a PCIe link. An idle GPU lowers its generation. MaxGeneration and MaxWidth are the most
// that the GPU and its slot allow together.
type Link struct{ Generation, Width, MaxGeneration, MaxWidth int }
