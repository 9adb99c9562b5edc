package pipeline

import (
	"slices"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/pipeline/tracing"
)

// Stale is the cause under which a frame is dropped for its age.
const Stale = "stale"

// Freshness keeps the frames of a live source from queueing behind a slow stage, however deep the rings are and
// whatever the frame rate is. A stage that has fallen behind drops an overdue frame as [Stale] if a newer one is
// waiting for it. So it always has a frame to work on, even if earlier stages take longer than the limit. If the format
// has [Format.KeyFrames], the newer one must be a key frame.
type Freshness struct {
	// Limit is how long after the source sent it that a frame, or one made from it, is overdue. 0 means never.
	Limit time.Duration
	// Keep is how many of the source's newest frames are never overdue.
	Keep int
}

// Overdue reports whether the frame is past its source's [Freshness]. It is for a stage that has a queue of its own,
// which should skip such a frame if it has a newer one.
func (f Frame) Overdue() bool {
	h := f.live()
	return h.freshness != nil && h.source.sentSince() >= uint64(h.freshness.Keep) &&
		tracing.Now()-h.origin.Sent > int64(h.freshness.Limit)
}

// MaxAge makes the stage drop, as [Stale], each frame that is older than the limit when its turn comes. Age counts
// from [Frame.Ingested], so it includes the time spent in other processes. At this stage, it replaces any [Freshness].
func (n *Node) MaxAge(limit time.Duration) *Node {
	if n.stage.source != nil {
		n.stage.pipeline.invalidate("%s has no input whose age to limit: call MaxAge on a later stage", n.stage.name)
	} else if limit <= 0 {
		n.stage.pipeline.invalidate("%s cannot have a maximum age of %v: it must be positive", n.stage.name, limit)
	}
	n.stage.maxAge = limit
	return n
}

// KeepAll says that late frames are better than none, as they are for a recorder. Neither this stage nor those before
// it, back to any lossy stage, then drop frames for their source's [Freshness].
func (e *Env) KeepAll() { e.stage.keepFromHere() }

func (s *stage) keepFromHere() {
	if !s.keepAll.Swap(true) && s.lossyQueue == 0 {
		for _, e := range s.edges {
			e.from.stage.keepFromHere()
		}
	}
}

// stale reports whether to drop the frame that the stage is about to handle.
func (s *stage) stale(f Frame) bool {
	return (s.maxAge > 0 || f.header.freshness != nil) && s.tooOld(f)
}

func (s *stage) tooOld(f Frame) bool {
	h := f.header
	if s.maxAge > 0 {
		return tracing.Now()-h.ingested > int64(s.maxAge)
	}
	if s.keepAll.Load() || s.inbox.loan.Load()&borrowed != 0 { // nothing is queued before an inline call
		return false
	}
	// A stage that gets through a burst quickly is not behind, however old the frames are.
	now := time.Since(s.pipeline.started)
	if s.caughtUp {
		s.caughtUp, s.busySince = false, now
	}
	return now-s.busySince >= h.freshness.Limit/4 && f.Overdue() && s.newerIsWaiting(f)
}

// newerIsWaiting reports whether the stage could start on a newer frame of the same source at once.
func (s *stage) newerIsWaiting(f Frame) bool {
	newer := func(it item) bool {
		return it.control == nil && it.frame.via.edge == f.via.edge && !it.frame.header.dependent() &&
			it.frame.header.source.ledger == f.header.source.ledger && it.frame.header.source.index > f.header.source.index
	}
	if i := slices.IndexFunc(s.pending, newer); i >= 0 {
		return s.pending[i].frame.lease.Ready().Done()
	}
	ready, found := s.inbox.find(f.via.edge.lane, newer)
	return found && ready.Done()
}

// find returns the ready event of the first frame that matches, in a lane if that is not nil.
func (b *inbox) find(l *lane, match func(item) bool) (ready gpu.Event, found bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for i := 0; l != nil && i < l.queue.Len(); i++ {
		if it := l.queue.At(i); match(*it) {
			return it.frame.lease.Ready(), true
		}
	}
	if i := slices.IndexFunc(b.items, match); i >= 0 {
		return b.items[i].frame.lease.Ready(), true
	}
	return ready, false
}

// slowOnGPU is the time for a frame above which a ring's worth of GPU work could take longer than a frame stays fresh.
const slowOnGPU = 200 * time.Microsecond

// limitGPUQueue waits for the GPU work of the call before this one. Work that has been enqueued cannot be dropped, so
// a slow stage must leave its backlog in the inbox. Two calls in flight keep the GPU busy.
func (e *Env) limitGPUQueue(stream *gpu.Stream) {
	previous := e.lastCall
	e.lastCall = stream.Record()
	_ = previous.Wait(e.background) // the stages that read the result report any failure
}
