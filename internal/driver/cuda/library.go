package cuda

import (
	"sync/atomic"

	"github.com/penstock-go/penstock/internal/driver/dynlib"
)

var search = dynlib.Search{
	Name: "the CUDA driver", Files: []string{"libcuda.so.1"}, SystemOnly: true,
	Install: "the NVIDIA driver, or give the container a GPU",
}

// lib holds the driver's functions. Declare each by its versioned name, such as cuMemAlloc_v2: the
// bare name of such a function is an obsolete ABI.
var lib dynlib.Library

var installed atomic.Pointer[Driver]

// Load returns the driver, or an error that says why there is none.
func Load() (Driver, error) {
	if d := installed.Load(); d != nil {
		return *d, nil
	}
	return load()
}

// Install makes Load return a mock until restore is called.
func Install(d Driver) (restore func()) {
	previous := installed.Swap(&d)
	return func() { installed.Store(previous) }
}
