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
	e, in := s.edges[i], s.inputs[i]
	for fromFeed := range s.lanes { // any one will do, as they are all stuck
		e, in = fromFeed, fromFeed.lane.binding
	}
	ring := in.ring
	err := fmt.Errorf("%w: it has retained %d frames of %s, which has %d slots for it, so no more can come: "+
		"release frames sooner, copy them, or give that stage more with Node.Slots (stages.Slots for a subscription)",
		ErrSlotsHeld, e.retained.Load(), e.sender().label(), e.describe(in).Slots)
	if slices.ContainsFunc(s.pipeline.stages, func(other *stage) bool { return other.goroutines.Load() > 0 && s.dependsOn(other, ring) }) {
		s.warnHeld(err)
		return
	}
	s.report(s.ctx, err)
	s.closeForGood(err)
	if !e.lossy() && ring.stuck() { // it released none as it closed, so end the wait of the ring's owner
		s.pipeline.mu.Lock()
		s.pipeline.failBranch(&s.pipeline.root, &StageError{s.name, err})
		s.pipeline.mu.Unlock()
		ring.Close()
		for fromFeed := range s.lanes {
			fromFeed.lane.binding.ring.Close()
		}
	}
}

// warnHeld replaces the failure if a goroutine from Env.Go may yet free a slot.
func (s *stage) warnHeld(err error) {
	if !s.warnedHeld.Swap(true) {
		s.pipeline.logger.Warn(escapeControls(err.Error())+"; if a goroutine is going to free them, call Env.ReleasesLater", "stage", s.name)
	}
}

// dependsOn reports whether the other stage could end this one's wait for the ring, by a release or by sending it a frame.
func (s *stage) dependsOn(other *stage, r *outputRing) bool {
	return other == s || other.sharesHold(r) || other.leadsTo(s) && !other.leadsTo(r.owner.stage)
}

func (s *stage) leadsTo(later *stage) bool {
	return s == later || slices.Contains(later.upstream, s.node)
}

// sharesHold reports whether the stage may have retained some of the ring's frames.
func (s *stage) sharesHold(r *outputRing) bool {
	return s != r.owner.stage && r.owner.stage.leadsTo(s) && s.retained() > 0
}

func (s *stage) working() bool { return s.calls.Load() > 0 || !s.inbox.asleep() }

// starves reports whether this stage is the reason that no frame can come by an edge, and nothing is going to change that.
func (s *stage) starves(e *edge) bool {
	mine := int(e.retained.Load())
	if mine == 0 || s.calls.Load() > 0 || slices.Contains(s.ended, e.input) {
		return false
	}
	if s.lanes != nil {
		return s.starvesEveryFeed()
	}
	ring := s.inputs[e.input].ring
	mayBring := func(in *edge) bool { return in.mayBring(ring) }
	for _, in := range s.edges { // any frame may make the stage release some
		if (in != e || !e.lossy()) && !slices.Contains(s.ended, in.input) && mayBring(in) {
			return false
		}
	}
	if e.lossy() {
		return min(mine, int(e.held.Load())) >= ring.lossyShare()
	}
	for _, other := range s.pipeline.stages { // if several stages hold the slots between them, blame the one with most
		if other != s && other.sharesHold(ring) &&
			(other.working() || slices.ContainsFunc(other.edges, mayBring) || other.retained() > mine && 2*mine < ring.readable()) {
			return false
		}
	}
	return ring.stuck()
}

func (s *stage) starvesEveryFeed() bool {
	for e := range s.lanes {
		if !e.lane.binding.ring.stuck() {
			return false
		}
	}
	return len(s.lanes) > 0
}

// mayBring reports whether a frame could still come by the edge although the ring has no free slot.
func (e *edge) mayBring(r *outputRing) bool {
	switch from := e.from.stage; {
	case e.from == r.owner:
		return false
	case from.source != nil:
		return !from.leadsTo(r.owner.stage) || from.timer.waiting.Load() == 0
	default:
		return from.working() || from.releasesLater.Load() || slices.ContainsFunc(from.edges, func(in *edge) bool { return in.mayBring(r) })
	}
}

// stuck reports whether retained frames leave the ring's owner no slot for its next frame.
func (r *outputRing) stuck() bool {
	retained := 0
	for i := range r.headers {
		if r.headers[i].retained.Load() > 0 {
			retained++
		}
	}
	return retained == len(r.headers) || retained >= r.readable() && r.owner.stage.timer.waiting.Load() > 0
}

// claimWatched waits for a slot, but fails if the stage's own unsent drafts are all that it could be waiting for.
// A source is left alone, because it may lend every slot to a device that is idle.
func (o *Output) claimWatched(ctx context.Context, ring *outputRing) (gpuring.Claim, error) {
	if s := o.env.stage; s.source == nil && !s.releasesLater.Load() && ring.AllClaimed() {
		patient, cancel := context.WithTimeout(ctx, heldPatience)
		defer cancel()
		if claim, err := ring.Claim(patient); err == nil || ctx.Err() != nil || patient.Err() == nil {
			return claim, err
		}
		if ring.AllClaimed() {
			err := fmt.Errorf("%w: it has claimed all %d slots of its ring, and sent none of them: "+
				"send or discard each draft, or add slots with Node.Slots", ErrSlotsHeld, len(ring.headers))
			if s.goroutines.Load() == 0 {
				return gpuring.Claim{}, err
			}
			s.warnHeld(err)
		}
	}
	return ring.Claim(ctx)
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
