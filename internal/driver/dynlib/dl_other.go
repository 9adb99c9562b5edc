//go:build !linux || !cgo

package dynlib

import (
	"errors"
	"unsafe"
)

const supported = false

func privileged() bool                             { return false }
func dlopen(string) (unsafe.Pointer, error)        { return nil, errors.ErrUnsupported }
func dlsym(unsafe.Pointer, string, string) uintptr { return 0 }
func dlclose(unsafe.Pointer)                       {}
func callAddr(uintptr, *[maxArgs]uintptr) uintptr  { return 0 }
func goString(unsafe.Pointer) string               { return "" }
