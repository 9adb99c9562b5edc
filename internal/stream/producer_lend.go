package stream

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/locallink"
	"github.com/penstock-go/penstock/pipeline"
)

// This file is the producer's side of a shared ring: see shared_ring.go.

const (
	// unmapTimeout is how long a consumer has to unmap the ring, after its link has closed with frames on loan. That is the
	// usual way for a process to end, and it saves replacing the ring.
	unmapTimeout = 250 * time.Millisecond
	unmapPoll    = 5 * time.Millisecond
	// maxRetired is how many retired rings consumers may keep alive. The current ring is then not lent, so it needs no replacing.
	maxRetired = 3
)

// Lends implements [pipeline.Lender].
func (p *Producer) Lends() bool { return p.config.allows(locallink.Kind) }

// checkLending reports why the consumer cannot borrow its ring's slots.
func (c *producerConn) checkLending() error {
	switch {
	case c.join.Link != link.Local:
		return fmt.Errorf("the %s link cannot share a ring", c.join.Link)
	case c.ring.shared == nil:
		return errors.New("the producer's frames are in memory that it cannot share, such as a device's own buffers or another process's ring")
	}
	if rings, oldest := c.session.retired.stillMapped(); rings >= maxRetired {
		return fmt.Errorf("consumers that went without releasing their frames still keep %d old rings of the producer's: end them, such as %s", rings, oldest)
	}
	if err := c.ring.shared.Reserve(); err != nil {
		return fmt.Errorf("the producer has no room to replace its ring, as it must if this consumer freezes: %w", err)
	}
	return nil
}

// settleLoans gets back the frames that the consumer still had when its link closed. If it may be reading them, the ring is
// retired first, so that their memory is never written again.
func (c *producerConn) settleLoans() {
	s := c.session
	lender, ok := c.sender.(link.Lender)
	if !ok {
		return
	}
	s.mu.Lock()
	frames := s.flow.Stranded(c.id)
	s.mu.Unlock()
	if frames > 0 && c.awaitRetirement(lender, frames) {
		s.retired.add(c, lender) // first, so that it counts before anyone can join the next ring
		c.ring.shared.Retire()
	} else {
		lender.Forget()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.flow.Reclaim(c.id)
}

// awaitRetirement returns false once the consumer has unmapped the ring, and true once the ring must and can be retired.
func (c *producerConn) awaitRetirement(lender link.Lender, frames int) bool {
	s := c.session
	for warned := false; !awaitUnmapped(s.ctx, lender); warned = true {
		if s.ctx.Err() != nil {
			return true
		}
		err := c.ring.shared.Prepare()
		if err == nil {
			return true
		} else if !warned {
			s.log.Warn("a consumer keeps slots of the shared ring until it ends, or until there is memory for a new ring",
				"consumer", c.consumer, "frames", frames, "reason", err.Error())
		}
	}
	return false
}

func awaitUnmapped(ctx context.Context, lender link.Lender) bool {
	for waited := time.Duration(0); lender.Mapped(); waited += unmapPoll {
		if waited >= unmapTimeout || ctx.Err() != nil {
			return false
		}
		time.Sleep(unmapPoll)
	}
	return true
}

// retiredRings follows the consumers for which a ring was retired. Their mappings keep its memory, which no budget counts.
type retiredRings struct {
	mu      sync.Mutex
	holders []ringHolder
}

type ringHolder struct {
	link.Lender
	ring     *pipeline.SharedRing // only to tell rings apart
	consumer string
}

// add takes over the lender. A ring that the producer has left already does not count: consumers may keep frames from before a
// change of format, as they may in rings of their own.
func (r *retiredRings) add(c *producerConn, lender link.Lender) {
	s := c.session
	s.mu.Lock()
	current := c.ring == s.ring && !s.ending && !s.closed
	s.mu.Unlock()
	if !current {
		lender.Forget()
		return
	}
	s.log.Warn("moving to a new ring: a consumer has gone, and may still be reading this one", "consumer", c.consumer)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.holders = append(r.holders, ringHolder{lender, c.ring.shared, c.consumer})
}

// stillMapped returns how many of the rings are mapped, and a consumer that has the oldest.
func (r *retiredRings) stillMapped() (rings int, oldest string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.holders = slices.DeleteFunc(r.holders, func(h ringHolder) bool {
		mapped := h.Mapped()
		if !mapped {
			h.Forget()
		}
		return !mapped
	})
	distinct := map[*pipeline.SharedRing]bool{}
	for _, h := range slices.Backward(r.holders) {
		distinct[h.ring], oldest = true, h.consumer
	}
	return len(distinct), oldest
}

// close is called when every connection has ended.
func (r *retiredRings) close() {
	for _, h := range r.holders {
		h.Forget()
	}
	r.holders = nil
}
