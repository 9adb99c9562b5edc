// Package bytecount counts the payload bytes that this process's streams move, in a table that `penstock audit` can
// read from outside.
//
// The table is in the program's initialised data, after a marker. So audit finds it without symbols, even in a
// stripped program or a shared library, and counting costs one atomic addition.
package bytecount

import (
	"bytes"
	"encoding/binary"
	"slices"
	"sync/atomic"
)

var links = [...]string{"local", "rdma", "tcp"}

const (
	markSize = 16
	cells    = 4 * len(links)
)

// Size is the length of the table in memory.
const Size = markSize + 8*cells

// The audit command of another build reads this layout, so a new layout needs a new marker.
var table = struct {
	mark  [markSize]byte
	bytes [cells]atomic.Uint64
}{mark: [markSize]byte{'p', 'e', 'n', 's', 't', 'o', 'c', 'k', 0xb7, 0x1e, 0x9a, 0x43, 0xd5, 0x6c, 0, 1}}

// A Flow is one direction of all the streams that have the same kind of path.
type Flow struct {
	Link     string `json:"link"`
	Sent     bool   `json:"sent"`      // or else received
	ZeroCopy bool   `json:"zero_copy"` // as the stream itself reports
}

// Add counts n bytes of payload.
func (f Flow) Add(n int) {
	cell := 4 * slices.Index(links[:], f.Link)
	if cell < 0 {
		return
	}
	if f.Sent {
		cell += 2
	}
	if f.ZeroCopy {
		cell++
	}
	table.bytes[cell].Add(uint64(n))
}

// Find returns where a table starts in a copy of some process's memory, or -1.
func Find(memory []byte) int { return bytes.Index(memory, table.mark[:]) }

// A Count is the payload of one flow.
type Count struct {
	Flow
	Bytes uint64 `json:"bytes"`
}

// Between returns the flows that moved bytes between two copies of a table.
func Between(before, after *[Size]byte) (counts []Count) {
	for cell := range cells {
		at := markSize + 8*cell
		if n := binary.NativeEndian.Uint64(after[at:]) - binary.NativeEndian.Uint64(before[at:]); n > 0 {
			counts = append(counts, Count{Flow{links[cell/4], cell&2 != 0, cell&1 != 0}, n})
		}
	}
	return counts
}
