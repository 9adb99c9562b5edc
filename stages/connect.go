package stages

import (
	"log/slog"
	"os"
	"path/filepath"

	"github.com/nats-io/nats.go"

	"github.com/penstock-go/penstock/internal/stream/natsclient"
)

// Connect connects to NATS as the commands do, for [Publish] and [Subscribe]. An empty url means $NATS_URL, or
// else 127.0.0.1:4222.
//
// It reads NATS_TOKEN, NATS_USER, NATS_PASSWORD, NATS_CREDS, NATS_NKEY, NATS_CERT, NATS_KEY, NATS_CA and
// NATS_CONTEXT, and reconnects for ever. Unlike [nats.Connect], it trusts the TLS of `penstock serve`, whose key it pins
// by the token. That takes an answer from the server, so one must be running: [nats.RetryOnFailedConnect] has no
// effect. Other options override Connect's own. Its errors hold no secret.
func Connect(url string, options ...nats.Option) (*nats.Conn, error) {
	config := natsclient.Config{URL: url}
	defaults, err := config.Options(filepath.Base(os.Args[0]), os.Getenv, slog.Default())
	if err != nil {
		return nil, config.InVariables(err)
	}
	nc, err := config.Dial(append(append(defaults, options...), nats.RetryOnFailedConnect(false)))
	if err != nil {
		return nil, config.InVariables(config.Explain(err))
	}
	return nc, nil
}
