// Package sock holds the socket code that the tcp and local links share. listener.go dials and accepts sockets, and admits only
// those that present the token from a join. conn.go groups them into a connection, whose first socket carries messages.
package sock

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/time/rate"

	"github.com/penstock-go/penstock/internal/link"
)

// A client first sends magic. After the Upgrade it sends its hello: the socket's index within the connection, and the token.
const (
	magic     = "penstock2"
	tokenSize = 26 // of rand.Text
	helloSize = 1 + tokenSize

	maxPending = 512 // sockets that have not sent their hello yet
)

// An Upgrade may wrap a new socket in TLS before the token is sent. Closing the wrapper must close the socket.
type Upgrade func(net.Conn) (net.Conn, error)

// NoUpgrade leaves a socket as it is.
func NoUpgrade(socket net.Conn) (net.Conn, error) { return socket, nil }

var helloTimeout = 2 * time.Second // a variable for tests

// A Listener passes each incoming socket to the Conn that expects its token.
type Listener struct {
	listener net.Listener
	upgrade  Upgrade
	refused  func(peer string, reason error)
	ctx      context.Context
	cancel   context.CancelFunc
	wg       sync.WaitGroup

	mu       sync.Mutex
	expected map[string]*Conn // by the token's hash
}

// NewListener takes ownership of inner. refused, if not nil, is called for each socket that is rejected.
func NewListener(inner net.Listener, upgrade Upgrade, refused func(peer string, reason error)) *Listener {
	l := &Listener{listener: inner, upgrade: upgrade, refused: refused, expected: map[string]*Conn{}}
	l.ctx, l.cancel = context.WithCancel(context.Background())
	l.wg.Go(l.serve)
	return l
}

// StopListening implements link.Listener. Conns that have all their sockets keep working.
func (l *Listener) StopListening() {
	l.cancel()
	_ = l.listener.Close() // it fails only the second time
	l.wg.Wait()
}

// Close implements link.Listener.
func (l *Listener) Close() error {
	l.StopListening()
	return nil
}

var (
	errHelloTimeout   = fmt.Errorf("it sent no hello within %v", helloTimeout)
	errTooManyPending = fmt.Errorf("it sent no hello, and %d newer sockets were waiting", maxPending)
)

func (l *Listener) serve() {
	// When too many sockets are pending, a new one evicts the oldest. So silent sockets cannot lock a consumer out.
	var pending [maxPending]context.CancelCauseFunc
	retry := rate.NewLimiter(rate.Every(100*time.Millisecond), 1)
	for i := 0; l.ctx.Err() == nil; {
		socket, err := l.listener.Accept()
		if err != nil { // the listener is closed, or the process has run out of file descriptors
			_ = retry.Wait(l.ctx) // the loop's condition handles cancellation
			continue
		}
		if pending[i] != nil {
			pending[i](errTooManyPending)
		}
		ctx, cancel := context.WithCancelCause(l.ctx)
		pending[i], i = cancel, (i+1)%maxPending
		l.wg.Go(func() {
			defer cancel(nil)
			if err := l.admit(ctx, socket); err != nil {
				peer := peerName(socket)
				socket.Close()
				if l.refused != nil && l.ctx.Err() == nil {
					l.refused(peer, err)
				}
			}
		})
	}
}

func (l *Listener) admit(ctx context.Context, socket net.Conn) error {
	ctx, cancel := context.WithTimeoutCause(ctx, helloTimeout, errHelloTimeout)
	defer cancel()
	limitStalls(socket)
	var hello [helloSize]byte
	upgraded := socket
	err := WithContext(ctx, socket, func() (err error) {
		var opening [len(magic)]byte
		n, err := io.ReadFull(socket, opening[:])
		if string(opening[:n]) != magic[:n] {
			return errors.New("it does not speak version 2 of the link's protocol")
		}
		if err == nil {
			upgraded, err = l.upgrade(socket)
		}
		if err == nil {
			_, err = io.ReadFull(upgraded, hello[:])
		}
		if err != nil {
			return fmt.Errorf("it sent no hello: %w", err)
		}
		return nil
	})
	if err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	l.mu.Lock()
	c := l.expected[Token(hello[1:]).Hash()]
	l.mu.Unlock()
	if c == nil || !c.adopt(int(hello[0]), upgraded) {
		return errors.New("its token is wrong, used or expired")
	}
	return nil
}

// A Token is the secret that authenticates one connection. The consumer creates it, and sends it only on the sockets.
type Token string

// NewToken returns a random token.
func NewToken() Token { return Token(rand.Text()[:tokenSize]) }

// Hash returns the token's SHA-256 in hexadecimal. A join carries only the hash, so reading NATS does not reveal the token.
func (t Token) Hash() string {
	sum := sha256.Sum256([]byte(t))
	return hex.EncodeToString(sum[:])
}

// Expect returns a connection that waits for n sockets, each of which must present the token with the given hash.
func (l *Listener) Expect(n int, hash string) (*Conn, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(hash) != 2*sha256.Size || l.expected[hash] != nil {
		return nil, errors.New("the join needs the SHA-256 of a new token")
	}
	c := newConn(n)
	l.expected[hash] = c
	c.forget = func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		delete(l.expected, hash)
	}
	return c, nil
}

// Dial opens the n sockets of a connection. It opens them concurrently, because each may take several round trips.
func Dial(ctx context.Context, network, address string, upgrade Upgrade, token Token, n int) (*Conn, error) {
	c := newConn(n)
	c.dialed = make([]net.Conn, n)
	group, ctx := errgroup.WithContext(ctx)
	for i := range n {
		group.Go(func() error {
			dialer := net.Dialer{Timeout: 3 * time.Second, KeepAlive: -1}
			socket, err := dialer.DialContext(ctx, network, address)
			if err != nil {
				return err
			}
			var upgraded net.Conn
			err = WithContext(ctx, socket, func() (err error) {
				if _, err = io.WriteString(socket, magic); err == nil {
					upgraded, err = upgrade(socket)
				}
				if err == nil {
					_, err = upgraded.Write(append([]byte{byte(i)}, token...))
				}
				return err
			})
			if err != nil {
				socket.Close()
				return fmt.Errorf("%w: %w", link.ErrRejected, err)
			}
			c.dialed[i] = socket
			c.adopt(i, upgraded)
			return nil
		})
	}
	if err := group.Wait(); err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

// WithContext runs f, which does I/O on the socket, and interrupts it if ctx ends. The socket is unusable after that.
func WithContext(ctx context.Context, socket net.Conn, f func() error) error {
	stop := context.AfterFunc(ctx, func() { _ = socket.SetDeadline(time.Unix(1, 0)) })
	err := f()
	if !stop() {
		return ctx.Err()
	}
	return err
}
