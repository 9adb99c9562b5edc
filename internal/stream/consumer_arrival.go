package stream

import (
	"cmp"
	"fmt"
	"time"

	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/observe/bytecount"
	"github.com/penstock-go/penstock/internal/stream/control"
)

// Broken implements link.Events.
func (c *consumerConn) Broken(err error) { c.fail(err) }

// Message implements link.Events.
func (c *consumerConn) Message(message []byte) {
	s := c.sub
	if s.clock.takePong(c.receiver, message) {
		return
	}
	packet, err := c.inBand.Receive(message)
	if err == nil && packet != nil {
		err = c.takePacket(packet)
	}
	if err == nil {
		s.mu.Lock()
		now := s.consumer.now()
		c.beats.heard(now, message)
		if !c.retired {
			err = s.flow.Message(now, message)
		}
		s.wakeIfDue()
		level, held := s.noteAwaiting(), s.noteFullShare(now)
		s.mu.Unlock()
		if held > 0 {
			s.consumer.log.Warn("it holds its whole share of the producer's ring, and gets no frame until it releases one: "+
				"release frames sooner, give the producer more slots, or do not share its ring", "frames", held)
		}
		if level != nil {
			s.consumer.log.Log(c.ctx, *level, "waiting for a key frame: the frames before it cannot be decoded, and are skipped")
		}
	}
	if err != nil {
		c.fail(err)
	}
}

func (c *consumerConn) takePacket(p *control.Packet) error {
	if p.Kind != control.KindFormat {
		select {
		case <-c.answers: // discard the answer to an abandoned request
		default:
		}
		c.answers <- p
		return nil
	}
	f, err := control.DecodeFormat(p.JSON, c.ring.Layout.SlotSize, c.ring.SideData.Size())
	if err != nil {
		return err
	}
	c.ring.sending.Lock()
	defer c.ring.sending.Unlock()
	if c.formats.Len() > c.ring.Layout.Slots {
		return fmt.Errorf("%w: more formats than it has credit for frames", flow.ErrProtocol)
	}
	c.formats.Push(&format{Format: f, number: p.Number})
	return c.deliver(nil)
}

// Arrived implements link.ReceiverEvents.
func (c *consumerConn) Arrived(transfers []link.Transfer) {
	bytes := 0
	for i := range transfers {
		bytes += int(transfers[i].Descriptor.Length)
	}
	bytecount.Flow{Link: c.path.Link, ZeroCopy: c.path.ZeroCopy()}.Add(bytes)
	c.ring.sending.Lock()
	defer c.ring.sending.Unlock()
	if err := c.deliver(transfers); err != nil {
		c.fail(err)
	}
}

// Queued implements link.Queuer.
func (c *consumerConn) Queued() bool { return c.ring.queued.Load() }

// deliver sends frames into the pipeline, up to the first whose format has not arrived, and keeps the rest. If the
// link breaks first, those count as never received. The caller holds the ring's sending lock.
func (c *consumerConn) deliver(transfers []link.Transfer) (err error) {
	if len(c.early) > 0 {
		transfers = append(c.early, transfers...)
	}
	s, at, n := c.sub, time.Now(), 0
	now := at.Sub(s.consumer.origin)
	c.accepted = c.accepted[:0]
	c.ring.deferClaims(now)
	defer c.ring.claimDeferred()
	s.mu.Lock()
	for ; n < len(transfers); n++ {
		var ok bool
		if ok, err = c.accept(&transfers[n], at, now); !ok {
			break
		}
	}
	s.noteBatch(now)
	s.mu.Unlock()
	for _, a := range c.accepted {
		err = cmp.Or(err, c.ring.send(a))
	}
	c.early = append(c.early[:0], transfers[n:]...)
	return err
}

// accept gives a frame to the protocol, unless its format has yet to come. The caller holds both locks.
func (c *consumerConn) accept(t *link.Transfer, at time.Time, now time.Duration) (ok bool, err error) {
	s, d := c.sub, &t.Descriptor
	if d.Format != s.format.number {
		if c.formats.Len() == 0 {
			return false, nil
		}
		if s.format = c.formats.Pop(); d.Format != s.format.number {
			return false, fmt.Errorf("%w: a frame in format %d followed format %d", flow.ErrProtocol, d.Format, s.format.number)
		}
	}
	if int(d.Length) > s.format.Size {
		return false, fmt.Errorf("%w: a frame of %d bytes in a format of %d", flow.ErrProtocol, d.Length, s.format.Size)
	}
	if len(t.SideData) > 0 { // checked before the frame counts as received
		if err := s.format.CheckSideData(t.SideData, int(d.Length)); err != nil {
			return false, fmt.Errorf("%w: %w", flow.ErrProtocol, err)
		}
	}
	skipped := s.flow.Skipped()
	if err := s.flow.Arrived(now, t.Slot, d); err != nil {
		return false, err
	}
	c.ring.slots[t.Slot].times.arrive(d, s.clock.skew(at.UnixNano()), c.attributes, at.UnixNano(), t.Landed, now)
	if a := (arrival{t, s.format, s.flow.Skipped() - skipped}); c.ring.arrived(now, a) {
		c.accepted = append(c.accepted, a)
	}
	return true, nil
}
