package tcplink

import "unsafe"

// bouncePays says whether the kernel's copy to uncached memory is slower than its copy to cached memory followed by
// copyUncached. That was measured to be so on an Intel Xeon, and not on an AMD EPYC.
var bouncePays = vendorPrefix() == le.Uint32([]byte("Genu"))

// vendorPrefix returns the first four letters of the CPU's vendor, such as GenuineIntel.
func vendorPrefix() uint32

// copyUncached is copy for a destination that is not in the CPU's cache, and that only a GPU will read. It uses non-temporal
// stores, which, unlike ordinary stores, do not fetch each cache line before overwriting it.
func copyUncached(dst, src []byte) {
	head := min(int(-uintptr(unsafe.Pointer(unsafe.SliceData(dst)))%cacheLine), len(src))
	tail := len(src) - (len(src)-head)%cacheLine
	copy(dst[:head], src)
	if tail > head {
		streamLines(&dst[head:tail][0], &src[head], tail-head)
	}
	copy(dst[tail:len(src)], src[tail:])
}

const cacheLine = 64

// streamLines copies n bytes, a positive number of whole cache lines, to an aligned destination.
//
//go:noescape
func streamLines(dst, src *byte, n int)
