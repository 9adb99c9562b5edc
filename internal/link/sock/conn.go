package sock

import (
	"bufio"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/link"
)

const (
	maxUnsent = 16 * flow.MaxMessage
	// lingerTimeout is how long Close waits for queued messages to be written to the socket.
	lingerTimeout = 100 * time.Millisecond
)

// A Conn holds the sockets and goroutines of one end of a connection. It implements link.Conn.
type Conn struct {
	// Sockets is filled in once Dial has returned, or Establish calls prepare. After Start, only the Conn may use Sockets[0].
	Sockets []net.Conn
	dialed  []net.Conn // at the consumer: the same sockets, without TLS

	ctx      context.Context
	cancel   context.CancelCauseFunc
	complete chan struct{} // closed when no socket is missing
	forget   func()        // removes the token from the Listener
	active   sync.WaitGroup
	writing  sync.WaitGroup
	closing  sync.Once
	breaking sync.Once
	wake     link.Wakeup // there are messages to write
	room     link.Wakeup // the queue of messages has been emptied

	mu      sync.Mutex
	missing int
	events  link.Events
	unsent  []byte
	cleanup []func()
}

func newConn(n int) *Conn {
	c := &Conn{Sockets: make([]net.Conn, n), missing: n, complete: make(chan struct{}), wake: make(link.Wakeup, 1), room: make(link.Wakeup, 1)}
	c.ctx, c.cancel = context.WithCancelCause(context.Background())
	return c
}

func (c *Conn) adopt(i int, socket net.Conn) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ctx.Err() != nil || i >= len(c.Sockets) || c.Sockets[i] != nil {
		return false
	}
	c.Sockets[i] = socket
	if c.missing--; c.missing == 0 {
		close(c.complete)
	}
	return true
}

// Context ends when Close is called.
func (c *Conn) Context() context.Context { return c.ctx }

// Enter makes Close wait until Exit is called. It returns false if Close has already been called.
func (c *Conn) Enter() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ctx.Err() != nil {
		return false
	}
	c.active.Add(1)
	return true
}

// Exit ends what Enter began.
func (c *Conn) Exit() { c.active.Done() }

// Go runs f in a goroutine that Close waits for. An error from f breaks the connection.
func (c *Conn) Go(f func() error) {
	if c.Enter() {
		go func() {
			defer c.Exit()
			c.fail(f())
		}()
	}
}

// Consume calls handle with each value from queue, in a goroutine started by c.Go, until c is closed or handle fails.
func Consume[T any](c *Conn, queue <-chan T, handle func(T) error) {
	c.Go(func() (err error) {
		for err == nil {
			select {
			case value := <-queue:
				err = handle(value)
			case <-c.ctx.Done():
				return nil
			}
		}
		return err
	})
}

// Defer makes Close call f after all goroutines have stopped, in reverse order of Defer. Call it between Enter and Exit, or
// before the Conn is shared.
func (c *Conn) Defer(f func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.cleanup = append(c.cleanup, f)
}

// fail reports the first non-nil error to Events.Broken, unless Close has been called.
func (c *Conn) fail(err error) {
	if err == nil || !c.Enter() {
		return
	}
	defer c.Exit()
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		err = errors.New("the peer closed the connection")
	}
	c.breaking.Do(func() { c.events.Broken(err) })
}

// Start starts sending and receiving messages.
func (c *Conn) Start(events link.Events) {
	c.mu.Lock()
	c.events = events
	if c.ctx.Err() == nil {
		c.writing.Go(c.writeMessages)
	}
	c.mu.Unlock()
	c.Go(c.readMessages)
}

// Send implements link.Conn.
func (c *Conn) Send(message []byte) { c.enqueue(message, maxUnsent) }

// Deliver implements link.Conn. It leaves half of the queue to Send.
func (c *Conn) Deliver(ctx context.Context, message []byte) error {
	for !c.enqueue(message, maxUnsent/2) {
		if err := c.room.Wait(ctx, c.ctx); err != nil {
			return err
		}
	}
	return nil
}

func (c *Conn) enqueue(message []byte, limit int) bool {
	c.mu.Lock()
	fits := len(c.unsent) < limit
	if fits {
		c.unsent = appendMessage(c.unsent, message)
	}
	c.mu.Unlock()
	c.wake.Signal()
	return fits
}

// appendMessage appends a message in its wire format: a 16-bit length, then the bytes.
func appendMessage(b, message []byte) []byte {
	return append(binary.LittleEndian.AppendUint16(b, uint16(len(message))), message...)
}

func (c *Conn) writeMessages() {
	var batch []byte
	for last := false; !last; {
		last = c.wake.Wait(context.Background(), c.ctx) != nil // after Close, write what is still queued
		c.mu.Lock()
		batch, c.unsent = c.unsent, batch[:0]
		c.mu.Unlock()
		if len(batch) == 0 {
			continue
		}
		c.room.Signal()
		if _, err := c.Sockets[0].Write(batch); err != nil {
			return // readMessages reports the failure, after it has read the peer's last messages
		}
	}
}

func (c *Conn) readMessages() error {
	r := bufio.NewReaderSize(c.Sockets[0], 2*flow.MaxMessage)
	for {
		b, err := r.Peek(2)
		if err != nil {
			return err
		}
		n := int(binary.LittleEndian.Uint16(b))
		if n > flow.MaxMessage {
			return fmt.Errorf("%w: a message of %d bytes, above the limit of %d", flow.ErrProtocol, n, flow.MaxMessage)
		}
		if b, err = r.Peek(2 + n); err != nil {
			return err
		}
		c.events.Message(b[2:])
		_, _ = r.Discard(2 + n) // it cannot fail, as Peek has buffered them
	}
}

// Close implements link.Conn.
func (c *Conn) Close() error {
	c.closing.Do(func() {
		c.mu.Lock()
		c.cancel(net.ErrClosed)
		c.mu.Unlock()
		if c.forget != nil {
			c.forget()
		}
		if c.Sockets[0] != nil {
			_ = c.Sockets[0].SetWriteDeadline(time.Now().Add(lingerTimeout))
		}
		c.writing.Wait()
		for _, socket := range c.Sockets {
			if socket != nil {
				socket.Close()
			}
		}
		c.active.Wait()
		for _, f := range slices.Backward(c.cleanup) {
			f()
		}
	})
	return nil
}

// Establish does the producer's part of set-up. It waits until the consumer has opened all the sockets, and calls prepare.
// It then sends the consumer the text of prepare's error, which is empty on success.
func (c *Conn) Establish(ctx context.Context, prepare func() error) error {
	if !c.Enter() {
		return net.ErrClosed
	}
	defer c.Exit()
	select {
	case <-c.complete:
	case <-c.ctx.Done():
		return net.ErrClosed
	case <-ctx.Done():
		return fmt.Errorf("the consumer did not dial: %w", ctx.Err())
	}
	var text []byte
	failure := prepare()
	if failure != nil {
		text = []byte(failure.Error())
	}
	return cmp.Or(failure, WithContext(ctx, c.Sockets[0], func() error {
		_, err := c.Sockets[0].Write(appendMessage(nil, text[:min(len(text), flow.MaxMessage)]))
		return err
	}))
}

// AwaitEstablished waits, at the consumer, for the result of the producer's Establish.
func (c *Conn) AwaitEstablished(ctx context.Context) error {
	watched, stop := c.untilHangUp(ctx)
	defer stop()
	err := c.readResult(watched)
	if cause := context.Cause(watched); err != nil && errors.Is(cause, link.ErrRejected) {
		return cause
	}
	return err
}

func (c *Conn) readResult(ctx context.Context) error {
	return WithContext(ctx, c.Sockets[0], func() error {
		var length [2]byte
		if _, err := io.ReadFull(c.Sockets[0], length[:]); err != nil {
			return fmt.Errorf("%w: %w", link.ErrRejected, err)
		}
		text := make([]byte, min(binary.LittleEndian.Uint16(length[:]), flow.MaxMessage))
		if _, err := io.ReadFull(c.Sockets[0], text); err != nil || len(text) == 0 {
			return err
		}
		return fmt.Errorf("at the producer: %s", text)
	})
}
