package rdmalink

import (
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/internal/base/fifo"
	"github.com/penstock-go/penstock/internal/base/size"
	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/gpudirect"
	"github.com/penstock-go/penstock/rdma"
)

// maxReceives limits the receive queue of a staged receiver, which needs one receive for each chunk.
const maxReceives = 8192

// A receiver has its own protection domain, so the producer can write only to its ring and its records.
type receiver struct {
	*conn
	port     *rdma.Port
	peerPort string
	unclaim  func() // its load on the port; nil until the dial has succeeded
	ring     link.Ring
	mode     string
	target   *rdma.Region
	records  *rdma.Region
	staging  *stagingBuffer // a mirror of the ring; nil unless staged
	handler  link.ReceiverEvents
	log      grantLog

	closeOnce sync.Once
	closeErr  error
}

// stagingChunk returns the bytes between notifications within a frame, which let the copy to the GPU overlap the transfer.
func stagingChunk(l gpuring.Layout) int {
	parts := max(1, min(maxChunks, maxReceives/l.Slots))
	return size.RoundUp((l.SlotSize+parts-1)/parts, stagingPiece)
}

// open registers the ring and creates the queue pairs. The caller must call Close, even after an error.
func (r *receiver) open(route route, selector *gpudirect.Selector, o link.Options, zeroCopy bool) (err error) {
	var domain *rdma.Domain
	if r.port, domain, err = gpudirect.OpenDomain(route.local.Name); err != nil {
		return err
	}
	layout := r.ring.Layout
	memory := ringMemory{r.ring.Buffer, layout.Slots}
	memory.moveNear(r.port)
	r.mode = route.local.mode()
	err = selector.Try(route.local.Name, r.mode, zeroCopy, func() (err error) {
		if r.mode != link.Staged {
			r.target, err = memory.register(domain, r.mode, rdma.Target)
		} else if r.staging, err = newStagingBuffer(domain, o, r.ring.Buffer.Memory().Device(), link.RingBytes(layout), rdma.Target); err == nil {
			r.target, r.log.chunk = r.staging.region, stagingChunk(layout)
		}
		return err
	})
	if err != nil {
		return err
	}
	if r.records, err = domain.Alloc(recordBytes(layout, r.ring.SideData.Size()), rdma.Target); err != nil {
		return err
	}
	r.log.ring, r.log.records = r.ring, r.records.Bytes()
	r.conn, err = newConn(domain, route.localGID, o, rdma.ConnConfig{SendDepth: 1, RecvDepth: layout.Slots * chunks(layout.SlotSize, r.log.chunk)})
	return err
}

// Start implements link.Receiver.
func (r *receiver) Start(events link.ReceiverEvents) {
	r.handler = events
	r.start(events)
}

// Grant implements link.Receiver.
func (r *receiver) Grant(slots []int) error {
	n, err := r.log.grant(slots)
	if err != nil {
		return err
	}
	return r.data.Expect(n)
}

// collect reports the frames that have arrived. The NIC keeps receiving while collect waits for a copy or a flush.
func (r *receiver) collect() error {
	done := make([]rdma.Completion, 64)
	complete := make([]link.Transfer, 0, len(done))
	for {
		n, err := r.data.Wait(r.alive, done)
		complete = complete[:0]
		for i := 0; i < n && err == nil; i++ {
			var lo, hi int
			if complete, lo, hi, err = r.log.notified(done[i], complete); err == nil {
				err = r.copyIn(lo, hi)
			}
		}
		// The frames that came before a protocol error are valid, so report them.
		if len(complete) > 0 && (err == nil || errors.Is(err, flow.ErrProtocol)) {
			if r.staging != nil {
				landed := time.Now().UnixNano()
				for i := range complete {
					complete[i].Landed = landed
				}
			}
			if err := r.makeVisible(); err != nil {
				return err
			}
			r.handler.Arrived(complete)
		}
		if err != nil {
			return err
		}
	}
}

// copyIn starts copying a range from the staging buffer to the ring. It does nothing unless the mode is staged.
func (r *receiver) copyIn(lo, hi int) error {
	if r.staging == nil {
		return nil
	}
	return r.staging.stream.Copy(r.ring.Buffer.Span().Slice(lo, hi), r.staging.buffer.Span().Slice(lo, hi))
}

// makeVisible returns when the host or GPU that owns the ring can see every write that has been notified.
func (r *receiver) makeVisible() error {
	switch {
	case r.staging != nil:
		return r.staging.stream.Sync(r.alive)
	case gpudirect.IsDirect(r.mode):
		return r.ring.Buffer.Memory().Device().FlushRemoteWrites()
	}
	return nil
}

// Close implements link.Conn.
func (r *receiver) Close() error {
	r.closeOnce.Do(func() {
		if r.unclaim != nil {
			r.unclaim()
		}
		if r.conn != nil {
			r.closeErr = r.stop()
		}
		r.closeErr = errors.Join(r.closeErr, r.staging.close())
		if r.port != nil {
			r.closeErr = errors.Join(r.closeErr, r.port.Close())
		}
	})
	return r.closeErr
}

// A grantLog matches notifications with the slots that were granted. It does no I/O.
type grantLog struct {
	ring    link.Ring
	chunk   int    // bytes between notifications; 0 for one notification for each frame
	records []byte // the peer may write here at any time

	mu       sync.Mutex
	open     fifo.Queue[int] // granted, and not yet complete
	receives int             // posted, and not yet used

	// The frame that is arriving. Only the method notified uses these fields.
	current link.Transfer
	landed  int // bytes; 0 between frames
}

// grant logs the slots, and returns how many more receives to post so that every open slot can receive a full frame. Short
// frames leave some receives unused, and those count too.
func (g *grantLog) grant(slots []int) (receives int, err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, slot := range slots {
		if slot < 0 || slot >= g.ring.Layout.Slots || g.open.Len() == g.ring.Layout.Slots {
			return 0, fmt.Errorf("cannot grant slot %d of %d while %d are granted", slot, g.ring.Layout.Slots, g.open.Len())
		}
		g.open.Push(slot)
	}
	receives = max(0, g.open.Len()*chunks(g.ring.Layout.SlotSize, g.chunk)-g.receives)
	g.receives += receives
	return receives, nil
}

// notified returns the range of the ring that a completion covers. If that finishes a frame, it appends the frame to complete.
func (g *grantLog) notified(c rdma.Completion, complete []link.Transfer) (_ []link.Transfer, lo, hi int, err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.receives--
	if c.Kind != rdma.Notified || g.open.Len() == 0 {
		return complete, 0, 0, malformed("it sent a message on the data queue pair, or a frame without a grant")
	}
	t := &g.current
	if g.landed == 0 {
		t.Slot = *g.open.At(0)
		if err := t.DecodeRecord(g.records[t.Slot*link.RecordSize(g.ring.SideData.Size()):], &g.ring); err != nil {
			return complete, 0, 0, err
		}
	}
	if c.Imm != uint32(t.Descriptor.Sequence) {
		return complete, 0, 0, malformed("the immediate %d does not match frame %d, whose descriptor is in slot %d", c.Imm, t.Descriptor.Sequence, t.Slot)
	}
	start, length := t.Slot*g.ring.Layout.Stride, int(t.Descriptor.Length)
	lo = start + g.landed
	g.landed += g.chunk
	if g.chunk > 0 && g.landed < length {
		return complete, lo, start + g.landed, nil
	}
	g.landed = 0
	g.open.Pop()
	return append(complete, *t), lo, start + length, nil
}
