package pipeline

import (
	"context"
	"fmt"
	"sync"

	"github.com/penstock-go/penstock/gpuring"
)

// Live makes a source act as a sensor that cannot wait: a reader of a camera's pipe, say. Its output is
// live (see [OutputConfig.Live]), and its Claim never waits for the later stages. With no slot free, the
// draft is scratch memory, and Send counts it as [SourceOverrun], leaving a gap in the sequence numbers.
//
// A file sets no pace of its own, so add [Node.Pace] or [Node.PaceByFormat]. A source that is already
// live is unaffected.
func (n *Node) Live() *Node {
	if n.stage.source == nil {
		n.stage.pipeline.invalidate("%s cannot be made live: call Live on its source", n.stage.name)
	}
	n.stage.live = true
	return n
}

// Live reports whether [Node.Live] was called on the stage, so that a draft may be scratch memory outside its ring.
func (e *Env) Live() bool { return e.stage.live }

// scratchSlots are the memory into which a live source reads the frames that it has no slot for. Each
// is a ring of one, made when first needed, so there are as many as the source has had open at once.
type scratchSlots struct {
	mu     sync.Mutex
	free   []*outputRing
	closed bool
}

func (r *outputRing) takeScratch() (*outputRing, error) {
	s := &r.scratch
	s.mu.Lock()
	defer s.mu.Unlock()
	if n := len(s.free); n > 0 {
		slot := s.free[n-1]
		s.free = s.free[:n-1]
		return slot, nil
	}
	ring, err := gpuring.New(r.request.memory, 1, r.Layout().SlotSize)
	if err != nil {
		return nil, fmt.Errorf("make room for a frame that has no slot: %w", err)
	}
	return newOutputRing(ring, r.request), nil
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
	s.free, s.closed = nil, true
}

// claimScratch waits only for the source's own GPU work on the memory.
func (o *Output) claimScratch(ctx context.Context) (Draft, error) {
	slot, err := o.ring.takeScratch()
	if err != nil {
		return Draft{}, err
	}
	claim, err := slot.Claim(ctx)
	if err != nil {
		o.ring.scratch.put(slot)
		return Draft{}, err
	}
	return o.draft(slot, claim), nil
}

// sendLive drops a draft that is scratch memory, and reports whether it did. A discontinuity that the
// frame was to announce passes to the next one.
func (d Draft) sendLive(h *header) (dropped bool) {
	o := d.output
	if d.ring == o.ring {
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
