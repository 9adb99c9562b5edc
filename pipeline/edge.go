package pipeline

import (
	"sync"
	"sync/atomic"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/gpuring"
)

// Lossy makes the stage drop frames instead of slowing the stages before it, which suits a preview beside a recorder.
// At most queue frames wait at each of its inputs, and the oldest is dropped as "branch_full" to make room. If the format
// has [Format.KeyFrames], only a key frame makes room, and any other is itself dropped.
//
// The lossy stages that read one ring together hold at most half of its slots, counting the frames that they retain or
// pass through, but each may hold one. The stage before does not wait for a lossy stage to open, and [Output.Flush]
// does not wait for it.
func (n *Node) Lossy(queue int) *Node {
	if n.stage.source != nil {
		n.stage.pipeline.invalidate("%s has no input to drop frames from: call Lossy on a later stage, or use Live", n.stage.name)
	} else if queue < 1 || queue > gpuring.MaxSlots {
		n.stage.pipeline.invalidate("%s cannot queue %d frames: the range is 1 to %d", n.stage.name, queue, gpuring.MaxSlots)
	}
	n.stage.lossyQueue, n.stage.inbox.oneByOne = queue, true
	return n
}

// An edge connects a port to one input of a stage.
type edge struct {
	from  *port
	to    *stage
	input int
	// counts says that a source's frames count as delivered, and OutputConfig.OnTake is called, on this edge.
	counts bool
	lane   *lane // nil unless it comes from a feed

	vias     vias          // for the frames that have passed no lossy edge
	retained *atomic.Int32 // see slots_held.go; the edges from a set's feeds share one
	skipped  atomic.Uint32 // see LostLater

	// These belong to whoever runs the stage.
	chain  chain
	onTake func(Frame) // see bind
	queues bool        // its sender may not call the stage inline

	lostSoFar Losses // under mu: see Draft.InheritHeader

	// The rest is for a lossy edge.
	queued int          // frames in the inbox, under its lock
	held   atomic.Int32 // slots that this edge's frames occupy
	mu     sync.Mutex
	free   []*hold
}

// A via says how a frame's handle reached a stage. These facts share one pointer, because the compiler keeps a Frame in
// registers only if it has at most four words.
type via struct {
	edge *edge
	hold *hold // nil unless the frame has passed a lossy edge
	pair *vias
}

// vias holds the via of a handler's handles, and that of the handles which count in edge.retained.
type vias struct {
	given, retained via
	next            atomic.Pointer[vias] // of the same hold
}

func (v *vias) init(e *edge, h *hold) *vias {
	v.given, v.retained = via{e, h, v}, via{e, h, v}
	return v
}

func newEdge(from *port, to *stage) *edge {
	e := &edge{from: from, to: to, input: len(to.edges), retained: new(atomic.Int32)}
	e.vias.init(e, nil)
	return e
}

func (e *edge) lossy() bool { return e.to.lossyQueue > 0 }

// bind notes what the stage needs for each frame of a new format.
func (e *edge) bind(b *binding) {
	from := e.sender()
	e.queues = from.alwaysQueue.Load() || from.stage.workers > 1 // workers send under their pool's lock
	if e.onTake = nil; e.counts {
		e.onTake = b.onTake
	}
}

// put takes over the handle.
func (e *edge) put(f Frame) {
	if e.to.dormant() {
		e.to.node.port.emit(f)
		return
	}
	var held *hold
	if f.via != nil {
		held = f.via.hold
	}
	if !e.lossy() {
		if f.via = &e.vias.given; held != nil {
			f.via = held.via(e)
		}
		e.deliver(f)
		return
	}
	f.via = e.newHold(held).via(e)
	if dropped, ok := e.to.inbox.putLossy(f, e.to.lossyQueue, int(e.held.Add(1)) > f.header.ring.lossyShare()); ok {
		e.skip(dropped, causeBranchFull)
	}
}

// deliver gives the stage a frame that it does not drop for lack of time.
func (e *edge) deliver(f Frame) {
	if !e.to.inbox.onOffer() || !e.callInline(f) {
		e.enqueue(f, nil)
	}
}

func (e *edge) enqueue(f Frame, c *control) {
	if e.lane != nil {
		e.to.inbox.putInLane(e.lane, f, c)
	} else {
		e.to.inbox.put(f, c)
	}
}

// skip drops a frame that the stage has no time for.
func (e *edge) skip(f Frame, cause string) {
	e.skipped.Add(1)
	e.to.dropUnhandled(f, cause)
}

// skippedUnrecorded counts the frames that were skipped here and at the passthroughs just before. The header of a frame
// that comes by this edge cannot have those, because it is read-only, and other branches share it.
func (e *edge) skippedUnrecorded() (n uint32) {
	for ; e != nil; e = e.from.passes.Load() {
		n += e.skipped.Load()
	}
	return n
}

// skippedSoFar counts the frames that were skipped at this stage and those before it, back to a source or a join.
func (s *stage) skippedSoFar() (n uint32) {
	for ; len(s.edges) == 1; s = s.edges[0].from.stage {
		n += s.edges[0].skipped.Load()
	}
	return n
}

func (e *edge) putControl(c *control) {
	from := Frame{via: &e.vias.given}
	switch {
	case e.to.dormant() && e.bypass(c):
	case !e.lossy() || c.kind == controlEnd:
		if c.signal != nil {
			c.signal.awaited.Add(1)
		}
		if c.kind != controlFlush || !e.to.flushInline(c) {
			e.enqueue(from, c)
		}
	case c.kind == controlOpen:
		for _, unused := range e.to.inbox.putLossyFormat(from, &control{kind: controlOpen, binding: c.binding}) {
			unused.release()
		}
	}
}

// describe returns what the edge's stage is told about its input. The binding is nil for an optional input that is absent.
func (e *edge) describe(b *binding) Input {
	if b == nil {
		return Input{From: e.sender().label(), Absent: true}
	}
	in := b.Input
	if in.Set {
		return in
	}
	if in.Slots = min(in.Slots, b.ring.readable()); e.lossy() {
		in.Slots, in.Live = min(in.Slots, b.ring.lossyShare()), true
	}
	return in
}

// A hold counts the handles on one slot that have come from one lossy edge, in whichever later stage they now are.
type hold struct {
	edge    *edge
	parent  *hold // that of an earlier lossy edge which the frame has passed through
	refs    atomic.Int32
	onEvent func(error) // h.unref, bound once
	vias    vias        // the head of a list, with an entry for each edge that its frames have passed
}

// newHold takes over a reference to the parent.
func (e *edge) newHold(parent *hold) (h *hold) {
	e.mu.Lock()
	if n := len(e.free); n > 0 {
		h, e.free = e.free[n-1], e.free[:n-1]
	}
	e.mu.Unlock()
	if h == nil {
		h = &hold{edge: e}
		h.vias.init(e, h)
		h.onEvent = func(error) { h.unref() }
	}
	h.parent = parent
	h.refs.Store(1)
	return h
}

func (h *hold) via(e *edge) *via {
	v := &h.vias
	for ; v.given.edge != e; v = v.next.Load() {
		if v.next.Load() == nil {
			v.next.CompareAndSwap(nil, new(vias).init(e, h))
		}
	}
	return &v.given
}

// release follows the slot, which stays in use until the stream's work so far has finished.
func (h *hold) release(after *gpu.Stream) {
	if after != nil {
		after.Record().Notify(h.onEvent)
	} else {
		h.unref()
	}
}

func (h *hold) unref() {
	for h != nil && h.refs.Add(-1) == 0 {
		e, parent := h.edge, h.parent
		e.held.Add(-1)
		e.mu.Lock()
		e.free = append(e.free, h)
		e.mu.Unlock()
		h = parent
	}
}

// lossyReaders is the set of lossy edges that read a ring, directly or through passthroughs.
type lossyReaders struct {
	edges sync.Map
	count atomic.Int32
}

// addLossy counts all of a port's lossy edges before any of their stages opens and is told its share.
func (r *outputRing) addLossy(p *port) {
	for _, e := range p.edges {
		if !e.lossy() {
			continue
		}
		if _, known := r.lossy.edges.LoadOrStore(e, nil); !known {
			r.lossy.count.Add(1)
		}
	}
}

// lossyShare returns how many slots each lossy edge may hold.
func (r *outputRing) lossyShare() int {
	return max(r.readable()/2/max(int(r.lossy.count.Load()), 1), 1)
}
