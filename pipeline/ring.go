package pipeline

import (
	"fmt"
	"sync/atomic"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/gpuring"
)

// An outputRing is a ring with the headers of its slots. It may serve several formats in turn. It is
// reference-counted: each binding holds a reference, and so does a port that keeps the ring for reuse.
type outputRing struct {
	*gpuring.Ring
	headers []header
	owner   *port // nil for scratch memory
	users   atomic.Int32
	request *ringRequest // nil if the stage supplied the ring
	scratch scratchSlots
	lossy   lossyReaders
	leaked  atomic.Int32 // the open drafts that have been reported

	// sideDataSize is fixed, like the size of the slots, because a stream's consumers allocate memory for it.
	sideDataSize int
}

// A ringRequest is what a stage asked for when the pipeline made its ring.
type ringRequest struct {
	memory gpu.Memory
	slots  int
}

func newOutputRing(ring *gpuring.Ring, request *ringRequest, sideDataSize int) *outputRing {
	r := &outputRing{Ring: ring, headers: make([]header, ring.Layout().Slots), request: request, sideDataSize: sideDataSize}
	for i := range r.headers {
		r.headers[i].ring = r
	}
	r.users.Store(1)
	return r
}

func (r *outputRing) retain() *outputRing {
	r.users.Add(1)
	return r
}

func (r *outputRing) release() {
	if r != nil && r.users.Add(-1) == 0 {
		r.Close()
		r.scratch.close()
	}
}

// readable returns how many slots the later stages can count on. The rest may be full of workers' results that wait
// for their turn.
func (r *outputRing) readable() int { return len(r.headers) - r.owner.stage.spareSlots() }

func (r *outputRing) checkFit(f Format) error {
	if holds := r.Layout().SlotSize; holds < f.Size {
		return fmt.Errorf("the ring's slots hold %d bytes, but the format needs %d: make an output with larger slots", holds, f.Size)
	}
	if need := f.SideDataSize(); r.sideDataSize < need {
		return fmt.Errorf("the ring has room for %d bytes of metadata and items, but the format needs %d: make a new output", r.sideDataSize, need)
	}
	return nil
}

// ringFor returns the ring for a new output, which the caller must release: the one in the config,
// the port's previous one if it suits, or a new one.
func (p *port) ringFor(c OutputConfig) (*outputRing, error) {
	f, request, kept := c.Format, ringRequest{c.Memory, c.Slots}, p.kept.Swap(nil)
	if c.Ring == nil && kept != nil && *kept.request == request && c.SideDataSize <= kept.sideDataSize && kept.checkFit(f) == nil {
		p.keep(kept.retain())
		return kept, nil
	}
	kept.release()
	sideDataSize := max(min(c.SideDataSize, MaxSideData), f.SideDataSize())
	if c.Ring != nil {
		supplied := newOutputRing(c.Ring, nil, sideDataSize)
		supplied.owner = p
		if err := supplied.checkFit(f); err != nil {
			supplied.release()
			return nil, err
		}
		return supplied, nil
	}
	layout, err := gpuring.NewLayout(c.Slots, f.Size)
	if err != nil {
		return nil, err
	}
	if c.Slots == 0 { // frames may be tiny and their side data large
		bySideData, _ := gpuring.NewLayout(0, sideDataSize) // any size up to MaxSideData is valid
		layout.Slots = min(layout.Slots, bySideData.Slots)
	}
	ring, err := gpuring.New(c.Memory, min(layout.Slots+p.stage.spareSlots(), gpuring.MaxSlots), f.Size)
	if err != nil {
		return nil, err
	}
	made := newOutputRing(ring, &request, sideDataSize)
	made.owner = p
	p.keep(made.retain())
	return made, nil
}

// keep takes over a reference to the ring that the port's next output may reuse. It may be nil.
func (p *port) keep(r *outputRing) { p.kept.Swap(r).release() }
