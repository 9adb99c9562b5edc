package pipeline

import (
	"context"
	"fmt"
	"sync"
)

// Live makes a source behave like a sensor that cannot wait, which suits a source that reads a camera's pipe. Its
// output is live (see [OutputConfig.Live]), and Claim never waits for the later stages. If no slot is free, the draft
// is scratch memory, and Send drops it as [SourceOverrun], leaving a gap in the sequence numbers.
//
// A file has no pace of its own, so also call [Node.Pace] or [Node.PaceByFormat]. A source that is already live is
// not affected.
func (n *Node) Live() *Node {
	if n.stage.source == nil {
		n.stage.pipeline.invalidate("%s cannot be made live: call Live on its source", n.stage.name)
	}
	n.stage.live = true
	return n
}

// Live reports whether [Node.Live] was called on the stage, so that a draft may be scratch memory outside its ring.
func (e *Env) Live() bool { return e.stage.live }

// scratchSlots is the memory into which a live source reads the frames that it has no slot for. Each is a one-slot
// ring, allocated when first needed.
type scratchSlots struct {
	mu     sync.Mutex
	free   []*outputRing
	closed bool
	// reserved releases the budget's room for the first slot. It is nil once that slot has taken it over.
	reserved func()
}

func (r *outputRing) isScratch() bool { return r.owner == nil }

func (r *outputRing) takeScratch() (*outputRing, error) {
	s := &r.scratch
	s.mu.Lock()
	defer s.mu.Unlock()
	if n := len(s.free); n > 0 {
		slot := s.free[n-1]
		s.free = s.free[:n-1]
		return slot, nil
	}
	layout := r.Layout()
	layout.Slots = 1
	ring, err := r.owner.stage.newRing(r.request.memory, layout, s.reserved, false)
	s.reserved = nil
	if err != nil {
		return nil, fmt.Errorf("make room for a frame that has no slot: %w", err)
	}
	return newOutputRing(ring, r.request, r.sideDataSize), nil
}

func (s *scratchSlots) put(slot *outputRing) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		slot.Close()
	} else {
		s.free = append(s.free, slot)
	}
}

func (s *scratchSlots) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, slot := range s.free {
		slot.Close()
	}
	if s.reserved != nil {
		s.reserved()
	}
	s.free, s.reserved, s.closed = nil, nil, true
}

// claimScratch waits only for the source's own GPU work on the memory.
func (o *Output) claimScratch(ctx context.Context) (Draft, error) {
	slot, err := o.ring().takeScratch()
	if err != nil {
		return Draft{}, err
	}
	claim, err := slot.Claim(ctx)
	if err != nil {
		o.ring().scratch.put(slot)
		return Draft{}, err
	}
	return o.draft(ctx, slot, claim), nil
}

// sendLive drops the draft if it is scratch memory, and reports whether it did. A dropped frame's Discontinuity flag
// moves to the next frame that is sent.
func (d Draft) sendLive(h *header) (dropped bool) {
	o := d.output
	if !h.ring.isScratch() {
		if o.discontinuity.Swap(false) {
			h.flags |= Discontinuity
		}
		return false
	}
	if h.flags&Discontinuity != 0 {
		o.discontinuity.Store(true)
	}
	o.env.Drop(SourceOverrun, 1)
	d.Discard()
	return true
}
