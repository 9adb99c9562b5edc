package gpuring

import (
	"fmt"
	"sync"

	"github.com/penstock-go/penstock/gpu"
)

type slot struct {
	ring  *Ring
	index int

	mu sync.Mutex
	// Every claim and lease has a ticket that is never issued again. A count would not do: a
	// second release of one lease would pass, and take the slot from another.
	issued  uint64
	holders []uint64
	inline  [3]uint64
	busy    int         // events that must settle before the slot is free
	settle  func(error) // s.settled, bound once

	// Written by the claim's holder, then constant until the slot is free.
	n     int
	ready gpu.Event
}

type ticket struct {
	slot *slot
	id   uint64
}

func (s *slot) claim() ticket {
	s.mu.Lock()
	t := s.issue()
	s.mu.Unlock()
	return t
}

func (s *slot) issue() ticket {
	s.issued++
	s.holders = append(s.holders, s.issued)
	return ticket{s, s.issued}
}

// lock locks the slot and returns the ticket's place among its holders.
func (t ticket) lock() int {
	if s := t.slot; s != nil {
		s.mu.Lock()
		for i, id := range s.holders {
			if id == t.id {
				return i
			}
		}
		s.mu.Unlock()
	}
	panic(ErrStale)
}

func (t ticket) check() *slot {
	t.lock()
	t.slot.mu.Unlock()
	return t.slot
}

func (s *slot) span(n int) gpu.Span {
	offset := s.index * s.ring.layout.Stride
	return s.ring.buffer.Span().Slice(offset, offset+n)
}

// release spends the ticket. The slot stays out of use until the event has happened.
func (t ticket) release(e gpu.Event) {
	i, s := t.lock(), t.slot
	last := len(s.holders) - 1
	s.holders[i] = s.holders[last]
	s.holders = s.holders[:last]
	if e != (gpu.Event{}) {
		s.expect()
	}
	idle := last == 0 && s.busy == 0
	s.mu.Unlock()
	if e != (gpu.Event{}) {
		e.Notify(s.settle)
	}
	if idle && s.ring.put(s) {
		s.ring.done()
	}
}

// expect counts an event that the caller will have call settle. It holds mu.
func (s *slot) expect() {
	s.busy++
	if s.settle == nil {
		s.settle = s.settled
	}
}

func (s *slot) settled(err error) {
	r := s.ring
	if err != nil {
		r.mu.Lock()
		r.stop(err)
		r.mu.Unlock()
	}
	s.mu.Lock()
	s.busy--
	idle := len(s.holders) == 0 && s.busy == 0
	s.mu.Unlock()
	if idle && r.put(s) {
		go r.done() // freeing waits for the device, which its watcher must not
	}
}

// A Claim is the sole right to write one slot. Commit, Lease or Abort spends it.
type Claim struct{ t ticket }

// Index returns the slot's number in the ring.
func (c Claim) Index() int { return c.t.check().index }

// Data returns the whole slot, which still holds whatever was last written to it.
func (c Claim) Data() gpu.Span {
	s := c.t.check()
	return s.span(s.ring.layout.Size)
}

// Commit queues the slot's first n bytes for [Ring.Lease]. If they are being written on a stream,
// name it; else pass nil.
func (c Claim) Commit(n int, writer *gpu.Stream) {
	l, r := c.Lease(n, writer), c.t.slot.ring
	r.mu.Lock()
	defer r.mu.Unlock()
	r.committed.Push(l)
	r.committed.signal()
}

// Lease is Commit for a caller that passes the slot on by itself. It panics if n exceeds the slot.
func (c Claim) Lease(n int, writer *gpu.Stream) Lease {
	ready := writer.Record()
	i, s := c.t.lock(), c.t.slot
	if n < 0 || n > s.ring.layout.Size {
		s.mu.Unlock()
		panic(fmt.Sprintf("gpuring: commit of %d bytes to a slot of %d", n, s.ring.layout.Size))
	}
	s.issued++
	s.holders[i] = s.issued
	l := Lease{ticket{s, s.issued}}
	s.n, s.ready = n, ready
	if writer != nil {
		s.expect() // readers that never look must not free the slot under the writer
	}
	s.mu.Unlock()
	if writer != nil {
		ready.Notify(s.settle)
	}
	return l
}

// Abort gives the slot back unused, after any work enqueued on the stream, which may be nil.
func (c Claim) Abort(after *gpu.Stream) { c.t.release(after.Record()) }

// A Lease is a right to read one committed slot. The bytes do not change until Release spends it.
type Lease struct{ t ticket }

// Index returns the slot's number in the ring.
func (l Lease) Index() int { return l.t.check().index }

// Data returns the committed bytes. Order their use after Ready.
func (l Lease) Data() gpu.Span {
	s := l.t.check()
	return s.span(s.n)
}

// Ready returns the event after which the bytes are in place.
func (l Lease) Ready() gpu.Event { return l.t.check().ready }

// Retain returns another lease on the slot, to be released by itself.
func (l Lease) Retain() Lease {
	l.t.lock()
	t := l.t.slot.issue()
	l.t.slot.mu.Unlock()
	return Lease{t}
}

// Release spends the lease. If work enqueued on a stream still reads the slot, name the stream;
// else pass nil. It does not wait.
func (l Lease) Release(after *gpu.Stream) { l.t.release(after.Record()) }
