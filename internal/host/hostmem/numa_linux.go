package hostmem

import (
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	preferredPolicy = 1 // MPOL_PREFERRED: falls back to other nodes if this one is full
	moveFlag        = 2 // MPOL_MF_MOVE
	maxNodes        = 1024
)

// MoveTo moves the pages that lie wholly in b to a NUMA node. It skips pages that are pinned or that
// another process has mapped.
func MoveTo(b []byte, node int) error {
	page := uintptr(os.Getpagesize())
	start, end := (Addr(b)+page-1)&^(page-1), (Addr(b)+uintptr(len(b)))&^(page-1)
	if node < 0 || node >= maxNodes {
		return unix.EINVAL
	}
	if end <= start {
		return nil
	}
	var mask [maxNodes / 64]uint64
	mask[node/64] = 1 << (node % 64)
	if _, _, errno := unix.Syscall6(unix.SYS_MBIND, start, end-start, preferredPolicy, uintptr(unsafe.Pointer(&mask)), maxNodes+1, moveFlag); errno != 0 {
		return errno
	}
	return nil
}
