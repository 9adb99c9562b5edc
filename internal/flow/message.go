package flow

import (
	"fmt"
	"time"
)

// The first byte of a message. A message of an unknown type is ignored, so that types can be added.
// Types 3 and 4 are package clock's.
const (
	typeCredit = 1
	typeStatus = 2
)

// A Summary is what a consumer tells its producer about itself, for the producer's report.
type Summary struct {
	Bytes      uint64        // handed over
	Superseded uint64        // frames received, and then replaced by a newer one
	Elapsed    time.Duration // from the first frame to the last
	// Latency from capture to hand-over. Max is 0 while it is unknown.
	P50, P99, Max time.Duration
	ClockError    uint32 // its bound, as in a clock.Skew
}

const (
	flagLeave = 1 << iota // send no more frames, and END after those under way
	flagDone              // END has been seen, with all frames before it
)

// A credit is the consumer's whole state, so any one of them makes up for all that were lost.
type credit struct {
	flags      byte
	connection uint64
	serial     uint64 // grows with each change
	received   uint64
	summary    Summary
	// runs lists the slots of the grants from number `received` on, as pairs of 16-bit numbers:
	// a first slot, and how many consecutive ones.
	runs []byte
}

const (
	creditHeader = 80
	runSize      = 4
)

func (c *credit) appendHeader(b []byte) []byte {
	b = append(b, typeCredit, c.flags, creditHeader, 0)
	s := &c.summary
	for _, v := range [...]uint64{c.connection, c.serial, c.received, s.Bytes, s.Superseded,
		uint64(s.Elapsed), uint64(s.P50), uint64(s.P99), uint64(s.Max)} {
		b = le.AppendUint64(b, v)
	}
	return le.AppendUint32(b, s.ClockError)
}

// body checks a message's size and type, and returns what follows its header. The header gives its
// own length, so that it can grow.
func body(b []byte, kind byte, least int) ([]byte, error) {
	if len(b) < least || len(b) > MaxMessage || b[0] != kind {
		return nil, fmt.Errorf("%w: %d bytes are not a message of type %d", ErrProtocol, len(b), kind)
	}
	header := int(le.Uint16(b[2:]))
	if header < least || header > len(b) {
		return nil, fmt.Errorf("%w: a header of %d bytes in a message of %d", ErrProtocol, header, len(b))
	}
	return b[header:], nil
}

func (c *credit) decode(b []byte) (err error) {
	if c.runs, err = body(b, typeCredit, creditHeader); err != nil {
		return err
	}
	if len(c.runs)%runSize != 0 {
		return fmt.Errorf("%w: a credit ends within a run of slots", ErrProtocol)
	}
	word := func(i int) uint64 { return le.Uint64(b[4+8*i:]) }
	c.flags, c.connection, c.serial, c.received = b[1], word(0), word(1), word(2)
	c.summary = Summary{word(3), word(4), time.Duration(word(5)), time.Duration(word(6)), time.Duration(word(7)), time.Duration(word(8)), le.Uint32(b[76:])}
	return nil
}

// fits checks the grants against the ring that they are for.
func (c *credit) fits(slots int) error {
	total := 0
	for runs := c.runs; len(runs) > 0; runs = runs[runSize:] {
		slot, n := int(le.Uint16(runs)), int(le.Uint16(runs[2:]))
		if total += n; slot+n > slots || total > slots {
			return fmt.Errorf("%w: it granted more than its ring of %d slots", ErrProtocol, slots)
		}
	}
	return nil
}

// An Ending says why a consumer will get no more frames.
type Ending byte

// The endings.
const (
	Running   Ending = iota
	Finished         // the stream is over, or the consumer asked to leave
	Reopening        // the stream goes on in a new format: join it again
	Failed           // the producer failed
)

// A status is the producer's heartbeat, and with an ending it is END.
type status struct {
	ending    Ending
	echo      uint64 // the serial of the newest credit that came by NATS
	transfers uint64 // with an ending: how many there are in all
	dropped   Drops
	share     uint32 // the producer's slots, divided among the members of this consumer's group
	reason    []byte // why the producer failed
}

const statusHeader = 56

func (s *status) append(b []byte) []byte {
	b = append(b, typeStatus, byte(s.ending), statusHeader, 0)
	b = le.AppendUint64(le.AppendUint64(b, s.echo), s.transfers)
	for _, v := range s.dropped {
		b = le.AppendUint64(b, v)
	}
	b = le.AppendUint32(b, s.share)
	return append(b, s.reason[:min(len(s.reason), MaxMessage-statusHeader)]...)
}

func (s *status) decode(b []byte) (err error) {
	if s.reason, err = body(b, typeStatus, statusHeader); err != nil {
		return err
	}
	s.ending, s.echo, s.transfers = min(Ending(b[1]), Failed), le.Uint64(b[4:]), le.Uint64(b[12:])
	s.dropped.decode(b[20:])
	s.share = le.Uint32(b[52:])
	return nil
}
