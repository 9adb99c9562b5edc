package stream

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/locallink"
)

// This file is the producer's side of a shared ring: see shared_ring.go.

const (
	// unmapTimeout is how long a consumer has to unmap the ring, after its link has closed with frames on loan. That is the
	// usual way for a process to end, and it saves replacing the ring.
	unmapTimeout = 250 * time.Millisecond
	unmapPoll    = 5 * time.Millisecond
)

// Lends implements [pipeline.Lender].
func (p *Producer) Lends() bool { return p.config.allows(locallink.Kind) }

// checkLending reports why a consumer cannot borrow the ring's slots.
func (r *sourceRing) checkLending(kind string) error {
	switch {
	case kind != link.Local:
		return fmt.Errorf("the %s link cannot share a ring", kind)
	case r.shared == nil:
		return errors.New("the producer's frames are in memory that it cannot share, such as a device's own buffers or another process's ring")
	}
	if err := r.shared.Reserve(); err != nil {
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
	defer lender.Forget()
	s.mu.Lock()
	frames := s.flow.Stranded(c.id)
	s.mu.Unlock()
	if frames == 0 {
		return
	}
	for warned := false; !awaitUnmapped(s.ctx, lender); warned = true {
		if s.ctx.Err() == nil {
			if err := c.ring.shared.Prepare(); err != nil {
				if !warned {
					s.log.Warn("a consumer keeps slots of the shared ring until it ends, or until there is memory for a new ring", "consumer", c.consumer, "frames", frames, "reason", err.Error())
				}
				continue
			}
			s.noteRetiring(c, frames)
		}
		c.ring.shared.Retire()
		break
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.flow.Reclaim(c.id)
}

func (s *producerSession) noteRetiring(c *producerConn, frames int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if c.ring == s.ring && !s.ending {
		s.log.Warn("moving to a new ring: a consumer has gone, and may still be reading this one", "consumer", c.consumer, "frames", frames)
	}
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
