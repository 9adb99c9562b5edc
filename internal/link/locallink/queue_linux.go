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
	postedOffset    = 0
	startedOffset   = 8 // the exceptions: these three are used with the first
	ticketOffset    = 16
	laneOffset      = 24
	sleepingOffset  = 128
	gatheringOffset = 136 // as seldom written
	mailboxOffset   = 256
	buffersOffset   = 384
	queueHeader     = buffersOffset + mailBuffers*flow.MaxMessage
)

// The values of sharedQueue.sleeping, besides 0.
const (
	wakeWhenPosted  = 1
	wakeWhenStarted = 2 // or posted
)

// A sharedQueue is the host memory that both ends of a connection map. The peer can write to any of it at any time, so each
// end reads a value once, and checks its own copy.
type sharedQueue struct {
	posted    *uint64 // the number of transfers that are in their slots; the consumer adds one that the GPU has signalled
	sleeping  *uint64 // set by the consumer before it waits on the socket, and cleared by the producer that wakes it
	gathering *uint64 // set by the consumer while it polls for batches: see gather_linux.go

	// See early_linux.go.
	started *uint64 // the newest transfer whose copy was started early, counted as for posted
	ticket  *uint64 // what the GPU will signal for that transfer, or 0 for nothing
	lane    *uint64 // one more than the connection's place in the producer's page of signals, or 0 for none

	mailbox *uint64 // see mailbox_linux.go
	buffers *[mailBuffers][flow.MaxMessage]byte

	// The record of transfer n is in entry n modulo the number of slots, since no more grants than that are ever open.
	records           []byte
	slots, recordSize uint64
}

func queueSize(l gpuring.Layout, sideDataSize int) int {
	return queueHeader + l.Slots*recordSize(sideDataSize)
}

// stampSize is the room at the end of each record for its stamp: see unfinished.
const stampSize = 8

func recordSize(sideDataSize int) int { return link.RecordSize(sideDataSize + stampSize) }

func newSharedQueue(data []byte, l gpuring.Layout) sharedQueue {
	word := func(offset int) *uint64 { return (*uint64)(unsafe.Pointer(&data[offset])) }
	return sharedQueue{
		posted: word(postedOffset), sleeping: word(sleepingOffset), gathering: word(gatheringOffset),
		started: word(startedOffset), ticket: word(ticketOffset), lane: word(laneOffset),
		mailbox: word(mailboxOffset), buffers: (*[mailBuffers][flow.MaxMessage]byte)(unsafe.Pointer(&data[buffersOffset])),
		records: data[queueHeader:], slots: uint64(l.Slots), recordSize: uint64((len(data) - queueHeader) / l.Slots),
	}
}

func (q *sharedQueue) record(transfer uint64) []byte {
	return q.records[transfer%q.slots*q.recordSize:][:q.recordSize]
}

func (q *sharedQueue) stamp(transfer uint64) *atomic.Int64 { return stampOf(q.record(transfer)) }

func stampOf(record []byte) *atomic.Int64 {
	return (*atomic.Int64)(unsafe.Pointer(&record[len(record)-stampSize]))
}

func (q *sharedQueue) count() uint64 { return atomic.LoadUint64(q.posted) }
