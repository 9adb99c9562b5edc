//go:build cgo

package nvml

/*
#cgo LDFLAGS: -ldl
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>

typedef uintptr_t word;

// Every function in use takes at most three integers or pointers, which the 64-bit ABIs pass alike in registers.
static int ps_call(void *f, word a, word b, word c) { return ((int (*)(word, word, word))f)(a, b, c); }
static const char *ps_text(void *f, int result) { return ((const char *(*)(int))f)(result); }
*/
import "C"

import (
	"errors"
	"fmt"
	"sync"
	"unsafe"
)

const (
	libraryName  = "libnvidia-ml.so.1"
	notSupported = 3 // NVML_ERROR_NOT_SUPPORTED
)

type library struct{ handle unsafe.Pointer }

// load starts the library once, for the life of the process.
var load = sync.OnceValues(func() (library, error) {
	name := C.CString(libraryName)
	defer C.free(unsafe.Pointer(name))
	lib := library{C.dlopen(name, C.RTLD_LAZY)}
	if lib.handle == nil {
		return lib, fmt.Errorf("%w: %s cannot be loaded: install the NVIDIA driver, or give the container its utility capability", ErrUnavailable, libraryName)
	}
	for _, function := range []string{"nvmlInit_v2", "nvmlErrorString"} {
		if lib.find(function) == nil {
			return lib, fmt.Errorf("%w: %s has no %s: reinstall the NVIDIA driver", ErrUnavailable, libraryName, function)
		}
	}
	if result := C.ps_call(lib.find("nvmlInit_v2"), 0, 0, 0); result != 0 {
		return lib, fmt.Errorf("%w: %s", ErrUnavailable, lib.explain(result))
	}
	return lib, nil
})

func (l library) find(function string) unsafe.Pointer {
	name := C.CString(function)
	defer C.free(unsafe.Pointer(name))
	return C.dlsym(l.handle, name)
}

func (l library) explain(result C.int) string {
	return fmt.Sprintf("%s (NVML error %d)", C.GoString(C.ps_text(l.find("nvmlErrorString"), result)), result)
}

// call calls a function, if the library has started and has it. A pointer must be converted in the
// argument list itself: the directive then keeps its object on the heap, and alive, until the call returns.
//
//go:uintptrescapes
func call(function string, a, b, c uintptr) error {
	lib, err := load()
	if err != nil {
		return err
	}
	f := lib.find(function)
	if f == nil {
		return fmt.Errorf("%s: %w: this driver is too old to have it", function, errors.ErrUnsupported)
	}
	switch result := C.ps_call(f, C.word(a), C.word(b), C.word(c)); result {
	case 0:
		return nil
	case notSupported:
		return fmt.Errorf("%s: %w", function, errors.ErrUnsupported)
	default:
		return fmt.Errorf("%s: %s", function, lib.explain(result))
	}
}
