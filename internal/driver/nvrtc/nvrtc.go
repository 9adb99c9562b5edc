// Package nvrtc compiles CUDA C++ to PTX with NVIDIA's run-time compiler. Compiling needs no GPU.
// nvrtc.go compiles, and library.go loads the compiler on first use.
package nvrtc

import (
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"syscall"
	"unsafe"

	"github.com/penstock-go/penstock/internal/driver/dynlib"
)

// ErrUnavailable is wrapped by the error if the compiler cannot be loaded.
var ErrUnavailable = errors.New("no CUDA compiler")

// A Target is the GPU and driver on which the PTX will run.
type Target struct {
	Compute int // the GPU's compute capability times ten
	Driver  int // the newest CUDA version that the driver supports: 13000 for 13.0, or 0 for any
}

// Compile returns the PTX of a source. The compiler's messages call the source by the given name,
// and are included in the error. Compile is safe for concurrent use.
func Compile(source, name string, target Target, options ...string) (string, error) {
	if strings.ContainsRune(source+name+strings.Join(options, ""), 0) {
		return "", fmt.Errorf("compile %q: CUDA source and options cannot hold a NUL byte", name)
	}
	if err := load(target.Driver); err != nil {
		return "", fmt.Errorf("%w: %w", ErrUnavailable, err)
	}
	// PTX also runs on later GPUs, so take the newest architecture that is not newer than the GPU.
	arch := 0
	for _, a := range architectures() {
		if int(a) <= target.Compute {
			arch = max(arch, int(a))
		}
	}
	if arch == 0 {
		return "", fmt.Errorf("NVRTC %s cannot compile for compute capability %d.%d: install an older one",
			versionString(version()), target.Compute/10, target.Compute%10)
	}
	flags := []string{fmt.Sprint("--gpu-architecture=compute_", arch)}
	for _, home := range dynlib.CUDAHomes() {
		flags = append(flags, "-I"+filepath.Join(home, "include"))
	}
	ptx, err := compile(source, name, append(flags, options...))
	if err != nil {
		return "", fmt.Errorf("compile %s: %w", name, err)
	}
	return ptx, nil
}

func compile(source, name string, flags []string) (ptx string, err error) {
	cFlags, err := syscall.SlicePtrFromStrings(flags)
	if err != nil {
		return "", err
	}
	cSource, cName := []byte(source+"\x00"), []byte(name+"\x00")
	var program uintptr
	code := createProgram.Call(uintptr(unsafe.Pointer(&program)), uintptr(unsafe.Pointer(&cSource[0])), uintptr(unsafe.Pointer(&cName[0])), 0, 0, 0)
	if err := check(code); err != nil {
		return "", err
	}
	defer func() { destroyProgram.Call(uintptr(unsafe.Pointer(&program))) }()
	if err := check(compileProgram.Call(program, uintptr(len(flags)), uintptr(unsafe.Pointer(&cFlags[0])))); err != nil {
		log, _ := readText(program, getProgramLogSize, getProgramLog) // the compile error matters more than this one
		return "", fmt.Errorf("%w\n%s", err, strings.TrimSpace(log))
	}
	return readText(program, getPTXSize, getPTX)
}

// readText fetches a program's log or PTX.
func readText(program uintptr, getSize, getText *dynlib.Func) (string, error) {
	var n uintptr
	if err := check(getSize.Call(program, uintptr(unsafe.Pointer(&n)))); err != nil {
		return "", err
	}
	text := make([]byte, n+1)
	err := check(getText.Call(program, uintptr(unsafe.Pointer(&text[0]))))
	return strings.TrimRight(string(text), "\x00"), err
}
