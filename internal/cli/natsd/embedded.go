package natsd

import (
	"log/slog"
	"sync"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"

	"github.com/penstock-go/penstock/internal/stream/natsclient"
)

// Embedded is a private server that a producer runs at NATS's default address if no other server is there. Of several
// producers, the one that binds the port runs it. It is safe for concurrent use.
type Embedded struct {
	Log *slog.Logger

	mu      sync.Mutex
	running *server.Server
	closed  bool
}

// Start starts the server, unless it is running, it has been closed, or another process has the port.
func (e *Embedded) Start() {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.running != nil || e.closed {
		return
	}
	s, err := startPrivate(&server.Options{Host: "127.0.0.1", Port: nats.DefaultPort, ServerName: natsclient.EmbeddedName}, e.Log)
	if err != nil {
		e.Log.Debug("this process does not embed a NATS server", "reason", err.Error())
		return
	}
	e.running = s
	e.Log.Info("no NATS server was running, so this process embeds one, for this user on this host only", "url", nats.DefaultURL)
}

// Close stops the server, and makes Start do nothing.
func (e *Embedded) Close() {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.closed = true
	if e.running != nil {
		e.running.Shutdown()
	}
}
