// Package hostmem maps host memory outside the Go heap, so that a NIC or a GPU can use it.
package hostmem

import "unsafe"

// escape makes Addr's argument escape to the heap. It is never written, but the compiler cannot know that.
var escape struct {
	ever bool
	to   *byte
}

// Addr returns the address of b's first byte, for a driver. It makes the compiler put b on the heap:
// a stack can move at any call, and the address would not follow. The caller keeps b alive.
func Addr(b []byte) uintptr {
	p := unsafe.SliceData(b)
	if escape.ever {
		escape.to = p
	}
	return uintptr(unsafe.Pointer(p))
}

// At returns the n bytes at an address, which must come from [Addr] or be outside Go's memory.
func At(addr uintptr, n int) []byte {
	return unsafe.Slice(*(**byte)(unsafe.Pointer(&addr)), n)
}
