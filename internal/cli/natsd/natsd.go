// Package natsd runs a NATS server in this process. Only commands and tests import it.
package natsd

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/penstock-go/penstock/internal/stream/natsclient"
)

// Start returns a server that is ready for clients. A port of 0 asks for any free one.
func Start(o *server.Options) (*server.Server, error) {
	o.NoSigs = true
	// The first PING would come after two seconds, and nats.go gives up on one that comes before it is admitted.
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
	fatal := make(logger, 1)
	s.SetLogger(fatal, false, false)
	s.Start()
	for deadline := time.Now().Add(time.Minute); err == nil; {
		select {
		case err = <-fatal:
		default:
			if s.ReadyForConnections(50 * time.Millisecond) {
				return s, nil
			}
			if time.Now().After(deadline) {
				err = errors.New("it did not come up")
			}
		}
	}
	s.Shutdown()
	return nil, fmt.Errorf("start a NATS server: %w", err)
}

// A logger keeps only the server's first fatal error, which is the one way to learn why it did not start.
type logger chan error

func (l logger) Fatalf(format string, args ...any) {
	select {
	case l <- errors.New(fmt.Sprintf(format, args...)): //nolint:staticcheck // the format is the server's, and may not suit Errorf
	default:
	}
}

func (logger) Noticef(string, ...any) {}
func (logger) Warnf(string, ...any)   {}
func (logger) Errorf(string, ...any)  {}
func (logger) Debugf(string, ...any)  {}
func (logger) Tracef(string, ...any)  {}
