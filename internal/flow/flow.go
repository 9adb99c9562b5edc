// Package flow is the stream protocol as two state machines, [Producer] and [Consumer].
//
// They do no I/O, start no goroutines and read no clock: the caller tells them what happened and
// when, and carries out what they ask for. Neither is safe for concurrent use. docs/protocol.md
// describes the protocol.
package flow

import (
	"errors"
	"time"
)

// ErrProtocol is wrapped by the errors that mean that a peer broke the protocol. Such an error ends
// that peer's connection, and nothing else.
var ErrProtocol = errors.New("the peer broke the protocol")

// Limits on what a peer may ask for.
const (
	MaxSlots   = 4096
	MaxMembers = 1024 // consumers of one stream
	MaxMessage = 1024 // bytes in a credit or status message
	MaxGroup   = 256  // bytes in a group's name
)

// Timing. The grace period, after which a silent peer is given up, is the producer's to choose.
const (
	Heartbeat    = 250 * time.Millisecond
	Stalled      = 3 * Heartbeat // a peer that has been silent for this long is suspect
	DefaultGrace = 10 * time.Second

	creditDelay = 20 * time.Millisecond // how long a credit waits for the next change to join it
	echoDelay   = 10 * time.Millisecond // the longest that the producer sits on an echo
	lagLimit    = 50 * time.Millisecond // without an echo for this long, NATS is lagging
)

// nextBeat returns the first multiple of period after now. Timers that keep to one beat fire
// together, however many consumers there are.
func nextBeat(now, period time.Duration) time.Duration { return now - now%period + period }

// A Policy says what happens to a frame for which a subscription has no credit.
type Policy string

// The policies. To the producer, Latest is Drop.
const (
	Lossless Policy = "lossless"
	Drop     Policy = "drop"
	Latest   Policy = "latest"
)

// A Cause is a reason for which the producer did not get a frame to a subscription.
type Cause int

// The causes, in their order on the wire.
const (
	NoCredit Cause = iota // no slot was free in the consumer's ring
	LinkBusy              // the consumer already held its share of the producer's slots
	LinkDown              // the link was broken, or broke with the frame on it
	Unsent                // the frame was still waiting for credit when the subscription ended
	causes
)

func (c Cause) String() string {
	return [causes]string{"no_credit", "link_busy", "link_down", "unsent"}[c]
}

// Drops counts frames by Cause.
type Drops [causes]uint64

// Total adds up all causes.
func (d *Drops) Total() (n uint64) {
	for _, v := range d {
		n += v
	}
	return n
}

func (d *Drops) encode(b []byte) {
	for i, v := range d {
		le.PutUint64(b[8*i:], v)
	}
}

func (d *Drops) decode(b []byte) {
	for i := range d {
		d[i] = le.Uint64(b[8*i:])
	}
}
