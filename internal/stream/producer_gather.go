package stream

import (
	"slices"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/link"
)

// This file lets the goroutine that offers a dense stream's frames also write them, in batches. It wakes no other, and the frames
// stay in its cache. If the source pauses, the link reports that, and writeLoop takes the rest: see link.Gatherer.

const (
	gatherFor   = 8 * time.Microsecond // how long a batch stays open
	gatherSlots = 64                   // a shallower ring, or a lossy consumer's share of it, could fill meanwhile
	gatherBytes = 256 << 10            // a larger batch would hold up the source, so it is left to writeLoop
)

// openBatches is the part of a producerSession that knows which connections are gathering frames.
type openBatches struct {
	// Under the session's lock.
	offeredAt time.Duration // when the frame came that is being offered; 0 outside Offer
	open      []openBatch   // oldest first

	closed []*producerConn // for writeBatches; only for the stage's calls
}

type openBatch struct {
	conn  *producerConn
	since time.Duration
}

// start opens a batch for a connection that the protocol has woken, and reports whether it could.
func (b *openBatches) start(c *producerConn) bool {
	ok := b.offeredAt != 0 && c.gatherer != nil && c.unsent == 0 && c.gatherer.CanGather()
	if ok {
		b.open = append(b.open, openBatch{c, b.offeredAt})
	}
	return ok
}

// closeDue is called at the end of each offer.
func (b *openBatches) closeDue() {
	for len(b.open) > 0 && b.offeredAt-b.open[0].since >= gatherFor {
		b.closed = append(b.closed, b.open[0].conn)
		b.open = slices.Delete(b.open, 0, 1)
	}
	b.offeredAt = 0
}

// abandon leaves a connection's open batch, if it has one, to writeLoop.
func (b *openBatches) abandon(c *producerConn) {
	if i := slices.IndexFunc(b.open, func(o openBatch) bool { return o.conn == c }); i >= 0 {
		b.open = slices.Delete(b.open, i, i+1)
		signal(c.wake)
	}
}

// writeClosed is called after each offer, without the lock.
func (b *openBatches) writeClosed() {
	for i, c := range b.closed {
		if done, err := c.writeBatch(); err != nil {
			c.Broken(err)
		} else if !done {
			signal(c.wake)
		}
		b.closed[i] = nil
	}
	b.closed = b.closed[:0]
}

// writeBatch writes the frames that have gathered, if that is quick. It reports false if it has left work to writeLoop.
func (c *producerConn) writeBatch() (done bool, err error) {
	if !c.writing.TryLock() {
		return false, nil
	}
	defer c.writing.Unlock()
	c.session.mu.Lock()
	c.take(maxBatch)
	c.take(0) // so that the protocol wakes the connection for the next frame
	c.session.mu.Unlock()
	if len(c.batch) >= maxBatch || len(c.formats) > 0 || !quickToWrite(c.batch) {
		return false, nil
	}
	return true, c.write(false)
}

func quickToWrite(batch []link.Transfer) bool {
	bytes := 0
	for i := range batch {
		t := &batch[i]
		bytes += int(t.Descriptor.Length + t.Descriptor.SideDataLength)
		if bytes > gatherBytes || t.Ready != (gpu.Event{}) && !t.Ready.Done() {
			return false
		}
	}
	return true
}
