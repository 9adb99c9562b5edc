package flow

import (
	"fmt"
	"time"

	"github.com/penstock-go/penstock/internal/base/fifo"
)

// A Consumer keeps one subscription's grants and counts, over all its connections.
//
// A slot goes round: the caller frees it, Grant logs it, and Arrived returns it to the caller.
type Consumer struct {
	// Summary is the caller's to fill. It rides on each new credit.
	Summary Summary

	policy Policy
	slots  int
	batch  int // changes that are worth a credit at once

	free     fifo.Queue[uint16]
	log      fifo.Queue[uint16] // the open grants, from number `received` on
	received uint64
	ledger   consumerLedger
	flags    byte
	ending   Ending
	reason   string
	total    uint64 // of transfers, once there is an ending
	retired  bool   // the ring that the connection writes to has been given up
	ring     uint32 // the producer's ring that the connection reads from
	moveAt   uint64 // the count of transfers after which that ring has no more, or noMove

	connection uint64
	heard      time.Duration
	latest     []byte        // the newest credit
	serial     uint64        // its serial
	confirmed  uint64        // the count in it
	listed     uint64        // the number of the first grant that it does not list
	changed    time.Duration // when the state first differed from it, or never
	stirred    time.Duration // when the newest frame came
	urgent     bool
	beat       time.Duration // when the next heartbeat is due

	// One credit at a time is timed on its way through NATS.
	timed    uint64
	timedAt  time.Duration // never, if all have been echoed
	latestAt time.Duration
	slow     bool   // the last echo came late
	onLink   uint64 // the serial of the newest credit that went on the link
}

const (
	never  = time.Duration(1 << 62)
	noMove = ^uint64(0)
)

// NewConsumer returns a consumer with no free slot and no connection.
func NewConsumer(policy Policy, inGroup bool) *Consumer {
	return &Consumer{policy: policy, ledger: consumerLedger{inGroup: inGroup}, changed: never, moveAt: noMove}
}

// NewRing forgets every slot, free or granted, for those of a ring of the given depth. A connection that is
// still open gets no more grants.
func (c *Consumer) NewRing(slots, producerSlots int) {
	c.free, c.log, c.listed = fifo.Queue[uint16]{}, fifo.Queue[uint16]{}, c.received
	c.slots, c.batch, c.retired = slots, batchFor(slots, producerSlots), true
}

func batchFor(slots, producerSlots int) int { return max(min(slots, producerSlots)/4, 1) }

// Free offers a slot that nothing is using.
func (c *Consumer) Free(now time.Duration, slot int) {
	c.free.Push(uint16(slot))
	c.changed = min(c.changed, now)
}

// Connect starts a new connection, from one of the producer's rings. The old one must have been fenced: its open grants become free.
// The first credit, for the request to be admitted, comes from Grant and then Credit.
func (c *Consumer) Connect(now time.Duration, connection uint64, ring uint32) {
	for c.log.Len() > 0 {
		c.free.Push(c.log.Pop())
	}
	c.connection, c.heard, c.beat = connection, now, now+Heartbeat
	c.listed, c.ending, c.urgent, c.timedAt = c.received, Running, true, never
	c.ring, c.moveAt, c.retired = ring, noMove, false
}

// Due returns when Grant and Credit must next be called. Any other call may bring that forward.
func (c *Consumer) Due() time.Duration {
	due := min(c.news(), c.beat)
	if c.onLink < c.serial {
		due = min(due, c.lagsFrom())
	}
	return due
}

// news returns when the changes so far must be told. Under load they gather into batches, but a
// producer that is about to wait hears at once.
func (c *Consumer) news() time.Duration {
	open := int(c.listed - c.received)
	switch {
	case c.retired && !c.urgent:
		return never
	case c.urgent,
		c.free.Len() >= c.batch,
		open < c.batch && (c.free.Len() > 0 || c.log.Len() > open && c.received > c.confirmed),
		c.policy == Lossless && c.received-c.confirmed >= uint64(c.batch),
		c.received > c.confirmed && (c.policy == Latest || c.received == c.moveAt):
		return 0
	}
	return min(max(c.changed, c.stirred)+creditDelay, c.changed+Heartbeat)
}

// Grant logs the free slots and appends them to slots, if a credit is due. The link must be ready
// for them before Credit is called.
func (c *Consumer) Grant(now time.Duration, slots []int) []int {
	if now < c.news() {
		return slots
	}
	c.urgent = true
	for c.free.Len() > 0 && !c.retired {
		slot := c.free.Pop()
		c.log.Push(slot)
		slots = append(slots, int(slot))
	}
	return slots
}

// Credit returns the message that is due, if any, and the ways by which it must go. The bytes are
// valid until the next call.
func (c *Consumer) Credit(now time.Duration) (message []byte, byNATS, byLink bool) {
	if c.urgent {
		c.encode()
		c.latestAt, byNATS = now, true
		if c.timedAt == never {
			c.timed, c.timedAt = c.serial, now
		}
	}
	if now >= c.beat {
		// So late a heartbeat means that this process was not running, and could not have heard one.
		if late := now - c.beat; late > Heartbeat {
			c.heard = min(c.heard+late, now)
		}
		c.beat = nextBeat(now, Heartbeat)
		byLink, byNATS = true, c.timedAt != never // until an echo shows that NATS works again
	}
	if c.onLink < c.serial && (c.Lagging(now) || c.flags != 0) {
		byLink = true
	}
	if byLink {
		c.onLink = c.serial
	}
	return c.latest, byNATS, byLink
}

// Lagging reports whether NATS is too slow with the credits, so that they go on the link too.
func (c *Consumer) Lagging(now time.Duration) bool { return now >= c.lagsFrom() }

// lagsFrom returns when to stop waiting for the echo of the timed credit. After a late echo there
// is no waiting, or a NATS that is steadily slow would stall the stream once per round trip.
func (c *Consumer) lagsFrom() time.Duration {
	if c.slow {
		return c.timedAt
	}
	return c.timedAt + lagLimit
}

// encode makes a new credit. A log too scattered for one message is cut short: the rest is listed
// as the first grants are used.
func (c *Consumer) encode() {
	c.serial++
	header := credit{flags: c.flags, connection: c.connection, serial: c.serial, received: c.received, summary: c.Summary}
	b, i := header.appendHeader(c.latest[:0]), 0
	for i < c.log.Len() && len(b)+runSize <= MaxMessage {
		first, n := *c.log.At(i), 1
		for i+n < c.log.Len() && *c.log.At(i + n) == first+uint16(n) {
			n++
		}
		b = le.AppendUint16(le.AppendUint16(b, first), uint16(n))
		i += n
	}
	c.latest, c.confirmed, c.listed, c.urgent = b, c.received, c.received+uint64(i), false
	if c.free.Len() == 0 {
		c.changed = never
	}
}

// Arrived takes the next transfer from the link. Unless it fails, the slot is the caller's again,
// and holds a frame.
func (c *Consumer) Arrived(now time.Duration, slot int, d *Descriptor) error {
	switch {
	case c.received == c.listed || int(*c.log.At(0)) != slot:
		return fmt.Errorf("%w: a frame came to slot %d without credit", ErrProtocol, slot)
	case d.Transfer != c.received:
		return fmt.Errorf("%w: transfer %d came in place of %d", ErrProtocol, d.Transfer, c.received)
	case c.ending != Running && c.received >= c.total:
		return fmt.Errorf("%w: a frame came after END", ErrProtocol)
	}
	c.log.Pop()
	c.received++
	c.heard, c.stirred, c.changed = now, now, min(c.changed, now)
	c.ledger.arrived(d)
	return nil
}

// Message takes a message that came on the link.
func (c *Consumer) Message(now time.Duration, message []byte) error {
	c.heard = now
	if len(message) > 0 && message[0] != typeStatus {
		return nil
	}
	var s status
	if err := s.decode(message); err != nil {
		return err
	}
	c.ledger.update(&s)
	if s.ring > c.ring {
		c.moveAt = s.transfers
	}
	if c.policy == Lossless { // or a large group's unconfirmed frames would fill the producer's ring
		c.batch = batchFor(c.slots, int(min(s.share, MaxSlots)))
	}
	if c.timedAt != never && s.echo >= c.timed {
		c.slow = now >= c.timedAt+lagLimit
		c.timed, c.timedAt = c.serial, c.latestAt
		if s.echo >= c.serial {
			c.timedAt = never
		}
	}
	if s.ending != Running && c.ending == Running {
		if s.transfers < c.received {
			return fmt.Errorf("%w: END counts %d frames, but %d came", ErrProtocol, s.transfers, c.received)
		}
		c.ending, c.total, c.reason = s.ending, s.transfers, string(s.reason)
	}
	return nil
}

// Heard returns when the producer last gave a sign of life, leaving out the time for which Credit
// was overdue.
func (c *Consumer) Heard() time.Duration { return c.heard }

// Received returns how many frames have arrived.
func (c *Consumer) Received() uint64 { return c.received }

// Leave asks the producer for END. Frames that are under way still arrive.
func (c *Consumer) Leave() { c.raise(flagLeave) }

// Fail is Leave for a consumer that does not go on purpose.
func (c *Consumer) Fail() {
	c.raise(flagFailed)
	c.Leave()
}

// MustMove reports whether the producer has a new ring, and every frame from the old one has arrived.
// The next frames need a new connection.
func (c *Consumer) MustMove() bool {
	return c.received == c.moveAt && c.ending == Running && c.flags == 0
}

// Ending returns Running until END and every frame before it have arrived.
func (c *Consumer) Ending() (ending Ending, reason string) {
	if c.received != c.total {
		return Running, ""
	}
	return c.ending, c.reason
}

// Finish makes every further credit the answer to END, after which the producer counts every frame as released.
// It closes the link when it has that answer,
// so the caller should go on until then, or for a few heartbeats: a producer that misses the answer
// waits out the grace period, and reports an eviction.
func (c *Consumer) Finish() { c.raise(flagDone) }

func (c *Consumer) raise(flag byte) {
	c.urgent = c.urgent || c.flags&flag == 0
	c.flags |= flag
}
