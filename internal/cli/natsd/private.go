package natsd

import (
	"log/slog"
	"net"
	"sync"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"golang.org/x/time/rate"

	"github.com/penstock-go/penstock/internal/host/sockowner"
	"github.com/penstock-go/penstock/internal/stream/natsclient"
)

// StartPrivate starts a server on a loopback address that admits only this user and root. It checks who owns each client's
// socket, so clients need no credentials.
func StartPrivate(host string, port int, log *slog.Logger) (*server.Server, error) {
	return startPrivate(&server.Options{Host: host, Port: port}, log)
}

func startPrivate(o *server.Options, log *slog.Logger) (*server.Server, error) {
	if !sockowner.Supported {
		log.Warn("this system does not say who owns a socket, so every user of this host can join: `penstock serve` with NATS_TOKEN keeps them out")
		return Start(o)
	}
	auth := &ownUserOnly{log: log, logLimit: rate.Sometimes{Interval: 10 * time.Second}, started: make(chan struct{})}
	defer close(auth.started)
	o.CustomClientAuthentication = auth
	s, err := Start(o)
	if err == nil {
		auth.address = s.Addr()
	}
	return s, err
}

type ownUserOnly struct {
	log      *slog.Logger
	logLimit rate.Sometimes
	started  chan struct{} // closed once address is set
	address  net.Addr
}

// Check implements server.Authentication.
func (o *ownUserOnly) Check(client server.ClientAuthentication) bool {
	<-o.started
	err := sockowner.CheckPeer(o.address, client.RemoteAddress())
	if err != nil {
		o.logLimit.Do(func() {
			o.log.Warn("NATS refused a client, as it admits only this user and root: to let others in, run `penstock serve` with NATS_TOKEN", "reason", err.Error())
		})
	}
	return err == nil
}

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
