package natsclient

import (
	"crypto/ed25519"
	"crypto/pbkdf2"
	"crypto/sha256"
	"crypto/tls"
	"errors"
	"fmt"
	"net"

	"github.com/nats-io/nats.go"

	"github.com/penstock-go/penstock/internal/base/tlspin"
	"github.com/penstock-go/penstock/internal/host/sockowner"
)

// ServeName is the name in the certificate of `penstock serve`.
const ServeName = "penstock serve"

// ServeKey returns the TLS key of a `penstock serve` that has the token. The key is derived from the token, so a
// client needs only the URL to pin it. A server that restarts, even in a new container, has the same key.
//
// Anyone who connects sees the public key, and could test guesses at the token against it. That is infeasible for
// the 128-bit tokens that serve generates. For a token that a user chose, PBKDF2 at OWASP's work factor makes each guess slow.
func ServeKey(token string) (ed25519.PrivateKey, error) {
	seed, err := pbkdf2.Key(sha256.New, token, []byte("penstock serve: TLS key"), 600_000, ed25519.SeedSize)
	if err != nil {
		return nil, fmt.Errorf("derive the TLS key from the token: %w", err)
	}
	return ed25519.NewKeyFromSeed(seed), nil
}

// isServe reports whether a dial failed on the certificate of a `penstock serve`.
func isServe(err error) bool {
	untrusted, ok := errors.AsType[*tls.CertificateVerificationError](err)
	return ok && untrusted.UnverifiedCertificates[0].Subject.CommonName == ServeName
}

// pin accepts only the server with that key, on reconnections too.
func pin(key ed25519.PrivateKey) nats.Option {
	return nats.Secure(tlspin.Client(key.Public().(ed25519.PublicKey)))
}

// A defaultServerDialer dials the default address, and checks who owns the server. Any user of the host could have taken
// that port first, and a server's owner can join its streams and see its clients' credentials.
type defaultServerDialer struct{}

func (defaultServerDialer) Dial(network, address string) (net.Conn, error) {
	socket, err := net.DialTimeout(network, address, nats.DefaultTimeout)
	if err != nil || !sockowner.Supported {
		return socket, err
	}
	if server := socket.RemoteAddr().(*net.TCPAddr); server.IP.IsLoopback() { // a reconnection may go to a remote node of the cluster
		if err := sockowner.CheckServer(server); err != nil {
			socket.Close()
			return nil, err
		}
	}
	return socket, nil
}
