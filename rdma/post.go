package rdma

import (
	"errors"
	"fmt"

	"github.com/penstock-go/penstock/internal/driver/verbs"
)

// A Write moves bytes into the peer's memory.
type Write struct {
	// The source is Len bytes at Offset in From, which must not change until the write completes.
	From        *Region
	Offset, Len int
	// Or, if From is nil, it is Data: up to MaxCopy bytes, which are copied before [Conn.Write] returns.
	Data []byte

	// The bytes land at offset At in the peer's region To.
	To Remote
	At int

	// Notify makes the peer's Wait report Imm, once this write and all before it have landed. The
	// peer must [Conn.Expect] it. A write of no bytes may notify too, and needs no To.
	Notify bool
	Imm    uint32
}

// Request numbers travel in the NIC's ID, with the queue in the low bit: a failed completion has no opcode.
const receiveBit = 1

var errNotConnected = errors.New("rdma: the connection cannot send before Connect")

// Write posts all of the writes with one doorbell, or none of them. When the last has landed, Wait
// reports one completion of kind [Written] with the given id. It never blocks: see [ErrFull].
func (c *Conn) Write(id uint64, writes ...Write) error {
	q := &c.send
	q.mu.Lock()
	defer q.mu.Unlock()
	if err := c.canSend(); err != nil {
		return err
	}
	need := 0
	for i := range writes {
		n, err := c.check(&writes[i])
		if err != nil {
			return fmt.Errorf("rdma: write %d of %d: %w", i+1, len(writes), err)
		}
		need += max(1, (n+q.maxMessage-1)/q.maxMessage)
	}
	if need == 0 || need > c.config.SendDepth {
		return fmt.Errorf("rdma: a batch of %d requests: it must have from 1 to SendDepth, which is %d", need, c.config.SendDepth)
	}
	if need > c.Room() {
		return ErrFull
	}

	q.batch = q.batch[:0]
	for i := range writes {
		w := &writes[i]
		wr := verbs.SendWR{Opcode: verbs.OpWrite, RemoteAddr: w.To.Addr + uint64(w.At), RKey: w.To.Key}
		if w.From == nil {
			c.copyIn(&wr, w.Data)
		} else {
			wr.Addr, wr.LKey = w.From.addr+uint64(w.Offset), w.From.lkey
			left := w.Len
			for ; left > q.maxMessage; left -= q.maxMessage {
				wr.Length = uint32(q.maxMessage)
				q.batch = append(q.batch, wr)
				wr.Addr += uint64(q.maxMessage)
				wr.RemoteAddr += uint64(q.maxMessage)
			}
			wr.Length = uint32(left)
		}
		if w.Notify {
			wr.Opcode, wr.Imm = verbs.OpWriteImm, w.Imm
		}
		q.batch = append(q.batch, wr)
	}
	return c.postBatch(sendEntry{id, Written})
}

// check returns the write's length.
func (c *Conn) check(w *Write) (int, error) {
	n := w.Len
	switch {
	case w.From == nil && (w.Len != 0 || w.Offset != 0):
		return 0, errors.New("it has a length or an offset, but no source region")
	case w.From == nil:
		if n = len(w.Data); n > c.config.MaxCopy {
			return 0, fmt.Errorf("its %d bytes of data are more than MaxCopy, which is %d", n, c.config.MaxCopy)
		}
	case w.Data != nil:
		return 0, errors.New("it has both a source region and data")
	case w.From.domain != c.domain:
		return 0, errors.New("its source is registered in another domain than the connection's")
	case w.From.closed.Load():
		return 0, fmt.Errorf("its source: %w", ErrClosed)
	case w.Offset < 0 || n < 0 || w.Offset > w.From.size-n:
		return 0, fmt.Errorf("%d bytes at offset %d are outside its source of %d", n, w.Offset, w.From.size)
	}
	if w.At < 0 || w.To.Size < 0 || w.At > w.To.Size-n {
		return 0, fmt.Errorf("%d bytes at offset %d are outside its target of %d", n, w.At, w.To.Size)
	}
	return n, nil
}

// Send posts a message of up to MaxCopy bytes, which are copied before it returns. The peer must
// [Conn.Expect] it, with a MaxReceive that holds it. When the peer's NIC has it, Wait reports a
// completion of kind [Sent] with the given id. It never blocks: see [ErrFull].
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

// Room returns how many more requests can be posted now.
func (c *Conn) Room() int {
	retired := c.send.retired.Load() // first, so that it is not ahead of posted
	return max(0, c.config.SendDepth-int(c.send.posted.Load()-retired))
}

func (c *Conn) canSend() error {
	if err := c.usable(); err != nil {
		return err
	}
	if !c.send.connected {
		return errNotConnected
	}
	return nil
}

// copyIn makes data the source of the batch's next request, by way of that request's cell.
// Only host memory can come this way, so the NIC is never asked to inline a GPU's.
func (c *Conn) copyIn(wr *verbs.SendWR, data []byte) {
	if len(data) == 0 {
		return
	}
	number := c.send.posted.Load() + uint64(len(c.send.batch))
	offset := int(number%uint64(c.config.SendDepth)) * c.config.MaxCopy
	copy(c.cells[offset:], data)
	wr.Addr, wr.Length, wr.LKey = uint64(c.cells.Addr())+uint64(offset), uint32(len(data)), c.cellsKey
	if len(data) <= c.send.inline {
		wr.Flags |= verbs.Inline
	}
}

// postBatch signals only the last request, whose completion retires all before it.
func (c *Conn) postBatch(entry sendEntry) error {
	q := &c.send
	next := q.posted.Load()
	for i := range q.batch {
		q.batch[i].ID = next << 1
		next++
	}
	q.batch[len(q.batch)-1].Flags |= verbs.Signaled
	q.entries[(next-1)%uint64(len(q.entries))] = entry
	q.posted.Store(next)
	if err := c.qp.PostSend(q.batch); err != nil {
		c.fail(wrap("post to the send queue", err))
		return c.usable()
	}
	return nil
}

// Expect posts n receives, each good for one message or one write that notifies. Call it before
// telling the peer that it may send. It fails with [ErrFull] if that would be more than RecvDepth at once.
func (c *Conn) Expect(n int) error {
	q := &c.recv
	q.mu.Lock()
	defer q.mu.Unlock()
	if err := c.usable(); err != nil || n == 0 {
		return err
	}
	if n < 0 {
		return fmt.Errorf("rdma: cannot expect %d arrivals", n)
	}
	if n > c.config.RecvDepth-int(q.posted-q.retired.Load()) {
		return ErrFull
	}
	q.batch = q.batch[:0]
	for range n {
		wr := verbs.RecvWR{ID: q.posted<<1 | receiveBit}
		if c.config.MaxReceive > 0 {
			wr.Addr = uint64(c.cells.Addr()) + uint64(c.receiveCell(q.posted))
			wr.Length, wr.LKey = uint32(c.config.MaxReceive), c.cellsKey
		}
		q.batch = append(q.batch, wr)
		q.posted++
	}
	if err := c.qp.PostRecv(q.batch); err != nil {
		c.fail(wrap("post to the receive queue", err))
		return c.usable()
	}
	return nil
}

func (c *Conn) receiveCell(number uint64) (offset int) {
	return c.config.SendDepth*c.config.MaxCopy + int(number%uint64(c.config.RecvDepth))*c.config.MaxReceive
}
