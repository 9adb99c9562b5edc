package stream

import (
	"time"

	"github.com/penstock-go/penstock/internal/flow"
)

// This file decides when a consumer posts a credit, on a link that has a mailbox.

// spacedBatches is the least time between arrivals at which a credit for each costs less than creditLoop's timer for them all.
const spacedBatches = time.Millisecond

func (s *subscription) setPosting(c *consumerConn) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.posting = c
}

// creditIfDue is wakeIfDue for the hot path. It posts a credit itself, if the link has a mailbox, so that no goroutine is woken.
// It leaves a new summary to creditLoop, as that takes the pipeline's locks. The caller holds the lock.
func (s *subscription) creditIfDue(now time.Duration) {
	if s.postsAtOnce() {
		s.flow.Hurry()
	}
	if c := s.posting; c != nil && now-s.summarized < flow.Heartbeat {
		if err := c.grant(now); err != nil {
			c.fail(err)
			return
		}
		c.post(now)
	}
	s.wakeIfDue()
}

// postsAtOnce reports whether each change should be posted as it happens. A lossy camera's credits then wake no goroutine at
// either end. A lossless consumer's would wake the producer, so they wait for more. The caller holds the lock.
func (s *subscription) postsAtOnce() bool {
	return s.spaced && s.policy != flow.Lossless && s.posting != nil && !s.posting.poster.Awaited()
}

// gathering reports whether to post a credit after each batch. The producer then releases its frames while they are still in
// its cache, and never pauses for long to do so. The caller holds the lock.
func (s *subscription) gathering() bool { return s.posting != nil && s.posting.poster.Gathering() }

// noteBatch is called when frames have arrived, before they are sent on. The caller holds the lock.
func (s *subscription) noteBatch(now time.Duration) {
	s.spaced, s.lastBatch = now-s.lastBatch >= spacedBatches, now
	if !s.postsAtOnce() && !s.gathering() { // otherwise claimDeferred follows soon, and one credit will do
		s.creditIfDue(now)
	}
}
