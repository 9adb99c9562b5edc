package tcplink

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/base/fifo"
	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/sock"
)

type sender struct {
	*sock.Conn
	source  link.Source
	options link.Options
	events  link.SenderEvents

	free, filled chan *outgoing

	// Only Write uses these fields.
	copier link.Copier // its stream is nil for a ring in host memory
	next   uint64
	open   *outgoing

	mu       sync.Mutex
	inFlight fifo.Queue[*outgoing] // in the order in which they were filled
}

// An outgoing is a segment being filled or written.
type outgoing struct {
	headers  []byte
	payloads [][]byte
	sideData [][]byte
	pieces   int
	bytes    int
	finishes int // transfers whose last piece is here
	written  bool

	staging   gpu.Span
	staged    gpu.Event
	copiedOut []func()
	vector    net.Buffers // a field, because WriteTo would make a local variable escape to the heap
}

func (o *outgoing) writeTo(socket net.Conn) error {
	if encrypted, ok := socket.(*tlsSocket); ok {
		return encrypted.writeBatched(o.payloads)
	}
	o.vector = o.payloads
	_, err := o.vector.WriteTo(socket)
	return err
}

func (s *sender) Establish(ctx context.Context) error { return s.Conn.Establish(ctx, s.prepare) }

func (s *sender) prepare() (err error) {
	n := 3 * (len(s.Sockets) - 1) // for each socket: one being written, one waiting, one being copied
	spans := make([]gpu.Span, n)
	if memory := s.source.Buffer.Memory(); memory.OnDevice() {
		if s.copier.Stream, spans, err = allocStaging(s.Conn, s.options, memory.Device(), n, payloadLimit(s.source.SlotSize)); err != nil {
			return err
		}
	}
	s.free, s.filled = make(chan *outgoing, n), make(chan *outgoing, n)
	for _, span := range spans {
		s.free <- &outgoing{staging: span}
	}
	return nil
}

func (s *sender) Start(events link.SenderEvents) {
	s.events = events
	s.Conn.Start(events)
	for _, socket := range s.Sockets[1:] {
		s.Go(func() error { return s.watch(socket) })
		sock.Consume(s.Conn, s.filled, func(o *outgoing) error { return s.write(socket, o) })
	}
}

// watch returns when a data socket fails. A socket can fail after its last write has returned, without the consumer noticing.
func (s *sender) watch(socket net.Conn) error {
	_, err := socket.Read(make([]byte, 1))
	select {
	case <-time.After(flow.Heartbeat): // if the consumer closed every socket, let its last message be read first
	case <-s.Context().Done():
	}
	return cmp.Or(err, fmt.Errorf("%w: it wrote to a data socket", flow.ErrProtocol))
}

func (s *sender) Write(transfers []link.Transfer) error {
	if !s.Enter() {
		return net.ErrClosed
	}
	defer s.Exit()
	// Split a single frame over all the sockets. A backlog of frames keeps them busy without splitting.
	total, sockets := 0, len(s.Sockets)-1
	for i := range transfers {
		total += transfers[i].Data.Len()
	}
	limit := payloadLimit(s.source.SlotSize)
	if sockets > 1 || s.copier.Stream != nil {
		limit = min(limit, max(total/max(sockets, 2)+1, minSplit))
	}
	for i := range transfers {
		t := &transfers[i]
		for offset, last := 0, false; !last; {
			n := min(t.Data.Len()-offset, limit)
			o, err := s.segmentWithRoom(n, limit)
			if err != nil {
				return err
			}
			o.headers = appendHeader(o.headers, s.next, offset, n, &t.Descriptor)
			if offset == 0 && len(t.SideData) > 0 {
				o.sideData = append(o.sideData, t.SideData)
			}
			if data := t.Data.Slice(offset, offset+n); s.copier.Stream != nil {
				s.copier.Add(o.staging.Slice(o.bytes, o.bytes+n), data)
			} else {
				o.payloads = append(o.payloads, data.Bytes())
			}
			o.pieces, o.bytes, offset = o.pieces+1, o.bytes+n, offset+n
			last = offset == t.Data.Len()
		}
		if t.CopiedOut != nil && s.copier.Stream != nil {
			s.open.copiedOut = append(s.open.copiedOut, t.CopiedOut)
		}
		s.open.finishes++
		s.next++
	}
	return s.dispatch()
}

// segmentWithRoom returns a segment that can take a piece of n bytes.
func (s *sender) segmentWithRoom(n, limit int) (*outgoing, error) {
	if o := s.open; o != nil && o.pieces < maxPieces && o.bytes+n <= limit {
		return o, nil
	}
	if err := s.dispatch(); err != nil {
		return nil, err
	}
	select {
	case o := <-s.free:
		o.headers = append(o.headers[:0], make([]byte, countSize)...)
		o.payloads = append(o.payloads[:0], nil) // for the headers
		o.pieces, o.bytes, o.finishes, o.written = 0, 0, 0, false
		s.open = o
		return o, nil
	case <-s.Context().Done():
		return nil, net.ErrClosed
	}
}

// dispatch sends the open segment, or queues it for the next free socket.
func (s *sender) dispatch() (err error) {
	o := s.open
	if o == nil {
		return nil
	}
	s.open = nil
	le.PutUint32(o.headers, uint32(o.pieces))
	o.payloads[0] = o.headers
	if s.copier.Stream != nil {
		if o.staged, err = s.copier.Flush(); err != nil {
			return err
		}
		o.payloads = append(o.payloads, o.staging.Bytes()[:o.bytes])
	}
	o.payloads, o.sideData = append(o.payloads, o.sideData...), o.sideData[:0]
	s.mu.Lock()
	s.inFlight.Push(o)
	s.mu.Unlock()
	if len(s.Sockets) == 2 && s.copier.Stream == nil {
		return s.write(s.Sockets[1], o) // one data socket and no GPU copy, so a goroutine would gain nothing
	}
	s.filled <- o
	return nil
}

func (s *sender) write(socket net.Conn, o *outgoing) error {
	if err := o.staged.Wait(s.Context()); err != nil {
		return err
	}
	for _, f := range o.copiedOut {
		f()
	}
	o.copiedOut = o.copiedOut[:0]
	if err := o.writeTo(socket); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	o.written = true
	n := 0
	for s.inFlight.Len() > 0 && (*s.inFlight.At(0)).written {
		done := s.inFlight.Pop()
		n += done.finishes
		s.free <- done
	}
	if n > 0 {
		s.events.Sent(n)
	}
	return nil
}
