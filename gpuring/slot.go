package gpuring

import (
	"fmt"
	"sync/atomic"

	"github.com/penstock-go/penstock/gpu"
)

type slot struct {
	ring  *Ring
	index int
	next  uint32 // on the ring's stack of returned slots: see Ring.returned
	// claimEnd is the number that first will have when the slot's claim has ended. It is set, under the ring's lock,
	// when the slot joins the free list.
	claimEnd uint64

	first generation // for the claim and its lease. Retain uses the generations linked after it.
	// extraRefs is one less than the number of leases and unfinished events that keep the slot in use.
	// A slot that has one holder at a time therefore never writes to it.
	extraRefs atomic.Int32
	onEvent   func(error) // s.eventDone, bound once so that passing it does not allocate

	// Written by the claim's holder, then constant until the slot is free.
	data  gpu.Span // the place of its index in the buffer, unless Claim.Place has changed that
	n     int
	ready gpu.Event
}

// A generation is the counter behind one handle. The handle is valid while the two have the same
// number, and ending the handle increments it. A reference count could not detect a double release,
// which would free the slot while another holder uses it.
//
// Each concurrent lease needs its own counter. In all but a slot's first, an even number means unused.
type generation struct {
	number atomic.Uint64
	slot   *slot
	next   atomic.Pointer[generation]
}

// A handle is what a Claim or a Lease holds.
type handle struct {
	gen    *generation
	number uint64
}

func (h handle) check() *slot {
	if h.gen == nil || h.gen.number.Load() != h.number {
		panic(ErrStale)
	}
	return h.gen.slot
}

// end invalidates the handle, and returns the handle of the next generation.
func (h handle) end() handle {
	if h.gen == nil || !h.gen.number.CompareAndSwap(h.number, h.number+1) {
		panic(ErrStale)
	}
	return handle{h.gen, h.number + 1}
}

// newHandle takes an unused counter, and adds one to the list if there is none.
func (s *slot) newHandle() handle {
	s.extraRefs.Add(1)
	for gen := &s.first; ; {
		if gen.next.Load() == nil {
			gen.next.CompareAndSwap(nil, &generation{slot: s})
		}
		gen = gen.next.Load()
		if n := gen.number.Load(); n%2 == 0 && gen.number.CompareAndSwap(n, n+1) {
			return handle{gen, n + 1}
		}
	}
}

func (s *slot) moveTo(place int) {
	offset := place * s.ring.layout.Stride
	s.data = s.ring.buffer.Span().Slice(offset, offset+s.ring.layout.SlotSize)
}

// release ends the handle. The slot stays out of use until the stream's work so far has finished.
func (h handle) release(after *gpu.Stream) {
	s := h.end().gen.slot
	if after != nil {
		after.Record().Notify(s.onEvent) // the event inherits the handle's reference
	} else if s.extraRefs.Load() == 0 && s.ready == (gpu.Event{}) { // as most are
		if s.ring.push(s) && s.ring.wake() {
			s.ring.done()
		}
	} else if s.unref() {
		s.ring.done()
	}
}

// unref drops one reference to the slot, and reports whether the caller must now call the ring's done.
func (s *slot) unref() bool {
	if s.extraRefs.Load() != 0 {
		if s.extraRefs.Add(-1) >= 0 {
			return false
		}
		s.extraRefs.Store(0)
	}
	if ready := s.ready; ready != (gpu.Event{}) { // the writer's GPU work may still run, if no reader waited for it
		s.ready = gpu.Event{}
		if !ready.Done() {
			ready.Notify(s.onEvent)
			return false
		}
	}
	return s.ring.push(s) && s.ring.wake()
}

func (s *slot) eventDone(err error) {
	r := s.ring
	if err != nil {
		r.Stop(err)
	}
	if s.unref() {
		go r.done() // freeing GPU memory can block, and an event's callback must not
	}
}

func (s *slot) claim() Claim { return Claim{handle{&s.first, s.first.number.Load()}} }

// listedOrClaimed reports whether the slot is on the free list, or has a claim. It is called with the ring's lock held.
func (s *slot) listedOrClaimed() bool { return s.first.number.Load() < s.claimEnd }

// A Claim is the sole right to write one slot. It ends with Commit, Lease or Discard.
type Claim struct{ h handle }

// Slot returns the slot's number in the ring.
func (c Claim) Slot() int { return c.h.check().index }

// Data returns the whole slot, which still holds whatever was last written to it.
func (c Claim) Data() gpu.Span { return c.h.check().data }

// Place makes the slot stand for another of the buffer's, until Place is called again. It is for a ring over memory that
// another process fills, where a slot is only the right to hold a frame. The buffer may have room for more slots than the
// ring has. It panics if the place is outside it.
func (c Claim) Place(slot int) { c.h.check().moveTo(slot) }

// Commit queues the slot's first n bytes for [Ring.Lease]. writer is the stream that is writing them,
// or nil if they are already in place. On a closed ring, Commit discards the slot and returns [ErrClosed].
func (c Claim) Commit(n int, writer *gpu.Stream) error {
	l, r := c.Lease(n, writer), c.h.gen.slot.ring
	r.mu.Lock()
	closed := r.closed
	if !closed {
		r.committed.Push(l)
		r.readers.signal()
	}
	r.mu.Unlock()
	if closed {
		l.Release(nil)
		return ErrClosed
	}
	return nil
}

// Lease is like Commit, but returns the lease to the caller instead of queueing it.
// Both panic if n exceeds the slot's size.
func (c Claim) Lease(n int, writer *gpu.Stream) Lease {
	s := c.h.check()
	if n < 0 || n > s.data.Len() {
		panic(fmt.Sprintf("gpuring: commit of %d bytes to a slot of %d", n, s.ring.layout.SlotSize))
	}
	l := Lease{c.h.end()}
	s.n = n
	if writer != nil {
		s.ready = writer.Record()
	}
	return l
}

// Discard frees the slot without committing it, once the stream's work so far has finished. The stream may be nil.
func (c Claim) Discard(after *gpu.Stream) { c.h.release(after) }

// A Lease is a right to read one committed slot. The bytes do not change until it is released.
type Lease struct{ h handle }

// Slot returns the slot's number in the ring.
func (l Lease) Slot() int { return l.h.check().index }

// Data returns the committed bytes. If a GPU wrote them, wait for [Lease.Ready] before reading.
func (l Lease) Data() gpu.Span {
	s := l.h.check()
	return s.data.Slice(0, s.n)
}

// Ready returns the event after which the bytes are in place.
func (l Lease) Ready() gpu.Event { return l.h.check().ready }

// Retain returns another lease on the slot, which must be released separately.
func (l Lease) Retain() Lease { return Lease{l.h.check().newHandle()} }

// Release ends the lease. after is the stream whose enqueued work still reads the slot, or nil.
// Release does not block, except that the last release on a closed ring frees the memory.
func (l Lease) Release(after *gpu.Stream) { l.h.release(after) }
