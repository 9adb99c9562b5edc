package stages

import (
	"log/slog"
	"os"
	"path/filepath"
	"slices"

	"github.com/nats-io/nats.go"

	"github.com/penstock-go/penstock/internal/config"
	"github.com/penstock-go/penstock/internal/stream/natsclient"
)

// Connect connects to NATS as the commands do, for [Publish] and [Subscribe]. An empty url means $NATS_URL, or
// else 127.0.0.1:4222.
//
// It reads NATS_TOKEN, NATS_USER, NATS_PASSWORD, NATS_CREDS, NATS_NKEY, NATS_CERT, NATS_KEY, NATS_CA and
// NATS_CONTEXT, and reconnects for ever. Unlike [nats.Connect], it accepts the TLS certificate of `penstock serve`,
// whose key it derives from the token. It must see the certificate first, so a server must be running, and
// [nats.RetryOnFailedConnect] has no effect. Other options override Connect's own. Its errors contain no secrets.
func Connect(url string, options ...nats.Option) (*nats.Conn, error) {
	client := natsclient.Config{URL: url, Name: filepath.Base(os.Args[0]), Log: slog.Default()}
	if err := client.Load(config.NewValues(config.Go), os.Getenv); err != nil {
		return nil, err
	}
	return client.Dial(append(slices.Clip(options), nats.RetryOnFailedConnect(false))...)
}
