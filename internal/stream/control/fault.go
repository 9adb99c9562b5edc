package control

import (
	"errors"
	"fmt"
	"strings"

	"github.com/nats-io/nats.go"
)

// Fault returns an error if the connection can never serve the stream, and nil during a mere outage.
//
// The server reports a refused subject or subscription on the side, while the call itself succeeds. So both ends
// poll Fault, which also starts any redialling.
func (s Stream) Fault() error {
	nc := s.conn()
	closed, err := nc.IsClosed(), nc.LastError() // in this order, as the cause is set before the close
	switch {
	case closed && err == nil:
		return fmt.Errorf("%w: close it only after the pipeline has returned", nats.ErrConnectionClosed)
	case closed && s.redial.start(nc):
		return nil
	case closed && errors.Is(err, nats.ErrNoServers):
		return fmt.Errorf("%w, as it gave up reconnecting: %w: connect with stages.Connect, or with nats.MaxReconnects(-1)", nats.ErrConnectionClosed, err)
	case closed:
		return fmt.Errorf("%w after an error: %w: check the NATS server's log, and connect with stages.Connect, which is dialled again", nats.ErrConnectionClosed, err)
	case errors.Is(err, nats.ErrMaxSubscriptionsExceeded):
		// The server does not say which subscription it refused, so any may be missing.
		return fmt.Errorf("%w: raise max_subscriptions for this server, account or user: see docs/guides/nats.md", err)
	case errors.Is(err, nats.ErrPermissionViolation) && s.isNamedIn(err.Error()):
		return fmt.Errorf("%w: give this user the permissions in docs/guides/security.md", err)
	}
	return nil
}

// isNamedIn reports whether a server's error quotes a subject that the stream cannot do without.
func (s Stream) isNamedIn(text string) bool {
	for _, verb := range []string{VerbDescribe, VerbJoin, VerbCredit, VerbAnnounce} {
		if strings.Contains(text, `"`+s.Subject(verb)+`"`) {
			return true
		}
	}
	_, id, found := strings.Cut(text, `"`+s.Subject(verbReply)+".")
	return found && !strings.Contains(id, ".")
}
