package natsclient

import (
	"errors"
	"log/slog"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
)

// EmbeddedName is the name of a server that a producer embeds, and that ends with that producer.
const EmbeddedName = "penstock-embedded"

// quietOutage is how long NATS may be away before that is logged. Another node of a cluster, or a producer that takes
// the embedded server over, is there sooner; and a consumer whose producer embedded it has ended by then.
const quietOutage = time.Second

// An outageHandler follows one connection's outages and errors.
type outageHandler struct {
	log       *slog.Logger
	receiving bool
	takeOver  func()
	embedded  atomic.Bool // the last server was an embedded one

	mu        sync.Mutex
	pending   *time.Timer // logs the present outage; nil while there is none
	logged    bool        // it has done so
	lastError string
}

func (h *outageHandler) options() []nats.Option {
	return []nats.Option{
		nats.NoCallbacksAfterClientClose(), nats.DisconnectErrHandler(h.disconnected), nats.ReconnectHandler(h.reconnected),
		nats.ReconnectToServer(h.beforeAttempt), nats.ReconnectErrHandler(h.attemptFailed), nats.ClosedHandler(h.closed),
		nats.ErrorHandler(func(_ *nats.Conn, _ *nats.Subscription, err error) { h.complain(err) }),
	}
}

func (h *outageHandler) disconnected(nc *nats.Conn, _ error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.pending == nil {
		h.pending = time.AfterFunc(quietOutage, func() { h.stillAway(nc) })
	}
}

func (h *outageHandler) stillAway(nc *nats.Conn) {
	if nc.IsClosed() {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.pending == nil || h.logged {
		return
	}
	h.logged = true
	switch {
	case !h.embedded.Load():
		h.log.Warn("NATS is away: frames keep flowing, but nobody can join until it is back")
	case h.receiving:
		h.log.Info("the producer that embedded the NATS server has ended: the next one will start another")
	default:
		h.log.Warn("the producer that embedded the NATS server has ended, so nobody can join until another starts: `penstock serve` runs one that stays")
	}
}

func (h *outageHandler) reconnected(*nats.Conn) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.pending != nil {
		h.pending.Stop()
	}
	if h.logged {
		h.log.Info("NATS is back")
	}
	h.pending, h.logged, h.lastError = nil, false, ""
}

// beforeAttempt leaves the choice of a server to nats.go. It is the only callback that is told of the last one.
func (h *outageHandler) beforeAttempt(_ []nats.Server, last nats.ServerInfo) (*nats.Server, time.Duration) {
	embedded := last.Name == EmbeddedName
	h.embedded.Store(embedded)
	if embedded && h.takeOver != nil { // any other server may be restarting, and needs its port
		h.takeOver()
	}
	return nil, 0
}

// attemptFailed logs a server that is there, but refuses this client.
func (h *outageHandler) attemptFailed(_ *nats.Conn, err error) {
	if _, unreachable := errors.AsType[*net.OpError](err); !unreachable {
		h.complain(err)
	}
}

func (h *outageHandler) closed(nc *nats.Conn) {
	h.log.Warn("NATS closed the connection: streams dial again", "error", nc.LastError())
}

// complain logs an error, unless it repeats the last one.
func (h *outageHandler) complain(err error) {
	if isHangUp(err) {
		return // the outage is logged by itself
	}
	kind, _, _ := strings.Cut(strings.ToLower(err.Error()), `"_r_.`) // each request from another account has its own reply subject
	h.mu.Lock()
	defer h.mu.Unlock()
	if kind != h.lastError {
		h.lastError = kind
		h.log.Warn("NATS complains", "error", err.Error())
	}
}
