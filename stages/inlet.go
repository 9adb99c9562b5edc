package stages

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/locallink"
	"github.com/penstock-go/penstock/internal/size"
	"github.com/penstock-go/penstock/pipeline"
)

// An inlet is a subscription's ring. It claims each slot as it comes free, lends it to the protocol,
// and sends it into the pipeline when a frame has landed in it.
type inlet struct {
	link.Ring
	sub     *subscription
	output  *pipeline.Output
	stop    context.CancelFunc
	workers sync.WaitGroup
	newest  chan struct{} // under the latest policy: a frame is waiting

	// Under the lock. A slot's journey is also used by the stage that takes its frame.
	slots      []inletSlot
	claimed    int
	waiting    int // the slot that the latest policy holds back, or -1
	summarized time.Duration
}

type inletSlot struct {
	draft      pipeline.Draft
	claimed    bool
	descriptor flow.Descriptor
	journey    journey
}

// openRing allocates a ring, opens the stages after it, and starts to claim its slots.
func (s *subscription) openRing() error {
	layout, err := gpuring.NewLayout(s.settings.slots, s.offer.Format.Size)
	if err != nil {
		return err
	}
	var buffer *gpu.Buffer
	if near, _ := s.reaches(locallink.Kind); near {
		buffer, _ = s.memory.AllocShared(link.RingBytes(layout)) // without it, the local link says so
	}
	if buffer == nil {
		if buffer, err = s.memory.Alloc(link.RingBytes(layout)); err != nil {
			return fmt.Errorf("a ring of %d slots of %s does not fit, so use fewer slots: %w", layout.Slots, size.String(layout.SlotSize), err)
		}
	}
	ring, err := gpuring.Wrap(buffer, layout, func() { _ = buffer.Free() })
	if err != nil {
		_ = buffer.Free()
		return err
	}
	in := &inlet{
		Ring: link.Ring{Buffer: buffer, Layout: layout}, sub: s,
		slots: make([]inletSlot, layout.Slots), waiting: -1, newest: make(chan struct{}, 1),
	}
	s.monitor.stage.Taken = in.taken
	in.output, err = s.env.NewOutput(pipeline.OutputConfig{Format: s.offer.Format, Ring: ring, Live: s.offer.Live})
	if err != nil {
		return err
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	if s.flow == nil {
		s.flow, s.current = flow.NewConsumer(s.policy, layout.Slots, s.offer.Slots), s
	}
	s.ring, s.tainted = in, false
	in.claimRest(s.now())
	var ctx context.Context
	ctx, in.stop = context.WithCancel(s.env.Context())
	in.workers.Go(func() { in.claimFreed(ctx) })
	if s.policy == flow.Latest {
		in.workers.Go(func() { in.handOnNewest(ctx) })
	}
	return nil
}

// closeRing gives the ring up for good. Its link is closed. The frames in it stay as they are.
func (s *subscription) closeRing() {
	in := s.ring
	in.stop()
	in.workers.Wait()
	s.mu.Lock()
	defer s.mu.Unlock()
	_ = in.sendWaiting() // it fails only if the stages after it have
	s.flow.Retire()
	s.released.freed(s.now(), &journey{})
	for i := range in.slots {
		if slot := &in.slots[i]; slot.claimed {
			slot.claimed = false
			slot.draft.Discard()
		}
	}
}

// wanted reports whether another slot could be filled without passing the limit on frames.
func (in *inlet) wanted() bool {
	limit := in.sub.settings.limit
	return limit == 0 || in.sub.delivered+uint64(in.claimed) < limit
}

func (in *inlet) lend(now time.Duration, d pipeline.Draft) {
	index := d.Slot()
	in.slots[index].draft, in.slots[index].claimed = d, true
	in.claimed++
	in.sub.released.freed(now, &in.slots[index].journey)
	in.sub.flow.Free(now, index)
}

func (in *inlet) claimRest(now time.Duration) {
	for in.wanted() {
		d, ok := in.output.TryClaim()
		if !ok {
			return
		}
		in.lend(now, d)
	}
}

func (in *inlet) claimFreed(ctx context.Context) {
	s := in.sub
	s.mu.Lock()
	for in.wanted() {
		s.mu.Unlock()
		d, err := in.output.Claim(ctx)
		if err != nil {
			if ctx.Err() == nil {
				s.env.Go(func(context.Context) error { return err }) // the GPU has failed
			}
			return
		}
		now := s.now()
		s.mu.Lock()
		in.lend(now, d)
		in.claimRest(now)
		s.rouse()
	}
	s.mu.Unlock()
}

// arrived takes a frame that the protocol has accepted. The caller holds the lock.
func (in *inlet) arrived(now time.Duration, at time.Time, t *link.Transfer) error {
	s, slot := in.sub, &in.slots[t.Slot]
	slot.descriptor = t.Descriptor
	slot.journey.arrive(s, &slot.descriptor, at.UnixNano(), t.Landed)
	if s.policy != flow.Latest {
		return in.send(slot)
	}
	if in.waiting >= 0 {
		old := &in.slots[in.waiting]
		old.journey.supersede(s, &old.descriptor, at.UnixNano())
		s.superseded++
		s.flow.Summary.Superseded++
		s.flow.Free(now, in.waiting)
	}
	in.waiting = t.Slot
	kick(in.newest)
	return nil
}

func (in *inlet) send(slot *inletSlot) error {
	s, draft, d := in.sub, slot.draft, &slot.descriptor
	draft.SetSequence(d.Sequence)
	draft.SetCaptured(time.Unix(0, d.Captured))
	if d.Flags != 0 {
		draft.SetFlags(pipeline.Flags(d.Flags))
	}
	if d.MetadataLen > 0 {
		_ = draft.SetMetadata(d.Metadata[:d.MetadataLen]) // the link has bounded it
	}
	slot.journey.stamp(s, d, s.monitor.stage.Slot(draft.Slot()))
	slot.claimed = false
	if in.claimed--; in.claimed == 0 {
		s.released.starvedSince = s.now()
	}
	s.flow.Summary.Bytes += uint64(d.Length)
	if s.delivered++; s.delivered == s.settings.limit {
		s.flow.Leave()
	}
	return draft.Send(int(d.Length))
}

func (in *inlet) sendWaiting() error {
	if in.waiting < 0 {
		return nil
	}
	slot := &in.slots[in.waiting]
	in.waiting = -1
	return in.send(slot)
}

// handOnNewest gives the pipeline the waiting frame whenever it has finished with the last.
func (in *inlet) handOnNewest(ctx context.Context) {
	for {
		select {
		case <-in.newest:
		case <-ctx.Done():
			return
		}
		in.sub.mu.Lock()
		err := in.sendWaiting()
		in.sub.rouse()
		in.sub.mu.Unlock()
		if err != nil || in.output.Flush(ctx) != nil {
			return
		}
	}
}

// flush hands on the last frame, and gives the pipeline until ctx ends to take it up.
func (in *inlet) flush(ctx context.Context) {
	in.stop()
	in.workers.Wait()
	in.sub.mu.Lock()
	_ = in.sendWaiting() // it fails only if the stages after it have
	in.sub.mu.Unlock()
	_ = in.output.Flush(ctx)
}
