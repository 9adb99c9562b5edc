package natsclient

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/url"
	"os"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/cenkalti/backoff/v7"
	"github.com/nats-io/nats.go"

	"github.com/penstock-go/penstock/internal/base/tlspin"
	"github.com/penstock-go/penstock/internal/config"
	"github.com/penstock-go/penstock/internal/host/sockowner"
)

// Dial connects once. The given options override the Config's own. Its error gives advice, and contains no secrets.
func (c *Config) Dial(options ...nats.Option) (*nats.Conn, error) {
	nc, err := c.dialOrPin(slices.Concat(c.options, options))
	if err != nil {
		return nil, c.explain(err)
	}
	return nc, nil
}

// DialOrWait is Dial, except when no URL was given and no server is at the default address. Then it starts one, if
// Embed is set, and retries until the timeout, which is 30 seconds if it is 0.
func (c *Config) DialOrWait(ctx context.Context, timeout time.Duration) (*nats.Conn, error) {
	nc, err := c.Dial()
	if c.URL != "" || !isAbsent(err) {
		return nc, err
	}
	if c.Embed == nil {
		c.Log.Info("no NATS server yet: waiting for a producer on this host to start one", "url", nats.DefaultURL)
	}
	_, _ = backoff.Retry(ctx, func() (any, error) { // err keeps the last attempt's error, without backoff's wrapping
		if c.Embed != nil {
			c.Embed() // on every attempt, as another producer's server may have started and ended meanwhile
		}
		if nc, err = c.Dial(); isAbsent(err) {
			return nil, err
		}
		return nil, nil
	}, backoff.WithBackOff(backoff.NewConstantBackOff(100*time.Millisecond)), backoff.WithMaxElapsedTime(cmp.Or(timeout, 30*time.Second)))
	return nc, err
}

// dialOrPin connects. If the server is a `penstock serve`, whose certificate no authority has signed, it connects
// again and accepts only the key that the token gives. The first attempt has sent that server no credentials.
func (c *Config) dialOrPin(options []nats.Option) (*nats.Conn, error) {
	nc, err := dial(c.address(), options)
	// With several URLs, the error is only that of the last one tried, so any error may hide a `penstock serve`.
	if !isServe(err) && (err == nil || !strings.Contains(c.URL, ",")) {
		return nc, err
	}
	key, keyErr := ServeKey(c.effectiveToken())
	if keyErr != nil {
		return nil, keyErr
	}
	nc, pinnedErr := dial(c.address(), append(slices.Clip(options), pin(key)))
	if pinnedErr == nil || isServe(err) {
		return nc, pinnedErr
	}
	return nil, err
}

func (c *Config) address() string { return cmp.Or(c.URL, nats.DefaultURL) }

// HandshakeTimeout is how long a slow server may take to admit a client: its host may be busy, or many clients
// may be starting at once.
const HandshakeTimeout = 10 * time.Second

// dial makes up to three attempts, each with different options. The first has nats.go's timeout of two seconds, so that
// a dead node of a cluster is skipped quickly. The second is for a server with handshake_first, which sends no greeting
// before TLS. The third is for a slow server.
func dial(urls string, options []nats.Option) (*nats.Conn, error) {
	nc, err := nats.Connect(urls, options...)
	if isSilence(err) {
		nc, err := nats.Connect(urls, append(slices.Clip(options), nats.TLSHandshakeFirst())...)
		if _, notTLS := errors.AsType[tls.RecordHeaderError](err); !notTLS && !isSilence(err) {
			return nc, err
		}
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return nats.Connect(urls, append(slices.Clip(options), nats.Timeout(HandshakeTimeout))...)
	}
	return nc, err
}

// isSilence reports whether a server accepted the connection, but sent no greeting.
func isSilence(err error) bool {
	op, _ := errors.AsType[*net.OpError](err)
	return op != nil && op.Op == "read" && op.Timeout() || isHangUp(err) || errors.Is(err, nats.ErrNoInfoReceived)
}

func isHangUp(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE)
}

// isAbsent reports whether no server is there, or the server was shutting down.
func isAbsent(err error) bool {
	return errors.Is(err, nats.ErrNoServers) || isHangUp(err) && !errors.Is(err, nats.ErrTLS)
}

// The parts of a list of URLs that may be secret.
var (
	userInfo = regexp.MustCompile(`(?:^|,)\s*(?:\w+://)?([^,]+)@`)
	query    = regexp.MustCompile(`\?[^,]+`)
)

// effectiveToken returns the token that nats.go uses: the first one in the URLs, or else the token option.
func (c *Config) effectiveToken() string {
	for _, m := range userInfo.FindAllStringSubmatch(c.URL, -1) {
		if token, err := url.PathUnescape(m[1]); err == nil && !strings.Contains(m[1], ":") {
			return token
		}
	}
	return c.token
}

// errMaxConnections matches a server's refusal during the handshake. nats.ErrMaxConnectionsExceeded does not, as it is
// worded differently.
var errMaxConnections = errors.New("nats: " + nats.MAX_CONNECTIONS_ERR)

// A dialError works with errors.Is, but cannot be unwrapped, as the text of its cause may contain a secret.
type dialError struct {
	text  string
	cause error
}

func (e dialError) Error() string        { return e.text }
func (e dialError) Is(target error) bool { return errors.Is(e.cause, target) }

// explain adds advice to an error, and removes the secrets.
func (c *Config) explain(err error) error {
	name := c.syntax.Name
	credentials := "token, password, " + name(config.Creds) + " or " + name(config.NKey)
	advice := "start one with `penstock serve`, or name the right one in NATS_URL"
	if c.ReceiveOnly && c.URL == "" {
		advice = "start the producer, which runs a server here; or " + advice
	}
	record, notTLS := errors.AsType[tls.RecordHeaderError](err)
	op, _ := errors.AsType[*net.OpError](err)
	switch denied := errors.Is(err, nats.ErrAuthorization); {
	case errors.Is(err, tlspin.ErrWrongKey):
		advice = "the token is missing or wrong, or that is not your server: set NATS_URL to the whole URL that `penstock serve` printed"
	case errors.Is(err, sockowner.ErrOtherUser):
		advice = "to trust that user with your frames and credentials, name the server in NATS_URL; otherwise run `penstock serve` on another port"
	case errors.Is(err, nats.ErrSecureConnWanted):
		advice = "for a server without TLS, write nats:// in place of tls://, and give no TLS setting"
	case errors.Is(err, errMaxConnections) || errors.Is(err, nats.ErrMaxAccountConnectionsExceeded):
		advice = "raise max_connections for the server or the account, or stop other clients"
	case notTLS && string(record.RecordHeader[:]) == "INFO ":
		advice = "this server does not have handshake_first: leave " + name(config.TLSFirst) + " out, and remove tls_first from any context"
	case notTLS && string(record.RecordHeader[:]) == "-ERR ":
		advice = "the server refused the connection before TLS, as it does at max_connections or connection_rate_limit: see its log"
	case denied && c.token+c.user+c.creds+c.nkey == "" && !strings.Contains(c.URL, "@"):
		advice = "give its " + credentials + "; a server that Penstock runs with no token admits only its own user and root"
	case denied:
		advice = "check the " + credentials
	case isHangUp(err):
		advice = "the server hung up, as it does at max_connections, or if " + name(config.TLSCert) + " is missing or not accepted: see its log"
	case errors.Is(err, nats.ErrTLS) || op != nil && op.Op == "remote error": // crypto/tls reports the peer's alerts this way
		advice = "check " + name(config.TLSCA) + ", " + name(config.TLSCert) + " and " + name(config.TLSKey)
	case isSilence(err):
		advice = "something listens there, but does not answer: check that it is a NATS server's client port, and that the server is not frozen"
	}
	if bad, ok := errors.AsType[*url.Error](err); ok && !strings.Contains(bad.URL, "@") { // the "port" may be a password
		return dialError{"cannot connect to NATS at a URL that cannot be parsed: write it as nats://HOST:PORT, or nats://USER:PASSWORD@HOST:PORT", err}
	}
	text := fmt.Sprintf("cannot connect to NATS at %s: %v: %s", c.address(), err, advice)
	for _, secret := range userInfo.FindAllStringSubmatch(c.URL, -1) { // nats.go quotes the whole of a URL that it cannot parse
		text = strings.ReplaceAll(text, secret[1]+"@", "…@")
	}
	for _, secret := range query.FindAllString(c.URL, -1) {
		text = strings.ReplaceAll(text, secret, "?…")
	}
	return dialError{text, err}
}
