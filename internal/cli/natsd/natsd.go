// Package natsd runs a NATS server in this process: for anyone (natsd.go), or for this user only (private.go), as a
// producer does when no server is running. Only commands and tests import it.
package natsd

import (
	"cmp"
	"fmt"
	"time"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/penstock-go/penstock/internal/stream/natsclient"
)

// Start returns a server that is ready for clients. A port of 0 asks for any free one.
func Start(o *server.Options) (*server.Server, error) {
	o.NoSigs = true
	// By default the first PING comes after two seconds, and nats.go fails if it is still authenticating then.
	o.DisableShortFirstPing = true
	o.AuthTimeout = cmp.Or(o.AuthTimeout, natsclient.HandshakeTimeout.Seconds())
	o.TLSTimeout = cmp.Or(o.TLSTimeout, natsclient.HandshakeTimeout.Seconds())
	if o.Port == 0 {
		o.Port = server.RANDOM_PORT
	}
	s, err := server.NewServer(o)
	if err != nil {
		return nil, fmt.Errorf("start a NATS server: %w", err)
	}
	fatal := make(fatalLogger, 1)
	s.SetLogger(fatal, false, false)
	s.Start() // it has opened its listener, or logged a fatal error, when it returns
	if len(fatal) == 0 && s.ReadyForConnections(time.Minute) {
		return s, nil
	}
	fatal.Fatalf("it was not ready within a minute") // ignored if there is an earlier error
	s.Shutdown()
	return nil, fmt.Errorf("start a NATS server: %s", <-fatal)
}

// A fatalLogger keeps the server's first fatal error, which is the only way to learn why it did not start.
type fatalLogger chan string

func (l fatalLogger) Fatalf(format string, args ...any) {
	select {
	case l <- fmt.Sprintf(format, args...):
	default:
	}
}

func (fatalLogger) Noticef(string, ...any) {}
func (fatalLogger) Warnf(string, ...any)   {}
func (fatalLogger) Errorf(string, ...any)  {}
func (fatalLogger) Debugf(string, ...any)  {}
func (fatalLogger) Tracef(string, ...any)  {}
