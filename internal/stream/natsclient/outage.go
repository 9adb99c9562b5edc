package natsclient

import (
	"errors"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
)

// EmbeddedName is the name of a server that runs inside a producer, and ends with that producer.
const EmbeddedName = "penstock-embedded"

// quietOutage is how long NATS may be unreachable before that is logged. It hides the harmless cases: a failover in a
// cluster, another producer taking over the embedded server, and a consumer that is about to end with its producer.
const quietOutage = time.Second

// An outageHandler logs one connection's outages and errors.
type outageHandler struct {
	config   *Config
	embedded atomic.Bool // the last server was an embedded one

	mu        sync.Mutex
	pending   *time.Timer // will log the current outage; nil while connected
	logged    bool        // the current outage has been logged
	lastError string
}

func (h *outageHandler) options() []nats.Option {
	return []nats.Option{
		nats.NoCallbacksAfterClientClose(), nats.DisconnectErrHandler(h.disconnected), nats.ReconnectHandler(h.reconnected),
		nats.ReconnectToServer(h.beforeAttempt), nats.ReconnectErrHandler(h.attemptFailed), nats.ClosedHandler(h.closed),
		nats.ErrorHandler(func(_ *nats.Conn, _ *nats.Subscription, err error) { h.logError(err) }),
	}
}

func (h *outageHandler) disconnected(nc *nats.Conn, _ error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.pending == nil {
		h.pending = time.AfterFunc(quietOutage, func() { h.logOutage(nc) })
	}
}

func (h *outageHandler) logOutage(nc *nats.Conn) {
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
		h.config.Log.Warn("NATS is unreachable: frames keep flowing, but no consumer can join until it is back")
	case h.config.ReceiveOnly:
		h.config.Log.Info("the producer that embedded the NATS server has ended: the next one will start another")
	default:
		h.config.Log.Warn("the producer that embedded the NATS server has ended, so nobody can join until another starts: `penstock serve` runs one that stays")
	}
}

func (h *outageHandler) reconnected(*nats.Conn) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.pending != nil {
		h.pending.Stop()
	}
	if h.logged {
		h.config.Log.Info("NATS is back")
	}
	h.pending, h.logged, h.lastError = nil, false, ""
}

// beforeAttempt is the only callback that is told which server was lost. It lets nats.go choose the next one.
func (h *outageHandler) beforeAttempt(_ []nats.Server, last nats.ServerInfo) (*nats.Server, time.Duration) {
	embedded := last.Name == EmbeddedName
	h.embedded.Store(embedded)
	if embedded && h.config.Embed != nil && h.config.URL == "" { // any other server may be restarting, and needs its port
		h.config.Embed()
	}
	return nil, 0
}

// attemptFailed logs the error if a server is reachable, but refuses this client.
func (h *outageHandler) attemptFailed(_ *nats.Conn, err error) {
	if _, unreachable := errors.AsType[*net.OpError](err); !unreachable {
		h.logError(err)
	}
}

func (h *outageHandler) closed(nc *nats.Conn) {
	h.config.Log.Warn("NATS closed the connection: streams dial again", "error", nc.LastError())
}

// logError logs an error, unless it repeats the last one.
func (h *outageHandler) logError(err error) {
	if isHangUp(err) {
		return // logOutage covers this
	}
	kind, _, _ := strings.Cut(strings.ToLower(err.Error()), `"_r_.`) // each request from another account has its own reply subject
	h.mu.Lock()
	defer h.mu.Unlock()
	if kind != h.lastError {
		h.lastError = kind
		h.config.Log.Warn("NATS reported an error", "error", err.Error())
	}
}
