// Package sock is what the tcp and local links share: a listener that opens only to the token from a
// join, and a connection made of several sockets, of which the first carries messages.
package sock

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"time"

	"github.com/penstock-go/penstock/internal/link"
)

// A socket opens with a hello: the magic, its index within the connection, and the token.
const (
	magic     = "penstock1"
	tokenSize = 26 // of rand.Text
	helloSize = len(magic) + 1 + tokenSize

	maxStrangers = 512 // sockets that have not said hello yet
)

var helloTimeout = 2 * time.Second // a variable for tests

// A Gate gives each incoming socket to the Conn that expects it.
type Gate struct {
	listener net.Listener
	refused  func(peer string, reason error)
	ctx      context.Context
	cancel   context.CancelFunc
	wg       sync.WaitGroup

	mu       sync.Mutex
	expected map[[sha256.Size]byte]*Conn // by the token's hash, so that a look-up's timing tells nothing
}

// NewGate takes over a listener. The function, which may be nil, hears of each refusal.
func NewGate(l net.Listener, refused func(peer string, reason error)) *Gate {
	g := &Gate{listener: l, refused: refused, expected: map[[sha256.Size]byte]*Conn{}}
	g.ctx, g.cancel = context.WithCancel(context.Background())
	g.wg.Go(g.serve)
	return g
}

// Close stops listening.
func (g *Gate) Close() error {
	g.cancel()
	err := g.listener.Close()
	g.wg.Wait()
	return err
}

var (
	errSilent  = fmt.Errorf("it sent no hello within %v", helloTimeout)
	errCrowded = fmt.Errorf("it sent no hello, and %d newer sockets were waiting", maxStrangers)
)

func (g *Gate) serve() {
	// Each socket takes the oldest one's place, so silent ones cannot keep a consumer out.
	var places [maxStrangers]context.CancelCauseFunc
	for i := 0; g.ctx.Err() == nil; {
		socket, err := g.listener.Accept()
		if err != nil { // closed, or out of descriptors for now
			select {
			case <-g.ctx.Done():
			case <-time.After(100 * time.Millisecond):
			}
			continue
		}
		if places[i] != nil {
			places[i](errCrowded)
		}
		ctx, cancel := context.WithCancelCause(g.ctx)
		places[i], i = cancel, (i+1)%maxStrangers
		g.wg.Go(func() {
			defer cancel(nil)
			if err := g.admit(ctx, socket); err != nil {
				peer := peerName(socket)
				socket.Close()
				if g.refused != nil && g.ctx.Err() == nil {
					g.refused(peer, err)
				}
			}
		})
	}
}

func (g *Gate) admit(ctx context.Context, socket net.Conn) error {
	ctx, cancel := context.WithTimeoutCause(ctx, helloTimeout, errSilent)
	defer cancel()
	var hello [helloSize]byte
	err := During(ctx, socket, func() error {
		n, err := io.ReadAtLeast(socket, hello[:], len(magic))
		if string(hello[:min(n, len(magic))]) != magic[:min(n, len(magic))] {
			return errors.New("it does not speak version 1 of the link's protocol")
		}
		if err == nil {
			_, err = io.ReadFull(socket, hello[n:])
		}
		if err != nil {
			return errors.New("it closed the connection without a hello")
		}
		return nil
	})
	if err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	limitStalls(socket)
	g.mu.Lock()
	c := g.expected[sha256.Sum256(hello[len(magic)+1:])]
	g.mu.Unlock()
	if c == nil || !c.adopt(int(hello[len(magic)]), socket) {
		return errors.New("its token is wrong, used or expired")
	}
	return nil
}

// NewToken returns the secret that opens one connection. The consumer makes it and puts it in its
// join, which only the producer may read: any of the stream's users may be able to read a reply.
func NewToken() string { return rand.Text()[:tokenSize] }

// Expect returns a connection that waits for n sockets that show the token.
func (g *Gate) Expect(n int, token string) (*Conn, error) {
	key := sha256.Sum256([]byte(token))
	g.mu.Lock()
	defer g.mu.Unlock()
	if len(token) != tokenSize || g.expected[key] != nil {
		return nil, fmt.Errorf("the join needs a new token of %d characters", tokenSize)
	}
	c := newConn(n)
	g.expected[key] = c
	c.forget = func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		delete(g.expected, key)
	}
	return c, nil
}

// Dial opens the n sockets of a connection.
func Dial(ctx context.Context, network, address, token string, n int) (*Conn, error) {
	c := newConn(n)
	dialer := net.Dialer{Timeout: 3 * time.Second, KeepAlive: -1}
	for i := range n {
		socket, err := dialer.DialContext(ctx, network, address)
		if err == nil {
			c.adopt(i, socket)
			if _, err = socket.Write(append(append([]byte(magic), byte(i)), token...)); err != nil {
				err = fmt.Errorf("%w: %w", link.ErrTurnedAway, err)
			}
		}
		if err != nil {
			c.Close()
			return nil, err
		}
	}
	return c, nil
}

// During runs f, which uses the socket, and cuts it short if ctx ends. The socket is then spoilt.
func During(ctx context.Context, socket net.Conn, f func() error) error {
	stop := context.AfterFunc(ctx, func() { _ = socket.SetDeadline(time.Unix(1, 0)) })
	err := f()
	if !stop() {
		return ctx.Err()
	}
	return err
}
