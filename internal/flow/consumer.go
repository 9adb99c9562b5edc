package flow

import (
	"fmt"
	"time"

	"github.com/penstock-go/penstock/internal/base/fifo"
)

// A Consumer tracks one subscription's grants and counts, across all of its connections. Each slot goes through a cycle: the
// caller passes it to Free, Grant offers it to the producer, and Arrived returns it to the caller with a frame in it.
type Consumer struct {
	// Summary is filled in by the caller, and sent with each new credit.
	Summary Summary

	policy Policy
	slots  int
	batch  int // this many changes trigger a credit without delay

	borrows   bool
	loanLimit int // for a lossy consumer, from the newest status

	free        fifo.Queue[uint16]
	grants      fifo.Queue[uint16] // the unused grants, from number `received` on
	received    uint64
	ledger      consumerLedger
	flags       byte
	ending      Ending
	reason      string
	endAt       uint64 // the number of transfers in all, once END has come
	ringRetired bool   // NewRing has replaced the ring that the connection writes to
	ring        uint32 // the producer's ring that the connection reads from
	moveAt      uint64 // the received count at which that ring is finished, or noMove

	connection    uint64
	lastHeard     time.Duration
	encoded       []byte        // the newest credit
	serial        uint64        // its serial
	confirmed     uint64        // its received count
	listed        uint64        // the number of the first grant that it does not list
	changedAt     time.Duration // when the state first changed after it, or never
	lastArrival   time.Duration
	sendNow       bool
	loadChanged   bool          // see SetReleased
	nextHeartbeat time.Duration // when the next heartbeat is due

	// The producer echoes the serials that it gets by NATS. One credit at a time is timed, to detect that NATS is lagging.
	timedSerial  uint64
	timedAt      time.Duration // never, if every credit has been echoed
	encodedAt    time.Duration
	echoWasLate  bool
	serialOnLink uint64 // of the newest credit that was sent on the link
}

const (
	never  = time.Duration(1 << 62)
	noMove = ^uint64(0)
)

// NewConsumer returns a consumer with no free slot and no connection.
func NewConsumer(policy Policy, inGroup bool) *Consumer {
	return &Consumer{policy: policy, ledger: consumerLedger{inGroup: inGroup}, changedAt: never, moveAt: noMove}
}

// NewRing switches to a ring with the given number of slots, and forgets all free and granted slots. A connection that is still
// open gets no more grants.
func (c *Consumer) NewRing(slots, producerSlots int) {
	c.free, c.grants, c.listed = fifo.Queue[uint16]{}, fifo.Queue[uint16]{}, c.received
	c.slots, c.batch, c.ringRetired, c.borrows = slots, batchFor(slots, producerSlots), true, false
}

func batchFor(slots, producerSlots int) int { return max(min(slots, producerSlots)/4, 1) }

// Free makes an unused slot available for the next Grant.
func (c *Consumer) Free(now time.Duration, slot int) {
	c.free.Push(uint16(slot))
	c.changedAt = min(c.changedAt, now)
}

// loadDelay is the least time between the credits that report a change of load.
const loadDelay = 5 * time.Millisecond

// SetReleased changes Summary.Released for a member of a lossy group. That is not batched like free slots, because the
// producer would take a member whose releases it had not heard of for one that is behind.
func (c *Consumer) SetReleased(n uint64) {
	c.loadChanged = c.loadChanged || n != c.Summary.Released
	c.Summary.Released = n
}

// Connect starts a connection that reads from the given producer ring. The old connection must have been fenced, because its
// unused grants become free. Call Grant and then Credit to get the first credit, for the Request.
func (c *Consumer) Connect(now time.Duration, connection uint64, ring uint32) {
	for c.grants.Len() > 0 {
		c.free.Push(c.grants.Pop())
	}
	c.connection, c.lastHeard, c.nextHeartbeat = connection, now, now+Heartbeat
	c.listed, c.ending, c.sendNow, c.timedAt = c.received, Running, true, never
	c.ring, c.moveAt, c.ringRetired = ring, noMove, false
}

// Due returns when Grant and Credit must next be called. Any other call may make that earlier.
func (c *Consumer) Due() time.Duration {
	due := min(c.changesDue(), c.nextHeartbeat)
	if c.serialOnLink < c.serial {
		due = min(due, c.echoDeadline())
	}
	return due
}

// changesDue returns when the pending changes must be sent. They are batched under load, but sent at once if the producer is
// about to wait for them.
func (c *Consumer) changesDue() time.Duration {
	open := int(c.listed - c.received)
	switch {
	case c.ringRetired && !c.sendNow:
		return never
	case c.sendNow,
		c.free.Len() >= c.batch,
		c.borrows && c.free.Len() > 0,
		open < c.batch && (c.free.Len() > 0 || c.grants.Len() > open && c.received > c.confirmed),
		c.policy == Lossless && c.received-c.confirmed >= uint64(c.batch),
		c.received > c.confirmed && (c.policy == Latest || c.received == c.moveAt):
		return 0
	case c.loadChanged:
		return c.encodedAt + loadDelay
	}
	quiet := nextMultiple(max(c.changedAt, c.lastArrival)+creditDelay-1, echoDelay) // rounded up, so that credits leave together
	return min(quiet, c.changedAt+Heartbeat)
}

// Grant grants the free slots and appends them to slots, if a credit is due. The caller must make the link ready to receive
// into them before it calls Credit.
func (c *Consumer) Grant(now time.Duration, slots []int) []int {
	if now < c.changesDue() {
		return slots
	}
	c.sendNow = true
	for c.free.Len() > 0 && !c.ringRetired {
		slot := c.free.Pop()
		c.grants.Push(slot)
		slots = append(slots, int(slot))
	}
	return slots
}

// Hurry makes any change due at once. It is for a link on which a credit costs less than waiting for more changes would.
func (c *Consumer) Hurry() {
	c.sendNow = c.sendNow || c.changedAt != never && !c.ringRetired
}

// Changed reports whether the next call of Credit will build a new credit, and so read Summary.
func (c *Consumer) Changed() bool { return c.sendNow }

// Credit returns the newest credit, and whether to send it now by NATS and on the link. The bytes are valid until the next
// call.
func (c *Consumer) Credit(now time.Duration) (message []byte, byNATS, byLink bool) {
	if c.sendNow {
		c.encode()
		c.encodedAt, c.loadChanged, byNATS = now, false, true
		if c.timedAt == never {
			c.timedSerial, c.timedAt = c.serial, now
		}
	}
	if now >= c.nextHeartbeat {
		// If the heartbeat is this late, the process was paused. That time does not count as the producer's silence.
		if late := now - c.nextHeartbeat; late > Heartbeat {
			c.lastHeard = min(c.lastHeard+late, now)
		}
		c.nextHeartbeat = nextMultiple(now, Heartbeat)
		byLink, byNATS = true, c.timedAt != never // until an echo shows that NATS works again
	}
	if c.serialOnLink < c.serial && (c.Lagging(now) || c.flags != 0) {
		byLink = true
	}
	if byLink {
		c.serialOnLink = c.serial
	}
	return c.encoded, byNATS, byLink
}

// Post returns the new credit, if there is one, for a link that has a mailbox. Call it between Grant and Credit, which then has
// only the heartbeats to send. It leaves a credit with flags to Credit, because the producer must hear of those at once.
func (c *Consumer) Post(now time.Duration) []byte {
	if !c.sendNow || c.flags != 0 {
		return nil
	}
	c.encode()
	c.encodedAt, c.loadChanged, c.serialOnLink = now, false, c.serial
	return c.encoded
}

// Lagging reports whether NATS is delivering credits too slowly. They are then also sent on the link.
func (c *Consumer) Lagging(now time.Duration) bool { return now >= c.echoDeadline() }

// echoDeadline returns when to stop waiting for the timed credit's echo. After one late echo it does not wait at all. Otherwise
// a NATS that is always slow would stall the stream once per round trip.
func (c *Consumer) echoDeadline() time.Duration {
	if c.echoWasLate {
		return c.timedAt
	}
	return c.timedAt + lagLimit
}

// encode builds a new credit. If the grants do not fit in one message, later credits list the rest as the first are used.
func (c *Consumer) encode() {
	c.serial++
	header := credit{flags: c.flags, connection: c.connection, serial: c.serial, received: c.received, summary: c.Summary}
	b, i := header.appendHeader(c.encoded[:0]), 0
	for i < c.grants.Len() && len(b)+runSize <= MaxMessage {
		first, n := *c.grants.At(i), 1
		for i+n < c.grants.Len() && *c.grants.At(i + n) == first+uint16(n) {
			n++
		}
		b = le.AppendUint16(le.AppendUint16(b, first), uint16(n))
		i += n
	}
	c.encoded, c.confirmed, c.listed, c.sendNow = b, c.received, c.received+uint64(i), false
	if c.free.Len() == 0 {
		c.changedAt = never
	}
}

// Arrived records the link's next transfer. On success, the caller owns the slot again, and it holds a frame.
func (c *Consumer) Arrived(now time.Duration, slot int, d *Descriptor) error {
	switch {
	case c.received == c.listed || int(*c.grants.At(0)) != slot:
		return fmt.Errorf("%w: a frame came to slot %d without credit", ErrProtocol, slot)
	case d.Transfer != c.received:
		return fmt.Errorf("%w: transfer %d came in place of %d", ErrProtocol, d.Transfer, c.received)
	case c.ending != Running && c.received >= c.endAt:
		return fmt.Errorf("%w: a frame came after END", ErrProtocol)
	}
	c.grants.Pop()
	c.received++
	c.lastHeard, c.lastArrival, c.changedAt = now, now, min(c.changedAt, now)
	c.ledger.arrived(d)
	return nil
}

// Message handles a message from the link.
func (c *Consumer) Message(now time.Duration, message []byte) error {
	c.lastHeard = now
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
	if c.policy == Lossless { // confirm sooner in a large group, or unconfirmed frames would fill the producer's ring
		c.batch = batchFor(c.slots, int(min(s.share, MaxSlots)))
	} else {
		c.loanLimit = int(min(s.share, MaxSlots))
	}
	if c.timedAt != never && s.echo >= c.timedSerial {
		c.echoWasLate = now >= c.timedAt+lagLimit
		c.timedSerial, c.timedAt = c.serial, c.encodedAt
		if s.echo >= c.serial {
			c.timedAt = never
		}
	}
	if s.ending != Running && c.ending == Running {
		if s.transfers < c.received {
			return fmt.Errorf("%w: END counts %d frames, but %d came", ErrProtocol, s.transfers, c.received)
		}
		c.ending, c.endAt, c.reason = s.ending, s.transfers, string(s.reason)
	}
	return nil
}

// Vouch says that the producer was alive at a time that has passed, as the caller knows from another link.
func (c *Consumer) Vouch(at time.Duration) { c.lastHeard = max(c.lastHeard, at) }

// LastHeard returns when the producer was last heard from, moved forward by any time for which this process was paused.
func (c *Consumer) LastHeard() time.Duration { return c.lastHeard }

// Received returns how many frames have arrived.
func (c *Consumer) Received() uint64 { return c.received }

// Leave asks the producer for END. Frames in flight still arrive, and in a group so may those up to the next key frame.
func (c *Consumer) Leave() { c.setFlag(flagLeave) }

// LeaveNow is like Leave, for a consumer that will take only the frames in flight.
func (c *Consumer) LeaveNow() { c.setFlag(flagLeave | flagFull) }

// Fail is like LeaveNow, but tells the producer that the consumer has failed.
func (c *Consumer) Fail() { c.setFlag(flagLeave | flagFull | flagFailed) }

// MustMove reports whether the producer has a new ring, and every frame from the old one has arrived.
// The next frames need a new connection.
func (c *Consumer) MustMove() bool {
	return c.received == c.moveAt && c.ending == Running && c.flags == 0
}

// Ending returns Running until END and every frame before it have arrived.
func (c *Consumer) Ending() (ending Ending, reason string) {
	if c.received != c.endAt {
		return Running, ""
	}
	return c.ending, c.reason
}

// Finish makes every further credit acknowledge END. The producer then counts all frames as released, and closes the link. The
// caller should keep sending credits until the link closes, or for a few heartbeats: a producer that misses the acknowledgement
// waits for the grace period, and reports an eviction.
func (c *Consumer) Finish() { c.setFlag(flagDone) }

func (c *Consumer) setFlag(flag byte) {
	c.sendNow = c.sendNow || c.flags&flag != flag
	c.flags |= flag
}
