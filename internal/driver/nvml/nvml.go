// Package nvml reads GPU statistics from NVIDIA's management library, which it loads on first use.
// Everything is safe for concurrent use. nvml.go loads and calls the library, and device.go has the queries.
//
// NVIDIA's go-nvml is not used because it leaves symbols unresolved, which stops a hardened build from starting.
package nvml

import (
	"errors"
	"fmt"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/penstock-go/penstock/internal/driver/dynlib"
)

// ErrUnavailable is wrapped by the error if the library is absent or fails to initialise.
// A query that a GPU or driver does not support gives [errors.ErrUnsupported] instead.
var ErrUnavailable = errors.New("NVML is not available")

var (
	lib dynlib.Library

	initialize    = lib.Required("nvmlInit_v2")
	errorString   = lib.Required("nvmlErrorString")
	driverVersion = lib.Optional("nvmlSystemGetDriverVersion")
)

var load = sync.OnceValue(func() error {
	err := lib.Load(dynlib.Search{
		Name: "NVIDIA's management library", Files: []string{"libnvidia-ml.so.1"}, SystemOnly: true,
		Install: "the NVIDIA driver, or give the container its utility capability",
	})
	if err != nil {
		return err
	}
	return check(initialize.Call())
})

func check(code int) error {
	switch code {
	case 0:
		return nil
	case 3: // NVML_ERROR_NOT_SUPPORTED
		return errors.ErrUnsupported
	}
	return fmt.Errorf("%s (NVML error %d)", errorString.CallString(uintptr(code)), code)
}

// call loads the library and calls f. Pass Go pointers as for [dynlib.Func.Call].
//
//go:uintptrescapes
func call(f *dynlib.Func, args ...uintptr) error {
	if err := load(); err != nil {
		return fmt.Errorf("%w: %w", ErrUnavailable, err)
	}
	if f.Addr() == 0 {
		return fmt.Errorf("%s: %w: this driver is too old to have it", f.Name(), errors.ErrUnsupported)
	}
	if err := check(f.Call(args...)); err != nil {
		return fmt.Errorf("%s: %w", f.Name(), err)
	}
	return nil
}

// DriverVersion returns the version of the installed driver, such as "580.65.06".
func DriverVersion() (string, error) {
	var text [80]byte // NVML_SYSTEM_DRIVER_VERSION_BUFFER_SIZE
	err := call(driverVersion, uintptr(unsafe.Pointer(&text)), uintptr(len(text)))
	return unix.ByteSliceToString(text[:]), err
}
