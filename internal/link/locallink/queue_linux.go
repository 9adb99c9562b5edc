package locallink

import (
	"sync/atomic"
	"unsafe"

	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/link"
)

// The offsets in a shared queue. Each word has a pair of cache lines to itself, because processors fetch lines in pairs.
const (
	postedOffset   = 0
	sleepingOffset = 128
	mailboxOffset  = 256
	buffersOffset  = 384
	queueHeader    = buffersOffset + mailBuffers*flow.MaxMessage
)

// A sharedQueue is the host memory that both ends of a connection map. The peer can write to any of it at any time, so each
// end reads a value once, and checks its own copy.
type sharedQueue struct {
	posted   *uint64 // the number of transfers that are in their slots; only the producer writes it
	sleeping *uint64 // set by the consumer before it waits on the socket, and cleared by the producer that wakes it

	mailbox *uint64 // see mailbox_linux.go
	buffers *[mailBuffers][flow.MaxMessage]byte

	// The record of transfer n is in entry n modulo the number of slots, since no more grants than that are ever open.
	records           []byte
	slots, recordSize uint64
}

func queueSize(l gpuring.Layout, sideDataSize int) int {
	return queueHeader + l.Slots*link.RecordSize(sideDataSize)
}

func newSharedQueue(data []byte, l gpuring.Layout) sharedQueue {
	word := func(offset int) *uint64 { return (*uint64)(unsafe.Pointer(&data[offset])) }
	return sharedQueue{
		posted: word(postedOffset), sleeping: word(sleepingOffset),
		mailbox: word(mailboxOffset), buffers: (*[mailBuffers][flow.MaxMessage]byte)(unsafe.Pointer(&data[buffersOffset])),
		records: data[queueHeader:], slots: uint64(l.Slots), recordSize: uint64((len(data) - queueHeader) / l.Slots),
	}
}

func (q *sharedQueue) record(transfer uint64) []byte {
	return q.records[transfer%q.slots*q.recordSize:][:q.recordSize]
}

func (q *sharedQueue) count() uint64 { return atomic.LoadUint64(q.posted) }
