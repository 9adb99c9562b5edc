package cudatest

import (
	"sync/atomic"
	"unsafe"
)

// The local link's kernel, which every test of a stream between two GPU rings needs.
func init() {
	Register("copy_and_signal", func(c *Call) {
		dst, src, n, signal, ticket := c.Uint64(), c.Uint64(), int(c.Uint64()), c.Uint64(), c.Uint64()
		if (dst|src)%16 != 0 {
			panic("a misaligned address")
		}
		words := (*[2]atomic.Uint64)(unsafe.Pointer(&c.Bytes(signal, 16)[0]))
		words[0].Store(ticket)
		if n > 0 {
			copy(c.Bytes(dst, n), c.Bytes(src, n))
		}
		words[1].Store(ticket)
	})
}
