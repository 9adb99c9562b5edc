package pipeline

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/gpuring"
)

// This file is for a sink that lets other processes read its input's slots in place. If one of them stops answering while it
// holds frames, their memory must never be written again. So the sink retires the whole ring: the stage that owns it goes on
// in a new one, and the stages that read it reopen, as they do for a new format.

// ErrRingRetired is the error of Claim after [SharedRing.Retire], for a stage that has brought its own ring.
var ErrRingRetired = errors.New("the ring is retired, as another process has not given back its frames")

// A Lender is a sink that may lend the slots of its input to other processes. If Lends returns true, the rings before it are
// allocated with [gpu.Memory.AllocShared], except those for a format with key frames, and a feed's in pinned memory.
type Lender interface {
	Sink
	Lends() bool
}

// PrecedesLender reports whether the stage's frames may reach a [Lender]. It is for a stage that brings its own ring.
func (e *Env) PrecedesLender() bool { return e.stage.precedesLender() }

func (s *stage) precedesLender() bool {
	return slices.ContainsFunc(s.pipeline.stages, func(later *stage) bool {
		lender, ok := later.sink.(Lender)
		return ok && s.leadsTo(later) && lender.Lends()
	})
}

// allocLendable returns nil if other processes cannot map such a buffer, or if it would be a worse one than usual.
func (s *stage) allocLendable(m gpu.Memory, n int) *gpu.Buffer {
	if s.inFeed() && m.Device() != nil && !m.OnDevice() { // to unpin it would hold up the other feeds
		return nil
	}
	buffer, err := m.AllocShared(n)
	if err != nil {
		return nil
	}
	if all := buffer.Span(); m.Device() != nil && gpu.Pointer(all) != gpu.Int64(int64(all.Addr())) { // Alloc gives kernels the same address
		_ = buffer.Free() // nothing has used it
		return nil
	}
	return buffer
}

// A SharedRing is a ring whose buffer other processes can map, by its [gpu.Buffer.File], and which can be replaced. Its
// methods are safe for concurrent use, for as long as [Input.Buffer] is valid.
type SharedRing struct {
	ring       *outputRing
	neverWaits bool
	retired    atomic.Bool

	mu       sync.Mutex
	reserved func()      // releases the budget's room for next
	next     *outputRing // once it is allocated
}

// SharedRing returns the input's ring, or nil if its slots cannot be lent.
func (in Input) SharedRing() *SharedRing {
	if in.binding == nil {
		return nil
	}
	return in.binding.ring.shared
}

func (r *outputRing) share(neverWaits bool) {
	if r.Buffer().File() != nil {
		r.shared = &SharedRing{ring: r, neverWaits: neverWaits}
		r.announced = r.request != nil
	}
}

// Layout returns the positions of the slots in the buffer.
func (r *SharedRing) Layout() gpuring.Layout { return r.ring.Layout() }

// Reserve keeps room in the memory budget for the ring's replacement. Call it before lending a slot. Further calls keep no more.
func (r *SharedRing) Reserve() (err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if buffer := r.ring.Buffer(); r.reserved == nil && r.next == nil && !r.retired.Load() {
		r.reserved, err = r.ring.owner.stage.reserve(buffer.Memory(), buffer.Len())
	}
	return err
}

// Prepare allocates the ring's replacement, if one will be needed. Without it, that delays the first Claim after Retire, and a
// failure ends the pipeline.
func (r *SharedRing) Prepare() error {
	if r.ring.owner.kept.Load() != r.ring {
		return nil
	}
	_, err := r.replacement()
	return err
}

// Retire makes sure that no slot of the ring is claimed again. The frames that were lent may then be released.
func (r *SharedRing) Retire() {
	if r.ring.request == nil { // its stage needs the room
		r.close()
	}
	r.retired.Store(true)
	r.ring.Stop(ErrRingRetired)
}

// replacement returns the next ring, which lasts at least as long as this one.
func (r *SharedRing) replacement() (*outputRing, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if old := r.ring; r.next == nil {
		ring, err := old.owner.stage.newRing(old.request.memory, old.Layout(), r.reserved, true)
		if r.reserved = nil; err == nil {
			r.next, err = old.owner.adopt(ring, old.request, old.sideDataSize, r.neverWaits)
		}
		if err != nil {
			return nil, fmt.Errorf("replace a ring whose frames another process has not given back: %w", err)
		}
		r.next.announced = true // even if it could not be shared
	}
	return r.next, nil
}

// close gives up what is kept for the replacement. The ring may be nil.
func (r *SharedRing) close() {
	if r == nil {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.reserved != nil {
		r.reserved()
	}
	r.next.release()
	r.reserved, r.next = nil, nil
}

// replaced reports whether the ring is retired, and is one that the pipeline itself replaces.
func (r *outputRing) replaced() bool {
	return r.shared != nil && r.request != nil && r.shared.retired.Load()
}

// moveOn makes the output claim from the replacement of a retired ring. The next stages hear of that with its first frame.
func (o *Output) moveOn(from *outputRing) error {
	o.changing.Lock()
	defer o.changing.Unlock()
	old := o.binding.Load()
	if o.closed.Load() {
		return errOutputClosed
	} else if old.ring != from {
		return nil
	}
	next, err := from.shared.replacement()
	if err != nil {
		return err
	}
	if o.port.kept.CompareAndSwap(from, next) { // unless another worker was first
		next.retain()
		from.release()
	}
	o.binding.Store(old.inRing(next, 1, next.retain().release))
	old.release()
	return nil
}

// inRing returns a binding for the same format in another ring.
func (b *binding) inRing(r *outputRing, users int, close func()) *binding {
	moved := &binding{Input: b.Input, ring: r, onTake: b.onTake, freshness: b.freshness, lineage: b.lineage, hostTimed: b.hostTimed, close: close}
	moved.Buffer, moved.binding = r.Buffer(), moved
	moved.users.Store(int32(users))
	return moved
}

// An announcedRing is the binding that a port's next stages were last told of. It holds no reference.
type announcedRing struct {
	sync.RWMutex // read-locked while a frame is emitted, so that none crosses the news of another ring
	*binding
}

func (a *announcedRing) set(b *binding) {
	a.Lock()
	defer a.Unlock()
	a.binding = b
}

// emitAnnounced first reopens the next stages, if the frame is not in the ring that they know. A draft from before a ring's
// retirement may be sent at any time, so they may even have to go back to that ring.
func (p *port) emitAnnounced(f Frame) {
	a, ring := &p.announced, f.header.ring
	a.RLock()
	if a.ring == ring {
		defer a.RUnlock()
		p.fanOut(f)
		return
	}
	a.RUnlock()
	a.Lock()
	defer a.Unlock()
	if a.ring != ring && p.connected() {
		a.binding = a.inRing(ring, len(p.edges), ring.keepFor(f))
		ring.addLossy(p)
		p.broadcast(&control{kind: controlOpen, binding: a.binding})
	}
	p.fanOut(f)
}

// keepFor keeps the memory of a frame's ring until release is called. If the ring is already closed, a lease does that.
func (r *outputRing) keepFor(f Frame) (release func()) {
	for n := r.users.Load(); n > 0; n = r.users.Load() {
		if r.users.CompareAndSwap(n, n+1) {
			return r.release
		}
	}
	lease := f.lease.Retain()
	return func() { lease.Release(nil) }
}
