package verbs

import (
	"golang.org/x/sys/unix"

	"github.com/penstock-go/penstock/internal/host/hostmem"
)

// Pages is zeroed, page-aligned memory outside the Go heap, suitable for registering with a NIC.
type Pages []byte

// AllocPages maps size bytes.
func AllocPages(size int) (Pages, error) {
	return unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
}

// Addr returns the address of the first byte.
func (p Pages) Addr() uintptr { return hostmem.Addr(p) }

// Free unmaps the memory.
func (p Pages) Free() error { return unix.Munmap(p) }

// LockedMemoryLimit returns RLIMIT_MEMLOCK, if there is one.
func LockedMemoryLimit() (bytes int64, limited bool) {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil || limit.Cur >= 1<<62 {
		return 0, false
	}
	return int64(limit.Cur), true
}
