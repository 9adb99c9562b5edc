//go:build !linux || !cgo

package cuda

import "errors"

func load() (Driver, error) {
	return nil, errors.New("this build cannot load the CUDA driver: build on Linux with cgo")
}
