package natsclient

import (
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

	"github.com/nats-io/nats.go"

	"github.com/penstock-go/penstock/internal/base/tlspin"
	"github.com/penstock-go/penstock/internal/host/sockowner"
)

// Dial connects. Pass its error to [Config.Explain] before showing it.
func (c *Config) Dial(options []nats.Option) (*nats.Conn, error) {
	nc, err := dial(c.Address(), options)
	// With several URLs the error is only that of the last one tried, which may just be down.
	if !isServe(err) && (err == nil || !strings.Contains(c.URL, ",")) {
		return nc, err
	}
	// No authority vouches for `penstock serve`: the token does. So far that server has been told nothing.
	key, keyErr := ServeKey(c.token())
	if keyErr != nil {
		return nil, keyErr
	}
	nc, pinnedErr := dial(c.Address(), append(slices.Clip(options), pin(key)))
	if pinnedErr == nil || isServe(err) {
		return nc, pinnedErr
	}
	return nil, err
}

// HandshakeTimeout is how long a slow server may take to admit a client: its host may be busy, or a crowd of clients
// may be starting at once.
const HandshakeTimeout = 10 * time.Second

// dial first tries with nats.go's two seconds, so that a dead node of a cluster is soon passed over.
func dial(urls string, options []nats.Option) (*nats.Conn, error) {
	nc, err := nats.Connect(urls, options...)
	if isSilence(err) {
		// A server with handshake_first greets nobody before TLS.
		nc, err := nats.Connect(urls, append(slices.Clip(options), nats.TLSHandshakeFirst())...)
		if _, plain := errors.AsType[tls.RecordHeaderError](err); !plain && !isSilence(err) {
			return nc, err
		}
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return nats.Connect(urls, append(slices.Clip(options), nats.Timeout(HandshakeTimeout))...)
	}
	return nc, err
}

// isSilence reports whether a server took the connection, but did not greet it.
func isSilence(err error) bool {
	op, _ := errors.AsType[*net.OpError](err)
	return op != nil && op.Op == "read" && op.Timeout() || isHangUp(err) || errors.Is(err, nats.ErrNoInfoReceived)
}

func isHangUp(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE)
}

// IsAbsent reports whether an error from [Config.Dial] means that no server is there, or that it was just ending.
func IsAbsent(err error) bool {
	return errors.Is(err, nats.ErrNoServers) || isHangUp(err) && !errors.Is(err, nats.ErrTLS)
}

// token returns the first token in the URLs, or else the one that was given apart, as nats.go would.
func (c *Config) token() string {
	for _, m := range userInfo.FindAllStringSubmatch(c.URL, -1) {
		if token, err := url.PathUnescape(m[1]); err == nil && !strings.Contains(m[1], ":") {
			return token
		}
	}
	return c.Token
}

// Explain adds advice to an error from [Config.Dial], and takes the secrets out.
func (c *Config) Explain(err error) error {
	advice := "start one with `penstock serve`, or name the right one in NATS_URL"
	cause := strings.ToLower(err.Error())
	record, notTLS := errors.AsType[tls.RecordHeaderError](err)
	switch denied := strings.Contains(cause, "authorization"); {
	case errors.Is(err, tlspin.ErrWrongKey):
		advice = "the token is missing or wrong, or that is not your server: set NATS_URL to the whole URL that `penstock serve` printed"
	case errors.Is(err, sockowner.ErrOtherUser):
		advice = "to trust that user with your frames and credentials, name the server in NATS_URL; else run `penstock serve` on another port"
	case errors.Is(err, nats.ErrSecureConnWanted):
		advice = "for a server without TLS, write nats:// in place of tls://, and give no TLS setting"
	case strings.Contains(cause, nats.MAX_CONNECTIONS_ERR) || strings.Contains(cause, nats.MAX_ACCOUNT_CONNECTIONS_ERR):
		advice = "raise max_connections for the server or the account, or stop other clients"
	case notTLS && string(record.RecordHeader[:]) == "INFO ":
		advice = "this server does not have handshake_first: leave --tlsfirst out, and tls_first in a context"
	case notTLS && string(record.RecordHeader[:]) == "-ERR ":
		advice = "the server refused the connection before TLS, as it does at max_connections or connection_rate_limit: see its log"
	case denied && c.token()+c.User+c.Creds+c.NKey == "" && !strings.Contains(c.URL, "@"):
		advice = "give its token, password, --creds or --nkey; a server that Penstock runs with no token admits only its own user and root"
	case denied:
		advice = "check the token, password, --creds or --nkey"
	case isHangUp(err):
		advice = "the server hung up, as it does at max_connections, or for a --tlscert that is missing or that it does not accept: see its log"
	case strings.Contains(cause, "tls") || strings.Contains(cause, "x509"):
		advice = "check --tlsca, --tlscert and --tlskey"
	case isSilence(err):
		advice = "something listens there, but does not answer: check that it is a NATS server's client port, and that the server is not frozen"
	}
	text := fmt.Sprintf("cannot connect to NATS at %s: %v: %s", c.Address(), err, advice)
	for _, secret := range userInfo.FindAllStringSubmatch(c.URL, -1) { // a URL that does not parse is quoted whole
		text = strings.ReplaceAll(text, secret[1]+"@", "…@")
	}
	return errors.New(text)
}

var userInfo = regexp.MustCompile(`(?:^|,)\s*(?:\w+://)?([^,]+)@`)
