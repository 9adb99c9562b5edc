package rdma

import (
	"errors"
	"fmt"

	"github.com/penstock-go/penstock/internal/driver/verbs"
	"github.com/penstock-go/penstock/internal/host/hostmem"
)

// A Buffer is the Len bytes at Offset in a region, which may be in GPU memory.
type Buffer struct {
	Region      *Region
	Offset, Len int
}

// check validates a buffer. what is its part in the request, such as "source".
func (b Buffer) check(domain *Domain, what string) error {
	switch r := b.Region; {
	case r == nil:
		return fmt.Errorf("its %s has no region", what)
	case r.domain != domain:
		return fmt.Errorf("its %s is registered in another domain, not the connection's", what)
	case r.closed.Load():
		return fmt.Errorf("its %s: %w", what, ErrClosed)
	case b.Offset < 0 || b.Len < 0 || b.Offset > r.size-b.Len:
		return fmt.Errorf("%d bytes at offset %d are outside its %s of %d bytes", b.Len, b.Offset, what, r.size)
	}
	return nil
}

func (b Buffer) addr() uint64 { return b.Region.addr + uint64(b.Offset) }

// Send posts a message of up to MaxCopy bytes, which it copies before it returns. The peer must have posted a receive that can
// hold it, with [Conn.Expect] or [Conn.ReceiveInto]. When the peer's NIC has the message, Wait reports a completion of kind
// [Sent] with the given id. Send never blocks: if the queue has no room, it returns [ErrFull].
func (c *Conn) Send(id uint64, message []byte) error {
	q := &c.send
	q.mu.Lock()
	defer q.mu.Unlock()
	if err := c.canSend(); err != nil {
		return err
	}
	if len(message) > c.config.MaxCopy {
		return fmt.Errorf("rdma: a message of %d bytes is longer than MaxCopy, which is %d", len(message), c.config.MaxCopy)
	}
	if c.Room() == 0 {
		return ErrFull
	}
	q.batch = q.batch[:0]
	wr := verbs.SendWR{Opcode: verbs.OpSend}
	c.copyIn(&wr, message)
	q.batch = append(q.batch, wr)
	return c.postBatch(sendEntry{id, Sent})
}

// SendFrom is like [Conn.Send], but the NIC reads the message from a region, and the CPU never touches it. Any GPU work that
// writes the bytes must have finished, and they must not change until the send completes. The peer's completion carries imm,
// which can serve as a tag.
//
// A message cannot be split, so it is limited to the MaxMessage of both ports, and to 1 GiB.
func (c *Conn) SendFrom(id uint64, from Buffer, imm uint32) error {
	q := &c.send
	q.mu.Lock()
	defer q.mu.Unlock()
	if err := c.canSend(); err != nil {
		return err
	}
	if err := from.check(c.domain, "source"); err != nil {
		return wrap("send a message", err)
	}
	if from.Len > q.maxMessage {
		return fmt.Errorf("rdma: a message of %d bytes is longer than the connection's limit of %d; send it in parts, or use Write", from.Len, q.maxMessage)
	}
	if c.Room() == 0 {
		return ErrFull
	}
	// However short it is, it is not sent inline, as the library would then copy it.
	q.batch = append(q.batch[:0], verbs.SendWR{Opcode: verbs.OpSendImm, Addr: from.addr(), Length: uint32(from.Len), LKey: from.Region.lkey, Imm: imm})
	return c.postBatch(sendEntry{id, Sent})
}

// Expect posts n receives, each for a message of up to MaxReceive bytes, which Wait copies. Each message from the peer uses
// the oldest receive, as does each write with Notify. Call Expect before telling the peer that it may send. It returns
// [ErrFull] if more than RecvDepth receives would be outstanding.
func (c *Conn) Expect(n int) error {
	q := &c.recv
	q.mu.Lock()
	defer q.mu.Unlock()
	if err := c.usable(); err != nil || n == 0 {
		return err
	}
	if n < 0 {
		return fmt.Errorf("rdma: cannot post %d receives", n)
	}
	if n > c.receiveRoom() {
		return ErrFull
	}
	q.batch = q.batch[:0]
	for i := range uint64(n) {
		var wr verbs.RecvWR
		if c.config.MaxReceive > 0 {
			wr.Addr = uint64(hostmem.Addr(c.cells)) + uint64(c.receiveCell(q.posted.Load()+i))
			wr.Length, wr.LKey = uint32(c.config.MaxReceive), c.cellsKey
		}
		q.batch = append(q.batch, wr)
	}
	return c.postReceives(recvEntry{})
}

// ReceiveInto is like [Conn.Expect] for one message, but the NIC puts the message in an [Inbox] or a [Target], and the CPU never
// touches it. The buffer belongs to the NIC until Wait reports a completion with the given id. That is of kind [Received], or
// of kind [Notified] if a write used up the receive. A message that is longer than the buffer ends the connection.
//
// The connection needs [ConnConfig.DirectReceive].
func (c *Conn) ReceiveInto(id uint64, into Buffer) error {
	q := &c.recv
	q.mu.Lock()
	defer q.mu.Unlock()
	if err := c.usable(); err != nil {
		return err
	}
	switch err := into.check(c.domain, "buffer"); {
	case !c.config.DirectReceive:
		return errors.New("rdma: ReceiveInto needs a connection that was created with DirectReceive")
	case err != nil:
		return wrap("post a receive", err)
	case into.Region.use == Source:
		return errors.New("rdma: post a receive: its buffer is registered as a Source; register it as an Inbox")
	case c.receiveRoom() == 0:
		return ErrFull
	}
	q.batch = append(q.batch[:0], verbs.RecvWR{Addr: into.addr(), Length: uint32(min(into.Len, maxRequest)), LKey: into.Region.lkey})
	return c.postReceives(recvEntry{id: id, direct: true})
}

func (c *Conn) receiveRoom() int {
	return c.config.RecvDepth - int(c.recv.posted.Load()-c.recv.retired.Load())
}

// postReceives posts the batch.
func (c *Conn) postReceives(entry recvEntry) error {
	q := &c.recv
	next := q.posted.Load()
	for i := range q.batch {
		q.batch[i].ID = next<<1 | receiveBit
		if q.entries != nil {
			q.entries[next%uint64(len(q.entries))] = entry
		}
		next++
	}
	q.posted.Store(next)
	if err := c.qp.PostRecv(q.batch); err != nil {
		c.fail(wrap("post to the receive queue", err))
		return c.usable()
	}
	return nil
}

func (c *Conn) receiveCell(number uint64) (offset int) {
	return c.config.SendDepth*c.config.MaxCopy + int(number%uint64(c.config.RecvDepth))*c.config.MaxReceive
}
