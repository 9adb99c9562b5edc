// Package cufft is the one door to NVIDIA's cuFFT, which it loads at run time.
package cufft

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"

	"github.com/penstock-go/penstock/gpu"
)

// A Shape is a batch of dense complex64 matrices, one after another. With one row, they are vectors.
type Shape struct{ Batch, Rows, Columns int }

// Bytes returns the size of the batch.
func (s Shape) Bytes() int { return 8 * s.Batch * s.Rows * s.Columns }

// A Plan transforms one span of device memory, in place, on one stream. Its methods may be called from
// any goroutine, one at a time: each makes the device's context current for its own duration.
type Plan interface {
	// Forward enqueues the unscaled transform.
	Forward() error
	// Close frees the plan. Its transforms must have finished.
	Close() error
}

// NewPlan plans the transform of data, or says what is missing.
func NewPlan(stream *gpu.Stream, data gpu.Span, s Shape) (Plan, error) {
	if s.Batch < 1 || s.Rows < 1 || s.Columns < 1 || data.Len() < s.Bytes() || data.Memory() != stream.Device().Memory() {
		return nil, fmt.Errorf("cuFFT: %d bytes of %s memory do not hold %d transforms of %d×%d on %s",
			data.Len(), data.Memory(), s.Batch, s.Rows, s.Columns, stream.Device())
	}
	return newPlan(stream, data, s)
}

// override names the library's file, for an installation in an unusual place.
const override = "PENSTOCK_CUFFT"

// sonames lists the versions of the library that a driver can run, newest first.
func sonames(driver int) []string {
	names := []string{"libcufft.so.12", "libcufft.so.11", "libcufft.so.10"} // of CUDA 13, 12, and 11 or 10
	return names[min(max(13-driver/1000, 0), 2):]
}

// candidates lists what to give dlopen: each name for the loader's own search, then the files in
// toolkits, conda environments and pip's nvidia packages.
func candidates(driver int) []string {
	if path := os.Getenv(override); path != "" {
		return []string{path}
	}
	roots := []string{os.Getenv("CUDA_HOME"), os.Getenv("CUDA_PATH"), "/usr/local/cuda", "/usr/local/cuda-*", "/opt/cuda",
		os.Getenv("CONDA_PREFIX"), os.Getenv("VIRTUAL_ENV")}
	if python, err := exec.LookPath("python3"); err == nil {
		roots = append(roots, filepath.Dir(filepath.Dir(python)))
	}
	if home, err := os.UserHomeDir(); err == nil {
		roots = append(roots, filepath.Join(home, ".local"))
	}
	list := slices.Clone(sonames(driver))
	for _, root := range append(roots, "/usr/local") {
		if !filepath.IsAbs(root) {
			continue
		}
		for _, dir := range []string{"lib64", "lib", "lib/python3*/*-packages/nvidia/cu*/lib"} {
			for _, name := range sonames(driver) {
				found, _ := filepath.Glob(filepath.Join(root, dir, name)) // a root that is no valid pattern has none
				list = append(list, found...)
			}
		}
	}
	return list
}

// missing explains that no candidate loaded. reason is the loader's, for a file that was there.
func missing(driver int, reason string) error {
	if path := os.Getenv(override); path != "" {
		return fmt.Errorf("%s is %s, which cannot be loaded as cuFFT: %s", override, path, reason)
	}
	if reason != "" {
		reason = " (" + reason + ")"
	}
	pip := "nvidia-cufft"
	if driver < 13000 {
		pip = fmt.Sprintf("nvidia-cufft-cu%d", max(driver/1000, 11))
	}
	return fmt.Errorf("cuFFT is missing: no usable %s is on the library path, in a CUDA toolkit, or in the active conda or Python environment%s. "+
		"Install the toolkit, or run pip install %s, or set %s to the file; or process in host memory", sonames(driver)[0], reason, pip, override)
}

// check turns a cufftResult into an error.
func check(call string, code int) error {
	if code == 0 {
		return nil
	}
	text := map[int]string{
		1: "the plan is not valid", 2: "the GPU is out of memory", 4: "an argument is not valid",
		5: "an internal error: check that cuFFT is no newer than the driver", 6: "the transform did not launch",
		7: "the library did not start: check that it is no newer than the driver", 8: "the size is not supported",
		16: "the operation is not supported", 17: "a library that it needs is missing: install nvJitLink and NVRTC beside it",
	}[code]
	if code < 0 {
		return fmt.Errorf("%s: the GPU's context cannot be made current (CUDA error %d)", call, -code)
	}
	if text == "" {
		text = "it failed"
	}
	return fmt.Errorf("%s: %s (cuFFT error %d)", call, text, code)
}
