package pipeline

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/penstock-go/penstock/gpuring"
)

// ErrSlotsHeld is wrapped by the error of a stage that holds every slot of a ring, so that no frame could ever come.
var ErrSlotsHeld = errors.New("every slot is held")

// heldPatience is how long a stage may sit on all the slots. It could have a goroutine that is about to release one.
const heldPatience = 5 * time.Second

// ReleasesLater says that the frames which the stage retains are released by something other than its next frame, such
// as a timer or another program, and that this may take any time. Otherwise a stage fails with [ErrSlotsHeld] when it
// has been idle for five seconds with every slot of an input retained. Call it while the stage opens.
func (e *Env) ReleasesLater() { e.stage.releasesLater.Store(true) }

// retained returns how many handles the stage has retained, or 0 if it releases later.
func (s *stage) retained() (n int) {
	for _, e := range s.edges {
		n += int(e.retained.Load())
	}
	return n
}

// checkHeld is called for each half of heldPatience that the stage is idle with frames retained.
func (s *stage) checkHeld() {
	i := slices.IndexFunc(s.edges, s.starves)
	wasStarved := s.starved
	if s.starved = i >= 0; !s.starved || !wasStarved {
		return
	}
	e, ring := s.edges[i], s.inputs[i].ring
	err := fmt.Errorf("%w: it has retained %d frames of %s, which has %d slots for it, so no more can come: "+
		"release frames sooner, copy them, or give that stage more with Node.Slots (stages.Slots for a subscription)",
		ErrSlotsHeld, e.retained.Load(), e.from.label(), e.describe(s.inputs[i]).Slots)
	if len(s.envs) > 0 && s.envs[0].runningGoroutines.Load() > 0 { // one of them may yet release a frame
		if !s.warnedHeld {
			s.warnedHeld = true
			s.pipeline.logger.Warn(escapeControls(err.Error())+"; if a goroutine is going to release them, call Env.ReleasesLater", "stage", s.name)
		}
		return
	}
	s.report(s.ctx, err)
	s.closeForGood(err)
	if !e.lossy() && ring.allRetained() { // it released none as it closed, so end the wait of the ring's owner
		s.pipeline.mu.Lock()
		s.pipeline.failBranch(&s.pipeline.root, &StageError{s.name, err})
		s.pipeline.mu.Unlock()
		ring.Close()
	}
}

// starves reports whether this stage is the reason that no frame can come by an edge, and nothing is going to change that.
func (s *stage) starves(e *edge) bool {
	mine := int(e.retained.Load())
	if mine == 0 || s.pool.busy() || slices.Contains(s.ended, e.input) {
		return false
	}
	ring := s.inputs[e.input].ring
	for _, other := range s.edges { // a frame from an independent source may make a join release some
		independent := func(n *Node) bool { return n != e.from.stage.node && !slices.Contains(e.from.stage.upstream, n) }
		if from := other.from.stage; !slices.Contains(s.ended, other.input) &&
			(from.source != nil && independent(from.node) || slices.ContainsFunc(from.sources, independent)) {
			return false
		}
	}
	if e.lossy() {
		return min(mine, int(e.held.Load())) >= ring.lossyShare()
	}
	for _, other := range s.pipeline.stages { // if several stages hold the slots between them, blame the one with most
		if n := other.retained(); other != s && n > 0 && (!other.inbox.asleep() || n > mine && 2*mine < len(ring.headers)) {
			return false
		}
	}
	return ring.allRetained()
}

func (r *outputRing) allRetained() bool {
	for i := range r.headers {
		if r.headers[i].retained.Load() == 0 {
			return false
		}
	}
	return true
}

// claimWatched waits for a slot, but fails if the stage's own unsent drafts are all that it could be waiting for.
// A source is left alone, because it may lend every slot to a device that is idle.
func (o *Output) claimWatched(ctx context.Context) (gpuring.Claim, error) {
	if s := o.env.stage; s.source == nil && !s.releasesLater.Load() && o.ring.AllClaimed() {
		patient, cancel := context.WithTimeout(ctx, heldPatience)
		defer cancel()
		if claim, err := o.ring.Claim(patient); err == nil || ctx.Err() != nil || patient.Err() == nil {
			return claim, err
		}
		if o.ring.AllClaimed() {
			return gpuring.Claim{}, fmt.Errorf("%w: it has claimed all %d slots of its ring, and sent none of them: "+
				"send or discard each draft, or add slots with Node.Slots", ErrSlotsHeld, len(o.ring.headers))
		}
	}
	return o.ring.Claim(ctx)
}

// countLeaks counts the drafts that are still open when their output has closed. They are not taken back, because a
// device may still be writing to them.
func (s *stage) countLeaks(r *outputRing) {
	claimed := int32(r.Claimed())
	if n := claimed - r.leaked.Swap(claimed); n > 0 {
		s.leaked.Add(n)
		if s.stopping.Err() == nil {
			s.pipeline.logger.Warn("a stage has left drafts open, so its ring cannot be freed: send or discard each one", "stage", s.name, "drafts", n)
		}
	}
}
