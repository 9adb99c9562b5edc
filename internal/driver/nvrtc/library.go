package nvrtc

import (
	"errors"
	"fmt"
	"path/filepath"
	"unsafe"

	"github.com/penstock-go/penstock/internal/driver/dynlib"
)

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

// architectures lists the compute capabilities, times ten, for which the library can compile.
func architectures() []int32 {
	var n int32
	if getNumSupportedArchs.Call(uintptr(unsafe.Pointer(&n))) != 0 || n < 1 {
		return nil
	}
	list := make([]int32, n)
	getSupportedArchs.Call(uintptr(unsafe.Pointer(&list[0])))
	return list
}

func check(code int) error {
	if code == 0 {
		return nil
	}
	return errors.New(getErrorString.CallString(uintptr(code)))
}
