//go:build !linux || !cgo

package verbs

import (
	"fmt"
	"runtime"
)

func system() (Driver, error) {
	if runtime.GOOS != "linux" {
		return nil, fmt.Errorf("%w: it needs Linux, and this is %s", ErrUnavailable, runtime.GOOS)
	}
	return nil, fmt.Errorf("%w: this program was built without cgo; rebuild it with CGO_ENABLED=1", ErrUnavailable)
}
