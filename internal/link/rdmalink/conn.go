package rdmalink

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"syscall"

	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/rdma"
)

// A conn is what both ends share: two queue pairs, the control pair's reader, and the life cycle.
type conn struct {
	control, data *rdma.Conn

	// alive ends with the first failure, or with rdma.ErrClosed.
	alive   context.Context
	fail    context.CancelCauseFunc
	workers sync.WaitGroup
	started chan struct{} // events is set
	closing chan struct{}
	events  link.Events

	setup     chan []byte   // the kind and body of the peer's hello or probed
	delivered chan struct{} // ours has reached the peer's NIC
	room      chan struct{} // the window or the send queue may have opened

	mu     sync.Mutex
	window window
	packet [maxPacket]byte
}

// newConn makes both queue pairs. Its caller must call stop, even after an error.
func newConn(domain *rdma.Domain, gid rdma.GID, o link.Options, data rdma.ConnConfig) (c *conn, err error) {
	c = &conn{started: make(chan struct{}), closing: make(chan struct{}), setup: make(chan []byte, 1), delivered: make(chan struct{}, 1)}
	c.room = make(chan struct{}, 1)
	c.alive, c.fail = context.WithCancelCause(context.Background())
	data.GID, data.BusyPoll = gid, o.BusyPoll
	if o.TrafficClass != nil {
		data.TrafficClass = uint8(*o.TrafficClass)
	}
	if c.data, err = domain.NewConn(data); err != nil {
		return c, err
	}
	// A packet's completion may be read after the peer's count of it, hence the deeper send queue.
	c.control, err = domain.NewConn(rdma.ConnConfig{
		SendDepth: 2 * windowSize, RecvDepth: windowSize, MaxCopy: maxPacket, MaxReceive: maxPacket,
		GID: gid, TrafficClass: data.TrafficClass,
	})
	if err != nil {
		return c, err
	}
	return c, c.control.Expect(windowSize)
}

func (c *conn) endpoints() endpoints { return endpoints{c.control.Endpoint(), c.data.Endpoint()} }

// connect aims both queue pairs and starts the goroutines. moveFrames runs from Start until the connection ends.
func (c *conn) connect(peer endpoints, moveFrames func() error) error {
	if err := c.control.Connect(peer.Control); err != nil {
		return err
	}
	if err := c.data.Connect(peer.Data); err != nil {
		return err
	}
	c.workers.Go(func() { c.fail(c.readControl()) })
	c.workers.Go(func() {
		select {
		case <-c.started:
		case <-c.closing:
			return
		}
		c.fail(moveFrames())
		if err := context.Cause(c.alive); !errors.Is(err, rdma.ErrClosed) {
			c.events.Broken(err)
		}
	})
	return nil
}

func (c *conn) start(events link.Events) {
	c.events = events
	close(c.started)
}

// stop is the fence: it destroys the queue pairs and joins the goroutines. Call it once.
func (c *conn) stop() (err error) {
	c.fail(rdma.ErrClosed)
	close(c.closing)
	for _, pair := range []*rdma.Conn{c.data, c.control} {
		if pair == nil {
			continue
		}
		// A request that failed at the last moment is of no interest; a refusal by the kernel is.
		if e := pair.Close(); errors.As(e, new(syscall.Errno)) {
			err = errors.Join(err, e)
		}
	}
	c.workers.Wait()
	return err
}

// Send implements link.Conn.
func (c *conn) Send(message []byte) {
	c.send(packetMessage, message[:min(len(message), flow.MaxMessage)])
}

// Deliver implements link.Conn.
func (c *conn) Deliver(ctx context.Context, message []byte) error {
	for !c.send(packetMessage, message) {
		select {
		case <-c.room:
		case <-c.alive.Done():
			return context.Cause(c.alive)
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

// send reports false if there is no room. Set-up packets are the first, so they always have some.
func (c *conn) send(kind byte, body []byte) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	// If the pair has failed, its reader says so.
	sent := c.window.canSend(kind) && c.control.Send(uint64(kind), c.window.encode(c.packet[:0], kind, body)) == nil
	if sent {
		c.window.didSend()
	}
	return sent
}

func (c *conn) readControl() error {
	done := make([]rdma.Completion, 16)
	for i := range done {
		done[i].Data = make([]byte, 0, maxPacket)
	}
	for {
		n, err := c.control.Wait(c.alive, done)
		if err != nil {
			return err
		}
		for _, d := range done[:n] {
			switch {
			case d.Kind != rdma.Sent:
				if err := c.take(d.Data); err != nil {
					return err
				}
			case d.ID == packetProbed:
				signal(c.delivered)
			}
		}
		c.send(packetAck, nil)
		signal(c.room)
	}
}

func (c *conn) take(packet []byte) error {
	if err := c.control.Expect(1); err != nil {
		return err
	}
	c.mu.Lock()
	kind, body, err := c.window.take(packet)
	c.mu.Unlock()
	switch kind {
	case packetMessage:
		select {
		case <-c.started:
			c.events.Message(body)
		case <-c.alive.Done():
		}
	case packetHello, packetProbed:
		select {
		case c.setup <- slices.Concat([]byte{kind}, body):
		default:
			return malformed("it repeats its set-up")
		}
	}
	return err
}

// await returns the body of the peer's set-up packet.
func (c *conn) await(ctx context.Context, kind byte, what string) ([]byte, error) {
	var packet []byte
	select {
	case packet = <-c.setup:
	case <-ctx.Done():
		return nil, fmt.Errorf("waiting for %s: %w", what, context.Cause(ctx))
	case <-c.alive.Done():
		select {
		case packet = <-c.setup: // the peer had its say, and left
		default:
			return nil, context.Cause(c.alive)
		}
	}
	if packet[0] != kind {
		return nil, malformed("a packet of kind %d in place of %s", packet[0], what)
	}
	return packet[1:], nil
}

// signal wakes the one reader of a channel of capacity 1.
func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
