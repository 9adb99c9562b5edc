package flow

import (
	"fmt"
	"time"
)

// A message's first byte is its type. Packages clock (3 and 4) and control (5) share the link. The state machines treat their
// messages only as a sign that the peer is alive.
const (
	typeCredit = 1
	typeStatus = 2
)

// flagResting, in the third byte of a credit or a status, says that the sender may leave out its next heartbeats. The
// state machines neither set it nor read it: see [Producer.Vouch].
const flagResting = 1

// AppendResting appends a credit or a status, with the flag that says that its sender rests.
func AppendResting(b, heartbeat []byte) []byte {
	b = append(b, heartbeat...)
	b[len(b)-len(heartbeat)+2] |= flagResting
	return b
}

// Resting reports whether a message is a credit or a status, and whether it is from AppendResting.
func Resting(message []byte) (resting, isHeartbeat bool) {
	isHeartbeat = len(message) > 2 && (message[0] == typeCredit || message[0] == typeStatus)
	return isHeartbeat && message[2]&flagResting != 0, isHeartbeat
}

// A Summary is what a consumer tells its producer about itself.
type Summary struct {
	// Released counts the frames that the consumer is done with. The next six count those of them that it dropped.
	Released                               uint64
	Superseded, Filtered, Abandoned, Stale uint64
	AwaitingKeyFrame, Undecodable          uint64

	Bytes   uint64        // delivered
	Elapsed time.Duration // from the first frame to the last
	// Latency from capture to delivery. Max is 0 while it is unknown.
	P50, P99, Max time.Duration
	ClockError    uint32 // the latency's error bound, as in a clock.Skew
}

const (
	flagLeave  = 1 << iota // send END after the frames in flight, and no new frames but the rest of its chain
	flagDone               // acknowledges END: every frame before it has been released
	flagFailed             // the consumer is not leaving on purpose
	flagFull               // it takes no more frames, not even the rest of its chain
)

// A credit carries the consumer's whole state, so any credit replaces all earlier ones that were lost.
type credit struct {
	flags      byte
	connection uint64
	serial     uint64 // increases with each change
	received   uint64
	summary    Summary
	// runs lists the granted slots, from grant number `received` on. A run is two 16-bit numbers: its first slot, and its
	// length.
	runs []byte
}

const (
	creditHeader = 128
	runSize      = 4
)

func (c *credit) appendHeader(b []byte) []byte {
	s := &c.summary
	b = le.AppendUint32(append(b, typeCredit, c.flags, 0, 0), s.ClockError)
	for _, v := range [...]uint64{c.connection, c.serial, c.received, s.Released, s.Superseded, s.Filtered, s.Abandoned,
		s.Bytes, uint64(s.Elapsed), uint64(s.P50), uint64(s.P99), uint64(s.Max), s.Stale, s.AwaitingKeyFrame, s.Undecodable} {
		b = le.AppendUint64(b, v)
	}
	return b
}

func (c *credit) decode(b []byte) error {
	if len(b) < creditHeader || len(b) > MaxMessage || b[0] != typeCredit || (len(b)-creditHeader)%runSize != 0 {
		return fmt.Errorf("%w: a message of %d bytes is not a valid credit", ErrProtocol, len(b))
	}
	word := func(i int) uint64 { return le.Uint64(b[8+8*i:]) }
	c.flags, c.connection, c.serial, c.received, c.runs = b[1], word(0), word(1), word(2), b[creditHeader:]
	c.summary = Summary{
		Released: word(3), Superseded: word(4), Filtered: word(5), Abandoned: word(6), Bytes: word(7), Elapsed: time.Duration(word(8)),
		P50: time.Duration(word(9)), P99: time.Duration(word(10)), Max: time.Duration(word(11)), Stale: word(12),
		AwaitingKeyFrame: word(13), Undecodable: word(14), ClockError: le.Uint32(b[4:]),
	}
	return nil
}

// AcksEnd reports whether a credit from [Consumer.Credit] acknowledges END.
func AcksEnd(credit []byte) bool { return credit[1]&flagDone != 0 }

// checkGrants checks that the grants fit a ring with the given number of slots.
func (c *credit) checkGrants(slots int) error {
	total := 0
	for runs := c.runs; len(runs) > 0; runs = runs[runSize:] {
		slot, n := int(le.Uint16(runs)), int(le.Uint16(runs[2:]))
		if total += n; slot+n > slots || total > slots {
			return fmt.Errorf("%w: the consumer granted more than its ring of %d slots", ErrProtocol, slots)
		}
	}
	return nil
}

// An Ending says why a consumer will get no more frames.
type Ending byte

// The endings.
const (
	Running  Ending = iota
	Finished        // the stream is over, or the consumer asked to leave
	Failed          // the producer failed
)

// A status is the producer's heartbeat. A status whose ending is not Running is called END.
type status struct {
	ending      Ending
	ring        uint32 // the number of the producer's current ring
	share       uint32 // that ring's slots, divided by the size of this consumer's group; if it is lossy, how many it may hold
	echo        uint64 // the serial of the newest credit that came by NATS
	transfers   uint64 // assigned so far; final in END, and for this connection once the ring has changed
	offered     uint64 // as in the consumer's Account
	ownLinkDown uint64 // the LinkDown drops that are the consumer's own, not its group's
	ownUnsent   uint64 // the same for Unsent
	leadIn      uint64 // the drops before its first key frame
	dropped     Drops  // the consumer's own, and its group's since it joined
	reason      []byte // why the producer failed
}

const statusHeader = 12 + 8*(6+int(producerCauses))

func (s *status) append(b []byte) []byte {
	b = le.AppendUint32(le.AppendUint32(append(b, typeStatus, byte(s.ending), 0, 0), s.ring), s.share)
	for _, v := range [...]uint64{s.echo, s.transfers, s.offered, s.ownLinkDown, s.ownUnsent, s.leadIn} {
		b = le.AppendUint64(b, v)
	}
	for _, v := range s.dropped[:producerCauses] {
		b = le.AppendUint64(b, v)
	}
	return append(b, s.reason[:min(len(s.reason), MaxMessage-statusHeader)]...)
}

func (s *status) decode(b []byte) error {
	if len(b) < statusHeader || len(b) > MaxMessage || b[0] != typeStatus {
		return fmt.Errorf("%w: a message of %d bytes is not a valid status", ErrProtocol, len(b))
	}
	word := func(i int) uint64 { return le.Uint64(b[12+8*i:]) }
	s.ending, s.ring, s.share, s.reason = min(Ending(b[1]), Failed), le.Uint32(b[4:]), le.Uint32(b[8:]), b[statusHeader:]
	s.echo, s.transfers, s.offered, s.ownLinkDown, s.ownUnsent, s.leadIn = word(0), word(1), word(2), word(3), word(4), word(5)
	for i := range s.dropped[:producerCauses] {
		s.dropped[i] = word(6 + i)
	}
	return nil
}
