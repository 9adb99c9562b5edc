package gpuring

import (
	"fmt"
	"sync/atomic"

	"github.com/penstock-go/penstock/gpu"
)

type slot struct {
	ring  *Ring
	index int
	next  *slot // on the ring's stack of returned slots

	first seat // the claim's, and then its lease's; Retain uses those after it
	// others counts all but one of what keeps the slot in use: leases, and events that have not
	// settled. So a slot with one holder at a time never writes to it.
	others atomic.Int32
	settle func(error) // s.settled, bound once

	// Written by the claim's holder, then constant until the slot is free.
	n     int
	ready gpu.Event
}

// A seat holds the number of the one ticket that is valid for it, and spending the ticket moves the
// number on. A count of holders would not do: a second release of one lease would pass, and take
// the slot from another. After a slot's first seat, an even number marks one that is vacant.
type seat struct {
	number atomic.Uint64
	slot   *slot
	next   atomic.Pointer[seat]
}

type ticket struct {
	seat   *seat
	number uint64
}

func (t ticket) check() *slot {
	if t.seat == nil || t.seat.number.Load() != t.number {
		panic(ErrStale)
	}
	return t.seat.slot
}

// spend ends the ticket, and returns the next one for its seat.
func (t ticket) spend() ticket {
	if t.seat == nil || !t.seat.number.CompareAndSwap(t.number, t.number+1) {
		panic(ErrStale)
	}
	return ticket{t.seat, t.number + 1}
}

// issue takes a vacant seat, adding one if there is none.
func (s *slot) issue() ticket {
	s.others.Add(1)
	for at := &s.first; ; {
		if at.next.Load() == nil {
			at.next.CompareAndSwap(nil, &seat{slot: s})
		}
		at = at.next.Load()
		if n := at.number.Load(); n%2 == 0 && at.number.CompareAndSwap(n, n+1) {
			return ticket{at, n + 1}
		}
	}
}

func (s *slot) span(n int) gpu.Span {
	offset := s.index * s.ring.layout.Stride
	return s.ring.buffer.Span().Slice(offset, offset+n)
}

// release spends the ticket. The slot stays out of use until the stream's work so far has finished.
func (t ticket) release(after *gpu.Stream) {
	s := t.spend().seat.slot
	if after != nil {
		after.Record().Notify(s.settle) // the event takes the ticket's place
	} else if s.unuse() {
		s.ring.done()
	}
}

// unuse ends one use of the slot, and reports whether the caller must now call the ring's done.
func (s *slot) unuse() bool {
	if s.others.Load() != 0 {
		if s.others.Add(-1) >= 0 {
			return false
		}
		s.others.Store(0)
	}
	if ready := s.ready; ready != (gpu.Event{}) { // readers that never looked must not free the slot under the writer
		if s.ready = (gpu.Event{}); !ready.Done() {
			ready.Notify(s.settle)
			return false
		}
	}
	return s.ring.put(s)
}

func (s *slot) settled(err error) {
	r := s.ring
	if err != nil {
		r.mu.Lock()
		r.stop(err)
		r.mu.Unlock()
	}
	if s.unuse() {
		go r.done() // freeing waits for the device, which its watcher must not
	}
}

// A Claim is the sole right to write one slot. Commit, Lease or Discard spends it.
type Claim struct{ t ticket }

// Slot returns the slot's number in the ring.
func (c Claim) Slot() int { return c.t.check().index }

// Data returns the whole slot, which still holds whatever was last written to it.
func (c Claim) Data() gpu.Span {
	s := c.t.check()
	return s.span(s.ring.layout.SlotSize)
}

// Commit queues the slot's first n bytes for [Ring.Lease]. If they are being written on a stream,
// name it; else pass nil. On a closed ring, whose readers may have left, it discards the slot and
// returns [ErrClosed].
func (c Claim) Commit(n int, writer *gpu.Stream) error {
	l, r := c.Lease(n, writer), c.t.seat.slot.ring
	r.mu.Lock()
	closed := r.closed
	if !closed {
		r.committed.Push(l)
		r.committed.signal()
	}
	r.mu.Unlock()
	if closed {
		l.Release(nil)
		return ErrClosed
	}
	return nil
}

// Lease is Commit for a caller that passes the slot on by itself. It panics if n exceeds the slot.
func (c Claim) Lease(n int, writer *gpu.Stream) Lease {
	s := c.t.check()
	if n < 0 || n > s.ring.layout.SlotSize {
		panic(fmt.Sprintf("gpuring: commit of %d bytes to a slot of %d", n, s.ring.layout.SlotSize))
	}
	l := Lease{c.t.spend()}
	s.n = n
	if writer != nil {
		s.ready = writer.Record()
	}
	return l
}

// Discard gives the slot back unused, after any work enqueued on the stream, which may be nil.
func (c Claim) Discard(after *gpu.Stream) { c.t.release(after) }

// A Lease is a right to read one committed slot. The bytes do not change until Release spends it.
type Lease struct{ t ticket }

// Slot returns the slot's number in the ring.
func (l Lease) Slot() int { return l.t.check().index }

// Data returns the committed bytes. Order their use after Ready.
func (l Lease) Data() gpu.Span {
	s := l.t.check()
	return s.span(s.n)
}

// Ready returns the event after which the bytes are in place.
func (l Lease) Ready() gpu.Event { return l.t.check().ready }

// Retain returns another lease on the slot, to be released by itself.
func (l Lease) Retain() Lease { return Lease{l.t.check().issue()} }

// Release spends the lease. If work enqueued on a stream still reads the slot, name the stream;
// else pass nil. It does not wait, unless it is the last release on a closed ring: that frees the memory.
func (l Lease) Release(after *gpu.Stream) { l.t.release(after) }
