//go:build !linux || !cgo

package nvrtc

import "errors"

func load(string) (library, error) {
	return nil, errors.New("this build cannot load NVRTC: build on Linux with cgo")
}
