// Package tlspin sets up TLS 1.3 with public-key pinning: the client knows the server's key. Neither needs a
// certificate authority, a host name or a correct clock.
package tlspin

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"time"
)

// ErrWrongKey is the client's handshake error if the server has another key.
var ErrWrongKey = errors.New("the TLS server does not have the pinned key")

// Server returns the configuration of a server with a self-signed certificate of that name.
func Server(name string, key ed25519.PrivateKey) (*tls.Config, error) {
	template := &x509.Certificate{
		Subject:   pkix.Name{CommonName: name},
		NotBefore: time.Unix(0, 0),
		NotAfter:  time.Date(9999, 12, 31, 23, 59, 59, 0, time.UTC), // RFC 5280's "no expiry"
	}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return nil, fmt.Errorf("make a TLS certificate: %w", err)
	}
	return &tls.Config{
		MinVersion:             tls.VersionTLS13,
		Certificates:           []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: key}},
		SessionTicketsDisabled: true,
	}, nil
}

// Client returns the configuration of a client that accepts only the server with that key.
func Client(pinned ed25519.PublicKey) *tls.Config {
	return &tls.Config{
		MinVersion: tls.VersionTLS13,
		// This skips checking the chain and the name. The handshake still proves that the server holds its certificate's key.
		InsecureSkipVerify: true,
		VerifyConnection: func(state tls.ConnectionState) error {
			if !pinned.Equal(state.PeerCertificates[0].PublicKey) {
				return ErrWrongKey
			}
			return nil
		},
	}
}
