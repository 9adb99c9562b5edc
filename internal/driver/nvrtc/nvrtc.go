// Package nvrtc compiles CUDA C++ to PTX with NVIDIA's run-time compiler, which it loads on first use.
// Compiling needs no GPU.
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
	arch := newestArchitecture(target.Compute)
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

var (
	lib dynlib.Library

	getVersion           = lib.Required("nvrtcVersion")
	getNumSupportedArchs = lib.Required("nvrtcGetNumSupportedArchs")
	getSupportedArchs    = lib.Required("nvrtcGetSupportedArchs")
	getErrorString       = lib.Required("nvrtcGetErrorString")
	createProgram        = lib.Required("nvrtcCreateProgram")
	compileProgram       = lib.Required("nvrtcCompileProgram")
	getProgramLogSize    = lib.Required("nvrtcGetProgramLogSize")
	getProgramLog        = lib.Required("nvrtcGetProgramLog")
	getPTXSize           = lib.Required("nvrtcGetPTXSize")
	getPTX               = lib.Required("nvrtcGetPTX")
	destroyProgram       = lib.Required("nvrtcDestroyProgram")
)

// load loads the first compiler whose PTX the driver accepts.
func load(driver int) error {
	checkVersion := func() error {
		if driver != 0 && version() > driver {
			return fmt.Errorf("NVRTC %s is newer than the driver, which serves CUDA %s: update the driver, or use an older NVRTC",
				versionString(version()), versionString(driver))
		}
		return nil
	}
	err := lib.Load(dynlib.Search{
		Name: "NVRTC", Files: []string{"libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so.11.2", "libnvrtc.so"},
		Install: "NVRTC 11.2 or later and set CUDA_HOME or LD_LIBRARY_PATH, or compile the kernel with nvcc -ptx",
		Check: func(file string) error {
			err := checkVersion()
			if err == nil {
				loadBuiltins(filepath.Dir(file))
			}
			return err
		},
	})
	if err != nil {
		return err
	}
	return checkVersion() // the library may have been loaded earlier, for another target
}

// loadBuiltins loads NVRTC's companion library from NVRTC's own folder. NVRTC opens it by name when it
// compiles, which can fail if that folder is not on the library path. Any failure here shows up then.
func loadBuiltins(dir string) {
	file := filepath.Join(dir, "libnvrtc-builtins.so."+versionString(version()))
	_ = new(dynlib.Library).Load(dynlib.Search{Files: []string{file}, SystemOnly: true})
}

// version returns the compiler's version in the form of [Target.Driver].
func version() int {
	var major, minor int32
	getVersion.Call(uintptr(unsafe.Pointer(&major)), uintptr(unsafe.Pointer(&minor)))
	return int(1000*major + 10*minor)
}

func versionString(v int) string { return fmt.Sprintf("%d.%d", v/1000, v%1000/10) }

// newestArchitecture returns the newest compute capability, up to limit, for which the library can compile, or 0.
// PTX also runs on later GPUs.
func newestArchitecture(limit int) (newest int) {
	var n int32
	if getNumSupportedArchs.Call(uintptr(unsafe.Pointer(&n))) != 0 || n < 1 {
		return 0
	}
	list := make([]int32, n)
	getSupportedArchs.Call(uintptr(unsafe.Pointer(&list[0])))
	for _, a := range list {
		if int(a) <= limit {
			newest = max(newest, int(a))
		}
	}
	return newest
}

func check(code int) error {
	if code == 0 {
		return nil
	}
	return errors.New(getErrorString.CallString(uintptr(code)))
}
