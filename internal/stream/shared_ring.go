package stream

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/locallink"
	"github.com/penstock-go/penstock/internal/stagekit"
	"github.com/penstock-go/penstock/internal/stream/control"
)

// With Config.SharedRing, a consumer maps the producer's ring in place of allocating its own. Its receiveRing's slots are then
// tokens, each of which is placed on the producer's slot when a frame arrives. This file is the consumer's side,
// producer_lend.go the producer's, and flow/loans.go the protocol's.

// mapRing returns the producer's ring, if this consumer wants to and can share it. Otherwise it returns no ring, and
// notes the reason. An error is a request's, and says nothing about sharing.
func (s *consumerSession) mapRing(ctx context.Context, step flow.Step) (link.Ring, error) {
	c, sub := s.consumer, s.sub
	if !c.config.SharedRing {
		return link.Ring{}, nil
	}
	if sub.unshared = cmp.Or(sub.cannotShare, s.obstacleToSharing()); sub.unshared != "" {
		return link.Ring{}, nil
	}
	layout, err := gpuring.NewLayout(1, s.offer.SlotBytes)
	if err != nil {
		return link.Ring{}, err
	}
	j := &joiner{session: s, step: step, link: link.Local, ring: link.Ring{Layout: layout, SourceSlots: 1}}
	mapping, cancel := context.WithTimeoutCause(ctx, link.SetupTimeout, errSlowDial)
	defer cancel()
	ring, err := locallink.Kind.Map(mapping, s.offer.Links[link.Local], j.join, c.memory, layout.SlotSize)
	switch {
	case err == nil:
		return ring, nil
	case j.interrupted != nil || ctx.Err() != nil:
		return ring, cmp.Or(j.interrupted, err)
	case s.ringHasChanged(ctx, step):
	case (errors.Is(err, link.ErrRejected) || mapping.Err() != nil) && sub.slowMaps < maxSlowMaps: // an end was frozen
		sub.slowMaps++
	default:
		sub.unshared = control.Printable(err.Error(), 2048)
		return ring, nil
	}
	return ring, &control.Refusal{Code: control.Busy, Reason: err.Error()}
}

const maxSlowMaps = 3

// obstacleToSharing returns what the offer already shows, or "".
func (s *consumerSession) obstacleToSharing() string {
	c, offer := s.consumer, s.offer
	local, why := s.canTry(locallink.Kind)
	switch own := gpuOf(c.memory); {
	case !s.sub.clock.isOwn():
		return "the producer is on another host"
	case !local:
		return cmp.Or(why, "this consumer was told to use only "+c.config.Link)
	case stagekit.IsCompressed(&offer.Format) || offer.Format.KeyFrames:
		return "compressed video and streams with key frames are always copied"
	case own == offer.GPU:
		return ""
	case offer.GPU == "":
		return fmt.Sprintf("the producer's ring is in host memory, and this consumer wants its frames in %s", c.memory)
	}
	return fmt.Sprintf("the producer's ring is on %s, and this consumer wants its frames in %s memory", control.Printable(offer.GPU, 64), c.memory)
}

// stopSharing follows a failed dial. No other link can use the mapping, so the consumer starts again with a ring of its own.
func (s *consumerSession) stopSharing(ctx context.Context, why string) (flow.Step, error) {
	s.sub.cannotShare = cmp.Or(why, "the local link failed")
	s.machine.RingUnfenced()
	return s.failed(ctx, flow.TryAgain, errors.New(s.sub.cannotShare))
}

// tokens returns how many of the producer's frames the consumer may hold at once.
func (s *subscription) tokens(offer *control.Offer, mapped int) int {
	c, slots := s.consumer, min(max(offer.Slots, 1), mapped)
	n := flow.Tokens(s.policy, slots)
	if c.config.Slots > 0 {
		n = min(n, c.config.Slots)
	} else if c.config.Group != "" && !c.feed.whole() { // a slow member would otherwise come to hold the whole ring
		n = flow.Tokens(flow.Drop, slots)
	}
	return min(n, maxSideData/max(offer.SideDataBytes, 1))
}

// fullSharePatience is how long a lossy consumer may hold its share before it warns.
const fullSharePatience = 2 * time.Second

// noteFullShare returns how many frames the consumer holds, the first time that those keep it from getting more. Its stages
// cannot tell, as it still has free tokens. The caller holds the lock.
func (s *subscription) noteFullShare(now time.Duration) (held int) {
	if !s.warnedOfShare {
		held = s.flow.HoldsItsShare(now, fullSharePatience)
		s.warnedOfShare = held > 0
	}
	return held
}
