// Package rdmalink is the link that moves frames by RDMA writes. docs/internals/rdma.md describes its wire format.
//
// A connection has two queue pairs: one for frames and one for messages, so that a message never waits behind a frame. The
// consumer drives the set-up (dial.go), and the producer answers (listener.go, wire.go). The consumer picks a pair of ports
// (route.go), and each end uses the best mode in which its ring registers (modes.go). A probe write then tests the connection.
// If it fails, the end at fault falls back to its next mode, and the consumer joins again.
//
// Among equally good routes, the consumer takes the least loaded (spread.go, load.go). The producer offers the ports that are up
// at that moment, with their loads (offer.go).
//
// sender.go and receiver.go are the hot path. conn.go and window.go carry the messages. trial.go runs both ends in one
// process, for `penstock doctor`.
package rdmalink

import (
	"github.com/penstock-go/penstock/internal/host/sysfs"
	"github.com/penstock-go/penstock/internal/link"
)

// Kind is the rdma link.
var Kind = link.Kind{Name: link.RDMA, Listen: listen, Dial: dial}

// system returns this machine's /sys and /proc. Tests replace it.
var system = func() *sysfs.Tree { return sysfs.Open("/") }
