// Package hostmem maps host memory outside the Go heap, where a card or a GPU may hold on to it.
package hostmem

import "unsafe"

// Addr returns the address of b's first byte.
func Addr(b []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(b))) }

// At views n bytes at an address that lies outside the Go heap.
func At(addr uintptr, n int) []byte {
	return unsafe.Slice(*(**byte)(unsafe.Pointer(&addr)), n)
}

// Words views b, which must start on an 8-byte boundary, as native words.
func Words(b []byte) []uint64 {
	return unsafe.Slice((*uint64)(unsafe.Pointer(unsafe.SliceData(b))), len(b)/8)
}
