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
	"github.com/penstock-go/penstock/rdma"
)

// maxReceives is what staging in chunks may take of the receive queue.
const maxReceives = 8192

// A receiver has a port and a domain of its own, in which only its ring and descriptors are targets.
type receiver struct {
	*conn
	port    *rdma.Port
	ring    link.Ring
	mode    string
	why     string // if staged
	target  *rdma.Region
	table   *rdma.Region
	stage   *stage // a mirror of the ring; nil unless staged
	arrived link.ReceiverEvents
	log     grantLog

	closeOnce sync.Once
	closeErr  error
}

// stagingChunk returns how often to be notified within a frame, so that its copy overlaps its transfer.
func stagingChunk(l gpuring.Layout) int {
	parts := max(1, min(maxChunks, maxReceives/l.Slots))
	return size.RoundUp((l.SlotSize+parts-1)/parts, stagePiece)
}

// open registers the ring and makes the queue pairs. Its caller must call Close, even after an error.
func (r *receiver) open(route route, o link.Options, avoid []string, zeroCopy bool) (err error) {
	var domain *rdma.Domain
	if r.port, domain, err = openDomain(route.local.Name); err != nil {
		return err
	}
	moveNear(r.port, r.ring.Buffer)
	layout := r.ring.Layout
	ladder := ladder{r.ring.Buffer, layout.Slots, o.OnFallback}
	r.mode, r.why, err = ladder.climb(route.local.Name, avoid, zeroCopy, func(mode string) (err error) {
		if mode != link.Staged {
			r.target, err = ladder.register(domain, mode, rdma.Target)
		} else if r.stage, err = newStage(domain, r.ring.Buffer.Memory().Device(), link.RingBytes(layout), rdma.Target); err == nil {
			r.target, r.log.chunk = r.stage.region, stagingChunk(layout)
		}
		return err
	})
	if err != nil {
		return err
	}
	if r.table, err = domain.Alloc(descriptorBytes(layout), rdma.Target); err != nil {
		return err
	}
	r.log.layout, r.log.descriptors = layout, r.table.Bytes()
	r.conn, err = newConn(domain, route.localGID, o, rdma.ConnConfig{SendDepth: 1, RecvDepth: layout.Slots * chunks(layout.SlotSize, r.log.chunk)})
	return err
}

// Start implements link.Receiver.
func (r *receiver) Start(events link.ReceiverEvents) {
	r.arrived = events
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

// collect turns notifications into arrivals. The NIC goes on receiving while it waits for a copy or a flush.
func (r *receiver) collect() error {
	done := make([]rdma.Completion, 64)
	whole := make([]link.Transfer, 0, len(done))
	for {
		n, err := r.data.Wait(r.alive, done)
		whole = whole[:0]
		for i := 0; i < n && err == nil; i++ {
			var lo, hi int
			if whole, lo, hi, err = r.log.notified(done[i], whole); err == nil {
				err = r.copyIn(lo, hi)
			}
		}
		// Frames from before a fault are good, and are reported.
		if len(whole) > 0 && (err == nil || errors.Is(err, flow.ErrProtocol)) {
			if r.stage != nil {
				landed := time.Now().UnixNano()
				for i := range whole {
					whole[i].Landed = landed
				}
			}
			if err := r.makeVisible(); err != nil {
				return err
			}
			r.arrived.Arrived(whole)
		}
		if err != nil {
			return err
		}
	}
}

// copyIn starts the copy of a range that has landed in the stage, if there is one.
func (r *receiver) copyIn(lo, hi int) error {
	if r.stage == nil {
		return nil
	}
	return r.stage.stream.Copy(r.ring.Buffer.Span().Slice(lo, hi), r.stage.buffer.Span().Slice(lo, hi))
}

// makeVisible returns when the ring's owner can see all that has been notified.
func (r *receiver) makeVisible() error {
	switch {
	case r.stage != nil:
		return r.stage.stream.Sync(r.alive)
	case isDirect(r.mode):
		return r.ring.Buffer.Memory().Device().FlushRemoteWrites()
	}
	return nil
}

// Close implements link.Conn.
func (r *receiver) Close() error {
	r.closeOnce.Do(func() {
		if r.conn != nil {
			r.closeErr = r.stop()
		}
		r.closeErr = errors.Join(r.closeErr, r.stage.close())
		if r.port != nil {
			r.closeErr = errors.Join(r.closeErr, r.port.Close())
		}
	})
	return r.closeErr
}

// A grantLog matches notifications with the slots that were granted. It does no I/O.
type grantLog struct {
	layout      gpuring.Layout
	chunk       int    // 0 for one notification a frame
	descriptors []byte // the peer may write here at any time

	mu       sync.Mutex
	open     fifo.Queue[int] // granted, and not yet whole
	receives int             // posted, and not yet used

	// The frame that is landing, which only notified touches.
	current link.Transfer
	landed  int // bytes; 0 between frames
}

// grant returns how many receives to post so that every open slot could take a full frame.
// Short frames leave some over.
func (g *grantLog) grant(slots []int) (receives int, err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, slot := range slots {
		if slot < 0 || slot >= g.layout.Slots || g.open.Len() == g.layout.Slots {
			return 0, fmt.Errorf("cannot grant slot %d of %d while %d are granted", slot, g.layout.Slots, g.open.Len())
		}
		g.open.Push(slot)
	}
	receives = max(0, g.open.Len()*chunks(g.layout.SlotSize, g.chunk)-g.receives)
	g.receives += receives
	return receives, nil
}

// notified returns the range of the ring that the completion covers, and appends its frame to whole if it is.
func (g *grantLog) notified(c rdma.Completion, whole []link.Transfer) (_ []link.Transfer, lo, hi int, err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.receives--
	if c.Kind != rdma.Notified || g.open.Len() == 0 {
		return whole, 0, 0, malformed("it sent what is not a frame, or one without a grant")
	}
	t := &g.current
	if g.landed == 0 {
		t.Slot = *g.open.At(0)
		if err := t.Descriptor.Decode(g.descriptors[t.Slot*flow.DescriptorSize:], g.layout.SlotSize); err != nil {
			return whole, 0, 0, err
		}
	}
	if c.Imm != uint32(t.Descriptor.Sequence) {
		return whole, 0, 0, malformed("the immediate %d is not of frame %d, whose descriptor is in slot %d", c.Imm, t.Descriptor.Sequence, t.Slot)
	}
	start, length := t.Slot*g.layout.Stride, int(t.Descriptor.Length)
	lo = start + g.landed
	if g.landed += g.chunk; g.chunk > 0 && g.landed < length {
		return whole, lo, start + g.landed, nil
	}
	g.landed = 0
	g.open.Pop()
	return append(whole, *t), lo, start + length, nil
}
