// Package hostmem maps host memory outside the Go heap, where a NIC or a GPU may hold on to it.
package hostmem

import "unsafe"

// escape is never written, but the compiler cannot know that.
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

// At views n bytes at an address from [Addr], or one outside Go's memory.
func At(addr uintptr, n int) []byte {
	return unsafe.Slice(*(**byte)(unsafe.Pointer(&addr)), n)
}

// Words views b, which must start on an 8-byte boundary, as native words.
func Words(b []byte) []uint64 {
	return unsafe.Slice((*uint64)(unsafe.Pointer(unsafe.SliceData(b))), len(b)/8)
}
