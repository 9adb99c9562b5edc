package tcplink

import (
	"crypto/ed25519"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"

	"github.com/penstock-go/penstock/internal/base/tlspin"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/sock"
)

// An identity is this process's TLS key. It exists only in memory. A consumer pins the public key from the reply to its join.
type identity struct {
	public ed25519.PublicKey
	config *tls.Config
}

var ownIdentity = sync.OnceValues(func() (identity, error) {
	public, private, err := ed25519.GenerateKey(nil)
	if err != nil {
		return identity{}, err
	}
	config, err := tlspin.Server("penstock link", private)
	if err == nil {
		config.DynamicRecordSizingDisabled = true // small first records help web pages, and only slow frames down
	}
	return identity{public, config}, err
})

// A plaintextRule says which peers an end may talk to without TLS. The zero value is the strictest.
type plaintextRule int

const (
	toNobody plaintextRule = iota
	toLoopback
	toAnyone
)

func ruleOf(o link.Options) plaintextRule {
	switch {
	case o.RequireEncrypted:
		return toNobody
	case o.Plaintext:
		return toAnyone
	}
	return toLoopback
}

func (r plaintextRule) needsTLS(socket net.Conn) bool {
	return r != toAnyone && (r != toLoopback || !isLoopback(socket))
}

// Each end sends one byte that says whether it needs TLS on this socket. TLS is used if either end needs it. The join cannot
// decide this, because behind a proxy or a tunnel only one end may see a loopback address.
const (
	offerPlaintext = 'p'
	demandTLS      = 't'
)

func negotiate(socket net.Conn, rule plaintextRule) (useTLS bool, err error) {
	ours, theirs := byte(offerPlaintext), []byte{0}
	if rule.needsTLS(socket) {
		ours = demandTLS
	}
	if _, err = socket.Write([]byte{ours}); err == nil {
		_, err = io.ReadFull(socket, theirs)
	}
	return ours != offerPlaintext || theirs[0] != offerPlaintext, err
}

// upgrade returns the function that starts TLS on a new socket, if either end needs it.
func upgrade(rule plaintextRule, side func(net.Conn, *tls.Config) *tls.Conn, config *tls.Config) sock.Upgrade {
	return func(socket net.Conn) (net.Conn, error) {
		useTLS, err := negotiate(socket, rule)
		if err != nil || !useTLS {
			return socket, err
		}
		raw := &batchedSocket{Conn: socket}
		s := &tlsSocket{Conn: side(raw, config), raw: raw}
		if err := s.Handshake(); errors.Is(err, tlspin.ErrWrongKey) {
			return nil, fmt.Errorf("%s is not the producer that answered the join: %w", socket.RemoteAddr(), err)
		} else if err != nil {
			return nil, fmt.Errorf("TLS handshake: %w", err)
		}
		return s, nil
	}
}

const (
	recordBytes = 16 << 10 // the largest TLS record
	// batchBytes is how much ciphertext one system call writes; crypto/tls alone would make a call for each record. A batch is
	// small enough to stay in a core's cache between encryption and the kernel's copy.
	batchBytes = 256 << 10
)

type tlsSocket struct {
	*tls.Conn
	raw *batchedSocket
}

// Close skips TLS's close_notify, which could block on a frozen peer. The stream protocol's END already marks a clean end.
func (s *tlsSocket) Close() error { return s.raw.Close() }

// writeBatched encrypts the buffers, and writes their records in few system calls.
func (s *tlsSocket) writeBatched(buffers [][]byte) (err error) {
	err = s.raw.cork(true)
	for i := 0; i < len(buffers) && err == nil; i++ {
		_, err = s.Write(buffers[i])
	}
	return errors.Join(err, s.raw.cork(false))
}

// A batchedSocket is the socket under a TLS connection. While it is corked, it collects writes into batches.
type batchedSocket struct {
	net.Conn

	mu     sync.Mutex // a TLS read may write too, to send an alert
	corked bool
	unsent []byte
}

func (s *batchedSocket) Write(b []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.corked {
		return s.Conn.Write(b)
	}
	s.unsent = append(s.unsent, b...)
	if len(s.unsent) < batchBytes {
		return len(b), nil
	}
	return len(b), s.flush()
}

// cork starts or stops batching, and writes what has been collected so far.
func (s *batchedSocket) cork(on bool) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.corked = on
	return s.flush()
}

func (s *batchedSocket) flush() (err error) {
	if len(s.unsent) > 0 {
		_, err = s.Conn.Write(s.unsent)
	}
	s.unsent = s.unsent[:0]
	return err
}
