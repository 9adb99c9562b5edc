package tcplink

import (
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/base/fifo"
	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/sock"
)

// minDirectRead is the size from which reading a piece straight into its slot is cheaper than copying it from a buffer.
const minDirectRead = 16 << 10

type receiver struct {
	*sock.Conn
	ring   link.Ring
	events link.ReceiverEvents
	stream *gpu.Stream // nil for a ring in host memory
	// For a GPU ring, staging buffers cycle between these queues: a reader fills a free one, and its copy is then awaited.
	free, copying chan *incoming

	mu    sync.Mutex
	log   fifo.Queue[grant]
	first uint64 // the number of the oldest open grant

	reporting sync.Mutex // taken before mu; keeps arrivals in order
	arrivals  []link.Transfer
}

// A grant is a slot, and how much of its frame has arrived. No more bytes are accepted than the frame has. So when all of them
// are in the slot, no socket can still be writing to it.
type grant struct {
	slot          int
	hasDescriptor bool
	descriptor    flow.Descriptor
	sideData      []byte // nil until the piece that brings it has been accepted
	accepted      int    // bytes
	inFlight      int    // pieces accepted, and not yet in the slot
	landed        int64  // see link.Transfer
}

// An incoming is a segment being read or copied.
type incoming struct {
	pieces   []piece
	sideData [][]byte // where each frame's belongs
	bytes    int
	staging  gpu.Span
	landed   int64 // when its last byte reached the staging buffer
	copied   gpu.Event
}

type piece struct {
	transfer uint64
	data     gpu.Span
}

// buffersPerSocket lets a socket keep reading while its previous segments are copied to the GPU.
const buffersPerSocket = 3

func newReceiver(conn *sock.Conn, ring link.Ring, o link.Options) (*receiver, error) {
	r, memory := &receiver{Conn: conn, ring: ring}, ring.Buffer.Memory()
	if !memory.OnDevice() {
		return r, nil
	}
	n := buffersPerSocket * (len(conn.Sockets) - 1)
	stream, spans, err := allocStaging(conn, o, memory.Device(), n, payloadLimit(ring.Layout.SlotSize))
	r.stream, r.free, r.copying = stream, make(chan *incoming, n), make(chan *incoming, n)
	for _, span := range spans {
		r.free <- &incoming{staging: span}
	}
	return r, err
}

func (r *receiver) Start(events link.ReceiverEvents) {
	r.events = events
	r.Conn.Start(events)
	read := r.readToHost
	if r.stream != nil {
		read = r.readToGPU
		sock.Consume(r.Conn, r.copying, r.commitWhenCopied)
	}
	for _, socket := range r.Sockets[1:] {
		r.Go(func() error { return read(socket) })
	}
}

func (r *receiver) Grant(slots []int) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, slot := range slots {
		r.log.Push(grant{slot: slot})
	}
	return nil
}

func (r *receiver) readToHost(socket io.Reader) (err error) {
	var in incoming
	var headers, buffer []byte
	var targets [][]byte
	for {
		if headers, err = r.readHeaders(socket, headers, &in); err != nil {
			return err
		}
		targets = targets[:0]
		for i := range in.pieces {
			targets = append(targets, in.pieces[i].data.Bytes())
		}
		targets = append(targets, in.sideData...)
		if buffer, err = readScattered(socket, targets, buffer); err != nil {
			return err
		}
		r.commit(&in)
	}
}

// readScattered fills each target in turn. It reads small ones many at a time, through the buffer, which it returns for reuse.
func readScattered(socket io.Reader, targets [][]byte, buffer []byte) ([]byte, error) {
	for len(targets) > 0 {
		n, bytes := 0, 0
		for ; n < len(targets) && len(targets[n]) < minDirectRead && bytes < 128<<10; n++ {
			bytes += len(targets[n])
		}
		if n <= 1 {
			if _, err := io.ReadFull(socket, targets[0]); err != nil {
				return buffer, err
			}
			targets = targets[1:]
			continue
		}
		buffer = slices.Grow(buffer[:0], bytes)[:bytes]
		if _, err := io.ReadFull(socket, buffer); err != nil {
			return buffer, err
		}
		rest := buffer
		for _, target := range targets[:n] {
			rest = rest[copy(target, rest):]
		}
		targets = targets[n:]
	}
	return buffer, nil
}

func (r *receiver) readToGPU(socket io.Reader) (err error) {
	var headers, buffer []byte
	copier, staging := link.Copier{Stream: r.stream}, newStagingReader(socket)
	for {
		var in *incoming
		select {
		case in = <-r.free:
		case <-r.Context().Done():
			return nil
		}
		if headers, err = r.readHeaders(socket, headers, in); err != nil {
			return err
		}
		if err := staging.fill(in.staging.Bytes()[:in.bytes]); err != nil {
			return err
		}
		if buffer, err = readScattered(socket, in.sideData, buffer); err != nil {
			return err
		}
		in.landed = time.Now().UnixNano()
		offset := 0
		for _, p := range in.pieces {
			copier.Add(p.data, in.staging.Slice(offset, offset+p.data.Len()))
			offset += p.data.Len()
		}
		if in.copied, err = copier.Flush(); err != nil {
			return err
		}
		r.copying <- in
	}
}

func (r *receiver) commitWhenCopied(in *incoming) error {
	if err := in.copied.Wait(r.Context()); err != nil {
		return err
	}
	r.commit(in)
	r.free <- in
	return nil
}

// readHeaders reads a segment's headers, and records in `in` where each piece belongs. It returns the buffer b for reuse.
func (r *receiver) readHeaders(socket io.Reader, b []byte, in *incoming) ([]byte, error) {
	const least = countSize + headerSize
	b = slices.Grow(b[:0], least)[:least]
	if _, err := io.ReadFull(socket, b); err != nil {
		return b, err
	}
	count := le.Uint32(b)
	if count < 1 || count > maxPieces {
		return b, fmt.Errorf("%w: a segment of %d pieces, where the limit is %d", flow.ErrProtocol, count, maxPieces)
	}
	more := int(count-1) * headerSize
	b = slices.Grow(b, more)[:least+more]
	if _, err := io.ReadFull(socket, b[least:]); err != nil {
		return b, err
	}
	in.pieces, in.sideData, in.bytes = in.pieces[:0], in.sideData[:0], 0
	r.mu.Lock()
	defer r.mu.Unlock()
	for headers := b[countSize:]; len(headers) > 0; headers = headers[headerSize:] {
		if err := r.accept(headers, in); err != nil {
			return b, err
		}
	}
	if limit := payloadLimit(r.ring.Layout.SlotSize); in.bytes > limit {
		return b, fmt.Errorf("%w: a segment of %d bytes, where the limit is %d", flow.ErrProtocol, in.bytes, limit)
	}
	return b, nil
}

// accept adds a piece to a segment, if it belongs in a granted slot.
func (r *receiver) accept(header []byte, in *incoming) error {
	transfer, offset, n := le.Uint64(header), int(le.Uint32(header[8:])), int(le.Uint32(header[12:]))
	if transfer-r.first >= uint64(r.log.Len()) {
		return fmt.Errorf("%w: transfer %d has no grant", flow.ErrProtocol, transfer)
	}
	g := r.log.At(int(transfer - r.first))
	if !g.hasDescriptor {
		if err := g.descriptor.Decode(header[16:], r.ring.Layout.SlotSize, r.ring.SideData.Size()); err != nil {
			return err
		}
		g.hasDescriptor = true
	}
	length := int(g.descriptor.Length)
	if offset+n > length || g.accepted+n > length {
		return fmt.Errorf("%w: %d bytes at offset %d do not fit a frame of %d bytes", flow.ErrProtocol, n, offset, length)
	}
	if offset == 0 && g.descriptor.SideDataLength > 0 {
		if g.sideData != nil {
			return fmt.Errorf("%w: the side data of transfer %d came twice", flow.ErrProtocol, transfer)
		}
		g.sideData = r.ring.SideData.Slot(g.slot, int(g.descriptor.SideDataLength))
		in.sideData = append(in.sideData, g.sideData)
	}
	g.accepted += n
	g.inFlight++
	in.pieces, in.bytes = append(in.pieces, piece{transfer, r.ring.Slot(g.slot, length).Slice(offset, offset+n)}), in.bytes+n
	return nil
}

// commit records that a segment's pieces are in their slots, and reports the frames that are now complete.
func (r *receiver) commit(in *incoming) {
	r.reporting.Lock()
	defer r.reporting.Unlock()
	r.arrivals = r.arrivals[:0]
	r.mu.Lock()
	for _, p := range in.pieces {
		g := r.log.At(int(p.transfer - r.first))
		g.inFlight, g.landed = g.inFlight-1, max(g.landed, in.landed)
	}
	for ; r.log.Len() > 0; r.first++ {
		g := r.log.At(0)
		if !g.hasDescriptor || g.inFlight > 0 || g.accepted < int(g.descriptor.Length) || len(g.sideData) < int(g.descriptor.SideDataLength) {
			break
		}
		r.arrivals = append(r.arrivals, link.Transfer{Slot: g.slot, Descriptor: g.descriptor, SideData: g.sideData, Landed: g.landed})
		r.log.Pop()
	}
	r.mu.Unlock()
	if len(r.arrivals) > 0 {
		r.events.Arrived(r.arrivals)
	}
}
