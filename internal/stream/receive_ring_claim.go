package stream

import (
	"context"
	"errors"
	"time"

	"github.com/penstock-go/penstock/pipeline"
)

// This file is a slot's way back. The goroutine that releases a frame claims its slot again, and posts the credit if the link
// has a mailbox, so that no other goroutine is woken.

// deferFor is about the longest that a free slot waits to be claimed with others.
const deferFor = 10 * time.Microsecond

// With more than longBacklog frames in the pipeline, its stages are the bottleneck. claimLoop then claims their slots in batches.
const longBacklog = 64

// onFree is called when a slot has become free. It returns false to leave the slot to claimLoop. It cannot wait for the
// subscription's lock, because its caller may hold that, or another which is taken under it.
func (r *receiveRing) onFree() bool {
	if r.deferredAt.Load() != 0 {
		return true
	}
	if !r.sub.mu.TryLock() {
		return false
	}
	defer r.sub.mu.Unlock()
	if len(r.slots)-r.claimed > longBacklog {
		return false
	}
	r.claimFree(r.sub.consumer.now())
	return true
}

// deferClaims leaves the slots that become free until claimDeferred, so that a batch of arrivals takes the locks and reads the
// clock once. The caller holds r.sending.
func (r *receiveRing) deferClaims(now time.Duration) { r.deferredAt.Store(int64(max(now, 1))) }

func (r *receiveRing) claimDeferred() {
	r.deferredAt.Store(0) // first, so that no slot is missed
	s := r.sub
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.gathering() {
		s.flow.Hurry()
	}
	r.claimFree(s.consumer.now())
	r.queued.Store(r.claimed < len(r.slots))
}

// claimIfOverdue keeps a slow stage, which runs on the link's goroutine, from holding back the slots of a whole batch.
func (r *receiveRing) claimIfOverdue(now time.Duration) {
	since := r.deferredAt.Load()
	if since == 0 || now-time.Duration(since) < deferFor || !r.deferredAt.CompareAndSwap(since, int64(now)) {
		return
	}
	r.sub.mu.Lock()
	defer r.sub.mu.Unlock()
	r.claimFree(now)
}

// claimFree claims every free slot, and sends a credit if one is due. The caller holds the subscription's lock.
func (r *receiveRing) claimFree(now time.Duration) {
	if r.claiming {
		r.offerSlots(now, nil)
	}
	r.sub.creditIfDue(now)
}

// offerSlots gives the protocol the draft first, if that is not nil, and every other free slot. The caller holds the
// subscription's lock.
func (r *receiveRing) offerSlots(now time.Duration, first *pipeline.Draft) {
	s, released := r.sub, &r.sub.consumer.released
	released.Lock()
	defer released.Unlock()
	for ; first != nil || r.wanted(); first = nil {
		var d pipeline.Draft
		if first != nil {
			d = *first
		} else if next, ok := r.output.TryClaim(); ok {
			d = next
		} else {
			return
		}
		index := d.Slot()
		slot := &r.slots[index]
		if slot.state == slotSent && r.reportsLoad() {
			r.freed++
			signal(r.flushDue)
		} else if slot.state == slotSent {
			s.flow.Summary.Released++
		}
		slot.draft, slot.state = d, slotClaimed
		r.claimed++
		released.freed(now, &slot.times)
		s.flow.Free(now, index)
	}
}

// claimLoop claims the slots that onFree could not, and reports a failure of the GPU.
func (r *receiveRing) claimLoop(ctx context.Context) {
	s := r.sub
	s.mu.Lock()
	for r.wanted() {
		s.mu.Unlock()
		d, err := r.output.Claim(ctx)
		if err != nil {
			if errors.Is(err, pipeline.ErrRingRetired) {
				r.retired.Store(true)
				signal(s.changed)
			} else if ctx.Err() == nil {
				s.consumer.env.Go(func(context.Context) error { return err }) // the GPU has failed
			}
			return
		}
		s.mu.Lock()
		if !r.wanted() { // another goroutine has claimed the last
			d.Discard()
			break
		}
		now := s.consumer.now()
		r.offerSlots(now, &d)
		s.creditIfDue(now)
	}
	s.mu.Unlock()
}
