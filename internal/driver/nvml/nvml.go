// Package nvml is the one door to NVIDIA's management library, which it loads at run time. Everything
// is safe for concurrent use.
//
// It looks each function up by name. go-nvml links to them instead, and so a program that imports it
// does not start if its symbols are bound at once, as in a hardened build.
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
