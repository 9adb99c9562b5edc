// Package gpuring is a ring buffer of fixed-size slots in GPU, pinned or host memory.
//
// A slot goes through three steps:
//
//  1. A writer gets a free slot from [Ring.Claim], fills it, and calls [Claim.Commit].
//  2. A reader gets it from [Ring.Lease]. It may share the slot with other readers by [Lease.Retain].
//  3. Each reader calls [Lease.Release]. After the last release, the slot is free again.
//
// Commit and Release take the GPU stream, if any, that is still writing or reading the slot. The ring
// then waits for that work, so that the caller need not. Slots can be released in any order, so a reader
// that keeps one slot does not block the others.
//
// [Claim] and [Lease] are small values that carry a generation number. Using one after it was committed
// or released panics with [ErrStale]. All methods are safe for concurrent use. In steady state, none allocates.
package gpuring

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/base/fifo"
	"github.com/penstock-go/penstock/internal/base/size"
)

// The limits of a ring.
const (
	MaxSlots    = 4096
	MaxSlotSize = 1 << 30
)

var (
	// ErrClosed is returned by Claim and Commit on a closed ring.
	ErrClosed = errors.New("the ring is closed")
	// ErrStale is the panic value when a Claim or Lease is used after it has ended.
	ErrStale = errors.New("use of a slot that was already sent or released: call Retain to keep a frame")
)

// A Layout places slots in a buffer: slot i is SlotSize bytes at offset i×Stride.
type Layout struct {
	Slots    int
	SlotSize int
	Stride   int
}

// NewLayout lays out slots on 256-byte boundaries, which suits kernels and NICs. If slots is 0, it
// chooses enough slots to fill 16 MiB, but at least 8 and at most 1,024. If 8 slots would exceed
// 1 GiB, it chooses as many as fit in 1 GiB, but at least 2.
func NewLayout(slots, slotSize int) (Layout, error) {
	if slots == 0 && slotSize > 0 {
		slots = max(min(max(16<<20/slotSize, 8), 1024, 1<<30/slotSize), 2)
	}
	l := Layout{Slots: slots, SlotSize: slotSize, Stride: size.RoundUp(slotSize, 256)}
	return l, l.check()
}

// Bytes returns the size of the buffer that the layout needs.
func (l Layout) Bytes() int { return (l.Slots-1)*l.Stride + l.SlotSize }

func (l Layout) check() error {
	switch {
	case l.SlotSize < 1 || l.SlotSize > MaxSlotSize:
		return fmt.Errorf("a frame of %d bytes: the size must be from 1 byte to 1 GiB", l.SlotSize)
	case l.Slots < 1 || l.Slots > MaxSlots:
		return fmt.Errorf("a ring of %d slots: the depth must be from 1 to %d", l.Slots, MaxSlots)
	case l.Stride < l.SlotSize || l.Stride > 2*MaxSlotSize:
		return fmt.Errorf("a stride of %d bytes: it must be from the slot's size, %d, to 2 GiB", l.Stride, l.SlotSize)
	}
	return nil
}

// A Ring is a set of slots in one buffer.
type Ring struct {
	buffer *gpu.Buffer
	layout Layout
	slots  []slot
	done   func()

	// Released slots go on a lock-free stack, from which a claim fills the free list when that is empty.
	// A release takes mu only if needsWake is set: a claim is waiting, or the ring is closed.
	_         [64]byte
	returned  atomic.Uint32 // one more than the top slot's index, or 0 if the stack is empty
	needsWake atomic.Bool
	onFree    atomic.Pointer[func() bool] // nil once the ring is closed
	_         [64]byte

	free freeList

	mu        sync.Mutex
	claimers  waitList
	committed fifo.Queue[Lease]
	readers   waitList
	err       error // once set, Claim fails with it
	closed    bool
	retired   int  // the slots that have been returned since then
	finished  bool // done has been called
}

// New allocates a ring. If slots is 0, it chooses the number as [NewLayout] does.
func New(memory gpu.Memory, slots, slotSize int) (*Ring, error) {
	l, err := NewLayout(slots, slotSize)
	if err != nil {
		return nil, err
	}
	buffer, err := memory.Alloc(l.Bytes())
	if err != nil {
		return nil, fmt.Errorf("a ring of %d slots of %s does not fit, so use fewer slots: %w", l.Slots, size.String(l.SlotSize), err)
	}
	return Wrap(buffer, l, func() { _ = buffer.Free() }) // Free fails only after a GPU fault, which has been reported
}

// Wrap makes a ring in a buffer that the caller owns. If done is not nil, it is called once the ring
// is closed and all its slots are free. The buffer may then be freed. done may run on any goroutine,
// and is never called if Wrap fails.
func Wrap(buffer *gpu.Buffer, l Layout, done func()) (*Ring, error) {
	if err := l.check(); err != nil {
		return nil, err
	}
	if l.Bytes() > buffer.Len() {
		return nil, fmt.Errorf("%d slots at a stride of %d need %d bytes, but the buffer has %d", l.Slots, l.Stride, l.Bytes(), buffer.Len())
	}
	r := &Ring{buffer: buffer, layout: l, slots: make([]slot, l.Slots), done: done}
	r.free.indexes = make([]atomic.Uint64, (l.Slots+3)/4)
	r.claimers.wake, r.readers.wake = make(chan struct{}, 1), make(chan struct{}, 1)
	for i := range r.slots {
		s := &r.slots[i]
		s.ring, s.index, s.first.slot, s.onEvent = r, i, s, s.eventDone
		s.moveTo(i)
		r.push(s)
	}
	return r, nil
}

// Buffer returns the memory behind all the slots, for registering with a NIC. Do not free it
// while the ring uses it. A ring from [New] frees the buffer itself.
func (r *Ring) Buffer() *gpu.Buffer { return r.buffer }

// Layout returns the positions of the slots in the buffer.
func (r *Ring) Layout() Layout { return r.layout }

// Claim waits for a slot that neither the host nor a GPU is still using. It fails if the
// ring is closed, or if GPU work on one of its slots has failed.
func (r *Ring) Claim(ctx context.Context) (Claim, error) {
	r.mu.Lock()
	c, ok := r.claim()
	for !ok && r.err == nil {
		// Set the flag, then try again. A release pushes, then reads the flag. So one of the two sees the other.
		r.needsWake.Store(true)
		if c, ok = r.claim(); ok {
			break
		}
		if err := r.claimers.wait(ctx, &r.mu); err != nil {
			return Claim{}, err
		}
		c, ok = r.claim()
	}
	defer r.mu.Unlock()
	if r.claimers.waiting > 0 {
		r.needsWake.Store(true)
		if r.err != nil || r.CanClaim() {
			r.claimers.signal() // pass the wake-up on to the next waiter
		}
	}
	return c, r.err
}

// OnFree lets the goroutine that frees a slot claim it again, which saves waking another. While a Claim is waiting, each
// release calls f first. If f returns true, that Claim sleeps on, so f must see to it that [Ring.TryClaim] is called until it
// fails. f may run on any goroutine, under any of the releaser's locks, and must not block. Call OnFree before Close.
func (r *Ring) OnFree(f func() bool) { r.onFree.Store(&f) }

// TryClaim is like Claim, but never waits. It returns false if Claim would wait or fail.
func (r *Ring) TryClaim() (Claim, bool) {
	if index, ok := r.free.take(); ok {
		return r.slots[index].claim(), true
	}
	r.mu.Lock()
	c, ok := r.claim()
	r.mu.Unlock()
	return c, ok
}

// CanClaim reports whether TryClaim would succeed. If other goroutines are claiming, the answer may be out of date.
func (r *Ring) CanClaim() bool {
	c := r.free.load()
	return c&stopped == 0 && (c.left() > 0 || r.returned.Load() != 0)
}

// claim is TryClaim with the lock held.
func (r *Ring) claim() (Claim, bool) {
	for {
		if index, ok := r.free.take(); ok {
			return r.slots[index].claim(), true
		}
		if r.err != nil || r.returned.Load() == 0 {
			return Claim{}, false
		}
		r.free.fill(r.slots, r.returned.Swap(0))
	}
}

// Claimed returns how many slots are claimed, and not yet committed or discarded.
func (r *Ring) Claimed() (n int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	free := r.free.load().left()
	for i := range r.slots {
		if r.slots[i].listedOrClaimed() {
			n++
		}
	}
	return max(n-free, 0)
}

// AllClaimed reports whether [Ring.Claimed] counts every slot. It is quick if that is not so.
func (r *Ring) AllClaimed() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	for i := range r.slots {
		if !r.slots[i].listedOrClaimed() {
			return false
		}
	}
	return r.free.load().left() == 0
}

// Lease waits for the oldest committed slot, and returns io.EOF once the ring is closed and has none left.
func (r *Ring) Lease(ctx context.Context) (Lease, error) {
	r.mu.Lock()
	for !r.closed && r.committed.Len() == 0 {
		if err := r.readers.wait(ctx, &r.mu); err != nil {
			return Lease{}, err
		}
	}
	defer r.mu.Unlock()
	if r.closed || r.committed.Len() > 1 {
		r.readers.signal()
	}
	if r.committed.Len() == 0 {
		return Lease{}, io.EOF
	}
	return r.committed.Pop(), nil
}

// Close makes later claims and commits fail. Slots that are claimed, committed or leased stay valid.
// The memory is freed, or Wrap's done is called, when the last of them is released.
func (r *Ring) Close() {
	r.mu.Lock()
	r.closed = true
	r.onFree.Store(nil)
	r.needsWake.Store(true)
	r.stop(ErrClosed)
	r.readers.signal()
	finished := r.finish()
	r.mu.Unlock()
	if finished {
		r.done()
	}
}

// Stop makes waiting and later claims fail with err, so that no free slot is written again. Unlike Close, it keeps the memory.
func (r *Ring) Stop(err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.stop(err)
}

// finish reports whether the caller must call done. That is true once, when all of a closed ring's slots are free.
func (r *Ring) finish() bool {
	for top := r.returned.Swap(0); top != 0; top = r.slots[top-1].next {
		r.retired++
	}
	if r.finished || r.retired+r.free.load().left() < len(r.slots) {
		return false
	}
	r.finished = true
	return r.done != nil
}

func (r *Ring) stop(err error) {
	if r.err == nil {
		r.err = err
		r.free.stop()
	}
	r.claimers.signal()
}

// push takes a slot back, and reports whether the caller must now call wake.
func (r *Ring) push(s *slot) bool {
	for {
		if s.next = r.returned.Load(); r.returned.CompareAndSwap(s.next, uint32(s.index)+1) {
			return r.needsWake.Load()
		}
	}
}

// wake tells a waiting claim of a free slot. It reports whether the caller must now call done.
func (r *Ring) wake() bool {
	if f := r.onFree.Load(); f != nil && (*f)() {
		return false
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.needsWake.Store(r.closed) // the woken goroutine sets it again if others are waiting
	r.claimers.signal()
	return r.closed && r.finish()
}

// A waitList is the goroutines that wait for a slot. It is under the ring's lock.
type waitList struct {
	waiting  int
	signaled bool
	wake     chan struct{}
}

// wait unlocks mu and sleeps. It returns with mu locked, unless it returns an error.
func (l *waitList) wait(ctx context.Context, mu *sync.Mutex) error {
	l.waiting++
	mu.Unlock()
	select {
	case <-l.wake:
		mu.Lock()
		l.waiting--
		l.signaled = false
		return nil
	case <-ctx.Done():
		mu.Lock()
		l.waiting--
		mu.Unlock()
		return ctx.Err()
	}
}

func (l *waitList) signal() {
	if l.waiting > 0 && !l.signaled {
		l.signaled = true
		l.wake <- struct{}{}
	}
}
