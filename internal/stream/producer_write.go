package stream

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/pipeline"
)

// This file gives frames to a connection's link. The connection's goroutine does that in batches. But if the link is idle and
// eager, the goroutine that offers a frame writes it too, which saves a wake-up, and need not wait for the GPU to finish it.

const (
	maxBatch = 128 // transfers in one write
	// batchWithin is about what a wake-up takes. Frames that follow each other sooner cost less in batches.
	batchWithin = 20 * time.Microsecond
)

// A writer is the part of a producerConn that holds frames on their way to the link.
type writer struct {
	eager       link.EagerSender                          // nil unless the link is one; set before it starts
	addTransfer func(offeredFrame, int, *flow.Descriptor) // add, bound once
	unsent      int                                       // transfers that have been taken, but not reported as sent; under the session's lock

	writing sync.Mutex // held from take to write, and for the fields below; with the session's lock held, only try for it
	batch   []link.Transfer
	formats []*format // the new formats in the batch
	format  uint32    // the newest format that the consumer has, with those
}

// canOfferInline reports whether offering the frame would wait for nothing: neither for a consumer, nor for the GPU.
func (s *producerSession) canOfferInline(f pipeline.Frame, keyFrames bool) bool {
	ready := f.Ready()
	if ready == (gpu.Event{}) && !s.config.PauseWhenAlone {
		return true
	}
	s.mu.Lock()
	pauses := s.config.PauseWhenAlone && !s.flow.Subscribed()
	early := ready != (gpu.Event{}) && !keyFrames && s.canSendUnfinished(f.Data().Len())
	s.mu.Unlock()
	return !pauses && (early || succeeded(ready))
}

// succeeded reports whether the GPU work has ended well. Done is also true after a fault, which a queued frame's wait reports.
func succeeded(work gpu.Event) bool { return work.Done() && work.Wait(context.Background()) == nil }

// canSendUnfinished is called with the lock held.
func (s *producerSession) canSendUnfinished(n int) bool {
	s.collectCredits(false)
	if !s.flow.CanSendAtOnce() {
		return false
	}
	for _, c := range s.conns {
		if c.admitted && c.eager != nil && c.eager.Eager(n, true) {
			return true
		}
	}
	return false
}

// Wake implements flow.Host.
func (s *producerSession) Wake(id uint64) {
	c := s.conns[id]
	if s.fansOut(c) {
		return
	}
	if s.offering && c.eager != nil && c.unsent == 0 {
		s.woken = append(s.woken, c)
	} else if !s.batches.start(c) {
		signal(c.wake)
	}
}

// writeWoken writes to the connections that an offer has woken. The caller must not hold the lock.
func (s *producerSession) writeWoken() {
	for _, c := range s.woken {
		if done, err := c.writeEagerly(); err != nil {
			c.Broken(err)
		} else if !done {
			signal(c.wake)
		}
	}
	if len(s.woken) > 0 {
		clear(s.woken)
		s.woken = s.woken[:0]
	}
	s.batches.writeClosed()
}

// writeEagerly writes one frame, if that cannot block. It reports false if it has left work to writeLoop.
func (c *producerConn) writeEagerly() (done bool, err error) {
	if !c.writing.TryLock() {
		return false, nil
	}
	defer c.writing.Unlock()
	s := c.session
	s.mu.Lock()
	c.take(2)
	c.take(0) // so that the protocol wakes the connection for the next frame
	alone := c.unsent == 1 && len(c.batch) == 1 && len(c.formats) == 0
	s.mu.Unlock()
	if !alone {
		return false, nil
	}
	t := &c.batch[0]
	takesUnfinished := c.eager.Eager(t.Data.Len(), true)
	if !takesUnfinished && (!c.eager.Eager(t.Data.Len(), false) || !t.Ready.Done()) {
		return false, nil
	}
	return true, c.write(takesUnfinished)
}

// writeLoop writes the frames that the protocol has queued for this connection, until the connection ends.
func (c *producerConn) writeLoop() error {
	for {
		c.writing.Lock()
		c.session.mu.Lock()
		c.take(maxBatch)
		c.session.mu.Unlock()
		idle, err := len(c.batch) == 0, c.write(false)
		c.writing.Unlock()
		if err != nil {
			return err
		}
		if idle {
			select {
			case <-c.wake:
			case <-c.ctx.Done():
				return nil
			}
		}
	}
}

// take adds up to n transfers to the batch. The caller holds both locks.
func (c *producerConn) take(n int) { c.session.flow.Take(c.id, n, c.addTransfer) }

func (c *producerConn) add(f offeredFrame, slot int, d *flow.Descriptor) {
	if d.Format != c.format {
		c.format, c.formats = d.Format, append(c.formats, f.format)
	}
	c.batch = slices.Grow(c.batch, 1)[:len(c.batch)+1]
	t := &c.batch[len(c.batch)-1] // filled in place, as it is large
	t.Slot, t.Data, t.Ready, t.Descriptor, t.SideData, t.CopiedOut = slot, f.Data(), f.Ready(), *d, nil, nil
	if f.sideData != nil {
		t.SideData = *f.sideData
	}
	c.unsent++
}

// write gives the batch to the link. Unless the link takes them unfinished, it first waits for the GPU's work on the frames, and
// fails if that has.
func (c *producerConn) write(unfinished bool) error {
	batch, formats := c.batch, c.formats
	if len(batch) == 0 {
		return nil
	}
	c.batch, c.formats = batch[:0], formats[:0]
	for _, f := range formats {
		if err := c.inBand.SendFormat(c.ctx, f.number, f.encoded()); err != nil {
			return err
		}
	}
	clear(formats)
	now, bytes := time.Now().UnixNano(), 0
	for i := range batch {
		t := &batch[i]
		if !unfinished && t.Ready != (gpu.Event{}) {
			late := !t.Ready.Done()
			if err := t.Ready.Wait(c.ctx); err != nil {
				return err
			}
			if t.Ready = (gpu.Event{}); late {
				now = time.Now().UnixNano()
				t.Descriptor.Finished(now)
			}
		}
		bytes += int(t.Descriptor.Length)
		t.Descriptor.Posted = now
		if traced(&t.Descriptor) {
			c.tracePosted(t)
		}
	}
	if err := c.sender.Write(batch); err != nil {
		return err
	}
	c.counter.Add(bytes)
	return nil
}

// Sent implements link.SenderEvents.
func (c *producerConn) Sent(n int) {
	c.session.mu.Lock()
	defer c.session.mu.Unlock()
	c.unsent -= n
	c.session.flow.Sent(c.id, n)
	if c.paused {
		c.session.notify() // its successor may be waiting to be admitted
	}
}
