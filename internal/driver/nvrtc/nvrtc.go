// Package nvrtc compiles CUDA C++ to PTX with NVIDIA's run-time compiler, which it loads on first use.
// Compiling needs no GPU.
package nvrtc

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// ErrUnavailable is wrapped by the error that means that the compiler cannot be loaded.
var ErrUnavailable = errors.New("no CUDA compiler")

// A Target is what PTX has to run on.
type Target struct {
	Compute int // the GPU's compute capability times ten
	Driver  int // the newest CUDA version that the driver serves, as 13000; 0 for any
}

// A library is one loaded libnvrtc.
type library interface {
	version() int // as Target.Driver
	architectures() []int
	compile(source, name string, options []string) (ptx, log string, err error)
}

// Compile returns the PTX of a source. The name stands for the source in messages. An error holds the
// compiler's own. It is safe for concurrent use.
func Compile(source, name string, target Target, options ...string) (string, error) {
	if strings.ContainsRune(source+name+strings.Join(options, ""), 0) {
		return "", fmt.Errorf("compile %q: CUDA source and options cannot hold a NUL byte", name)
	}
	lib, err := find(target.Driver)
	if err != nil {
		return "", fmt.Errorf("%w: %w", ErrUnavailable, err)
	}
	// PTX runs on later GPUs, so a compiler that is older than the GPU will do.
	arch := 0
	for _, a := range lib.architectures() {
		if a <= target.Compute {
			arch = max(arch, a)
		}
	}
	if arch == 0 {
		return "", fmt.Errorf("NVRTC %s cannot compile for compute capability %d.%d: install an older one",
			versionString(lib.version()), target.Compute/10, target.Compute%10)
	}
	all := []string{fmt.Sprint("--gpu-architecture=compute_", arch)}
	for _, home := range homes() {
		all = append(all, "-I"+filepath.Join(home, "include"))
	}
	ptx, log, err := lib.compile(source, name, append(all, options...))
	if err != nil {
		return "", fmt.Errorf("compile %s: %w\n%s", name, err, strings.TrimSpace(log))
	}
	return ptx, nil
}

func versionString(v int) string { return fmt.Sprintf("%d.%d", v/1000, v%1000/10) }

// homes lists where a CUDA toolkit may be.
func homes() (dirs []string) {
	for _, dir := range []string{os.Getenv("CUDA_HOME"), os.Getenv("CUDA_PATH"), "/usr/local/cuda"} {
		if dir != "" {
			dirs = append(dirs, dir)
		}
	}
	return dirs
}

// find returns the newest compiler whose PTX the driver accepts.
func find(driver int) (library, error) {
	dirs := []string{""} // the loader's own path
	for _, home := range homes() {
		dirs = append(dirs, filepath.Join(home, "lib64"), filepath.Join(home, "lib"))
	}
	var tooNew error
	for _, name := range []string{"libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so.11.2", "libnvrtc.so"} {
		for _, dir := range dirs {
			lib, err := load(filepath.Join(dir, name))
			switch {
			case err != nil:
				return nil, err
			case lib == nil:
			case driver == 0 || lib.version() <= driver:
				return lib, nil
			default:
				tooNew = fmt.Errorf("NVRTC %s is newer than the driver, which serves CUDA %s: update the driver, or install an older NVRTC",
					versionString(lib.version()), versionString(driver))
			}
		}
	}
	if tooNew != nil {
		return nil, tooNew
	}
	return nil, errors.New("libnvrtc 11.2 or later cannot be loaded: install it and set CUDA_HOME or LD_LIBRARY_PATH, or compile the kernel with nvcc -ptx")
}
