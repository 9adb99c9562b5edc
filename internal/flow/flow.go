// Package flow implements the stream protocol (docs/internals/protocol.md) as three state machines. They do no I/O, start no
// goroutines and read no clock: the caller reports each event with its time, and performs the actions that they request. None
// is safe for concurrent use.
//
// [Producer] distributes frames (producer.go). It admits consumers (admit.go), applies their credits (member.go), limits the
// lossy ones (lossy.go), follows key frames (chain.go), lends its slots (loans.go), evicts the silent ones (eviction.go) and
// counts each frame (producer_ledger.go).
// [Consumer] grants slots (consumer.go) and counts gaps (consumer_ledger.go). [Session] decides when a
// consumer joins, falls back, reconnects and stops (session.go), and when it tries a better path (session_trial.go), to which
// the producer then hands it over (handover.go). The wire formats are in message.go and descriptor.go.
//
// A fourth, [Balancer], shares a set of streams among a group (balancer.go). Each stream's producer has the last word (owner.go).
package flow

import (
	"errors"
	"slices"
	"time"
)

// ErrProtocol is wrapped by every error that a peer's protocol violation causes. It closes only that peer's connection.
var ErrProtocol = errors.New("the peer broke the protocol")

// Limits on what a peer may ask for.
const (
	MaxSlots   = 4096
	MaxMembers = 1024 // consumers of one stream
	MaxMessage = 1024 // bytes in a credit or status message
	MaxGroup   = 256  // bytes in a group's name
)

// Timing. The grace period is in eviction.go.
const (
	Heartbeat = 250 * time.Millisecond
	Stalled   = 3 * Heartbeat // a peer that is silent for this long may be frozen

	creditDelay = 20 * time.Millisecond // how long a credit is delayed, to batch it with later changes
	echoDelay   = 10 * time.Millisecond // the longest that the producer delays echoing a credit's serial
	lagLimit    = 50 * time.Millisecond // without an echo for this long, NATS is lagging
)

// nextMultiple returns the first multiple of period after now. Aligned timers fire together, so more consumers do not cause
// more wake-ups.
func nextMultiple(now, period time.Duration) time.Duration { return now - now%period + period }

func without[T comparable](list []T, item T) []T {
	return slices.DeleteFunc(list, func(other T) bool { return other == item })
}

// A Policy says what happens to a frame for which a subscription has no credit. Drop and Latest are the lossy policies.
// In a stream with key frames, where one drop costs the rest of a chain, they let frames wait within the consumer's share.
type Policy string

// The policies.
const (
	Lossless Policy = "lossless" // the frame waits
	Drop     Policy = "drop"     // the frame is dropped
	Latest   Policy = "latest"   // the frame waits until a newer one replaces it, which must not be Dependent
)
