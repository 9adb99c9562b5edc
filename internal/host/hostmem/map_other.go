//go:build !linux

package hostmem

import (
	"errors"
	"math"
	"os"
)

var errSharing = errors.New("sharing memory between processes needs Linux")

// Map returns n zeroed, page-aligned bytes. They are on the Go heap, as drivers are used only on Linux.
func (Paging) Map(n int) ([]byte, error) {
	page := os.Getpagesize()
	b := make([]byte, n+page)
	skip := int(-Addr(b) % uintptr(page))
	return b[skip : skip+n : skip+n], nil
}

// MapShared needs Linux.
func (Paging) MapShared(int) ([]byte, *os.File, error) { return nil, nil, errSharing }

// Import needs Linux.
func (Paging) Import(*os.File, int) ([]byte, error) { return nil, errSharing }

// ImportReadOnly needs Linux.
func ImportReadOnly(*os.File, int) ([]byte, error) { return nil, errSharing }

// MoveTo needs Linux.
func MoveTo([]byte, int) error { return errors.ErrUnsupported }

// Unmap leaves the memory to the garbage collector.
func Unmap([]byte) error { return nil }

// Total returns the size of the host's memory. It is not known on this system, so the answer sets no limit.
func Total() int { return math.MaxInt }
