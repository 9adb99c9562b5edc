package rdmalink

import (
	"cmp"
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

// A conn is the part that sender and receiver share: both queue pairs, the goroutine that reads messages, and shutdown.
type conn struct {
	control, data *rdma.Conn
	stopPolling   func()

	// alive is cancelled with the first failure, or with rdma.ErrClosed.
	alive   context.Context
	fail    context.CancelCauseFunc
	workers sync.WaitGroup
	started chan struct{} // closed once events is set
	closing chan struct{}
	events  link.Events

	setup     chan []byte // the kind and body of the peer's packetHello or packetProbed
	delivered link.Wakeup // our packetProbed has reached the peer's NIC
	room      link.Wakeup // the window or the send queue may have room again

	mu     sync.Mutex
	window window
	packet [maxPacket]byte
}

// newConn creates both queue pairs. The caller must call stop, even after an error.
func newConn(domain *rdma.Domain, gid rdma.GID, o link.Options, data rdma.ConnConfig) (c *conn, err error) {
	c = &conn{started: make(chan struct{}), closing: make(chan struct{}), setup: make(chan []byte, 1)}
	c.delivered, c.room = make(link.Wakeup, 1), make(link.Wakeup, 1)
	c.alive, c.fail = context.WithCancelCause(context.Background())
	data.GID, data.ServiceLevel, data.PKey = gid, uint8(o.ServiceLevel), rdma.PKey(o.PKey)
	data.BusyPoll, c.stopPolling = o.StartBusyPoll()
	if o.TrafficClass != nil {
		data.TrafficClass = uint8(*o.TrafficClass)
	}
	if c.data, err = domain.NewConn(data); err != nil {
		return c, err
	}
	// The peer's ack of a packet may be read before that packet's completion, so the send queue is deeper than the window.
	c.control, err = domain.NewConn(rdma.ConnConfig{
		SendDepth: 2 * windowSize, RecvDepth: windowSize, MaxCopy: maxPacket, MaxReceive: maxPacket,
		GID: gid, TrafficClass: data.TrafficClass, ServiceLevel: data.ServiceLevel, PKey: data.PKey,
	})
	if err != nil {
		return c, err
	}
	return c, c.control.Expect(windowSize)
}

func (c *conn) endpoints() endpoints { return endpoints{c.control.Endpoint(), c.data.Endpoint()} }

// connect connects both queue pairs and starts the goroutines. ctx limits only the wait for ARP. moveFrames runs from Start
// until the connection ends.
func (c *conn) connect(ctx context.Context, port *rdma.Port, peer endpoints, moveFrames func() error) error {
	if err := c.control.ConnectContext(ctx, peer.Control); err != nil {
		return err
	}
	if err := c.data.ConnectContext(ctx, peer.Data); err != nil {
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
			c.events.Broken(blamePort(port, err))
		}
	})
	return nil
}

// blamePort says so if a request has failed because this end's port is down. The request's own status would blame the peer.
func blamePort(port *rdma.Port, err error) error {
	if errors.As(err, new(rdma.Status)) {
		return cmp.Or(portFault(port), err)
	}
	return err
}

// portFault returns why a port cannot be used now, or nil if it can or that is unknown.
func portFault(port *rdma.Port) error {
	info, err := port.Info()
	if err != nil {
		return nil
	}
	return info.Usable()
}

func (c *conn) start(events link.Events) {
	c.events = events
	close(c.started)
}

// stop destroys the queue pairs, which fences off the NIC, and waits for the goroutines. Call it once.
func (c *conn) stop() (err error) {
	c.fail(rdma.ErrClosed)
	close(c.closing)
	for _, pair := range []*rdma.Conn{c.data, c.control} {
		if pair == nil {
			continue
		}
		// Ignore a request that failed during shutdown, but report it if the kernel cannot destroy the queue pair.
		if e := pair.Close(); errors.As(e, new(syscall.Errno)) {
			err = errors.Join(err, e)
		}
	}
	c.workers.Wait()
	c.stopPolling()
	return err
}

// Send implements link.Conn.
func (c *conn) Send(message []byte) {
	c.send(packetMessage, message[:min(len(message), flow.MaxMessage)])
}

// Deliver implements link.Conn.
func (c *conn) Deliver(ctx context.Context, message []byte) error {
	for !c.send(packetMessage, message) {
		if err := c.room.Wait(ctx, c.alive); err != nil {
			return err
		}
	}
	return nil
}

// send returns false if there is no room. Set-up packets are sent first, so they always fit.
func (c *conn) send(kind byte, body []byte) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	// If the queue pair has failed, readControl reports that.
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
				if err := c.receive(d.Data); err != nil {
					return err
				}
			case d.ID == packetProbed:
				c.delivered.Signal()
			}
		}
		c.send(packetAck, nil)
		c.room.Signal()
	}
}

func (c *conn) receive(packet []byte) error {
	if err := c.control.Expect(1); err != nil {
		return err
	}
	c.mu.Lock()
	kind, body, err := c.window.receive(packet)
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
			return malformed("it sent a second set-up packet")
		}
	}
	return err
}

// await waits for the peer's set-up packet, and returns its body.
func (c *conn) await(ctx context.Context, kind byte, what string) ([]byte, error) {
	var packet []byte
	select {
	case packet = <-c.setup:
	case <-ctx.Done():
		return nil, fmt.Errorf("waiting for %s: %w", what, context.Cause(ctx))
	case <-c.alive.Done():
		select {
		case packet = <-c.setup: // the peer sent the packet, and then closed
		default:
			return nil, context.Cause(c.alive)
		}
	}
	if packet[0] != kind {
		return nil, malformed("it sent a packet of kind %d instead of %s", packet[0], what)
	}
	return packet[1:], nil
}
