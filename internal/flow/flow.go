// Package flow is the stream protocol as three state machines. [Producer] shares frames out and accounts
// for them, [Consumer] keeps one subscription's credit and counts, and [Session] decides how a consumer
// joins, falls back, reconnects and ends.
//
// They do no I/O, start no goroutines and read no clock: the caller tells them what happened and
// when, and carries out what they ask for. None is safe for concurrent use. docs/internals/protocol.md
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

// The policies.
const (
	Lossless Policy = "lossless"
	Drop     Policy = "drop"
	Latest   Policy = "latest"
)
