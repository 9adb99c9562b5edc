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
	source link.Source
	events link.SenderEvents

	free, filled chan *outgoing

	// Write's own.
	copier link.Copier // its stream is nil for a ring in host memory
	next   uint64
	open   *outgoing

	mu       sync.Mutex
	underWay fifo.Queue[*outgoing] // in the order of filling
}

// An outgoing is a segment being filled or written.
type outgoing struct {
	headers  []byte
	payloads [][]byte
	pieces   int
	bytes    int
	finishes int // transfers whose last piece is here
	written  bool

	staging   gpu.Span
	staged    gpu.Event
	copiedOut []func()
	vector    net.Buffers // kept here, as WriteTo would move a local one to the heap
}

func (o *outgoing) writeTo(socket net.Conn) error {
	if encrypted, ok := socket.(*tlsSocket); ok {
		return encrypted.writeBatched(o.payloads)
	}
	o.vector = o.payloads
	_, err := o.vector.WriteTo(socket)
	return err
}

func (s *sender) Establish(ctx context.Context) error {
	if !s.Enter() {
		return net.ErrClosed
	}
	defer s.Exit()
	if err := s.Await(ctx); err != nil {
		return err
	}
	return s.Answer(ctx, s.prepare())
}

func (s *sender) prepare() (err error) {
	n := 3 * (len(s.Sockets) - 1) // for each socket: one being written, one waiting, one being copied
	spans := make([]gpu.Span, n)
	if memory := s.source.Buffer.Memory(); memory.OnDevice() {
		if s.copier.Stream, spans, err = staging(s.Conn, memory.Device(), n, payloadLimit(s.source.SlotSize)); err != nil {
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
		s.Go(func() error {
			for {
				select {
				case o := <-s.filled:
					if err := s.write(socket, o); err != nil {
						return err
					}
				case <-s.Context().Done():
					return nil
				}
			}
		})
	}
}

// watch returns when a data socket fails. That may be after its last write has returned, and with
// the consumer none the wiser.
func (s *sender) watch(socket net.Conn) error {
	_, err := socket.Read(make([]byte, 1))
	select {
	case <-time.After(flow.Heartbeat): // a consumer that has closed them all has its last message read first
	case <-s.Context().Done():
	}
	return cmp.Or(err, fmt.Errorf("%w: it wrote to a data socket", flow.ErrProtocol))
}

func (s *sender) Write(transfers []link.Transfer) error {
	if !s.Enter() {
		return net.ErrClosed
	}
	defer s.Exit()
	// A lone frame is spread over all the sockets. A backlog keeps them busy by itself.
	total, sockets := 0, len(s.Sockets)-1
	for i := range transfers {
		total += transfers[i].Data.Len()
	}
	limit := payloadLimit(s.source.SlotSize)
	if sockets > 1 || s.copier.Stream != nil {
		limit = min(limit, max(total/(2*sockets)+1, minSplit))
	}
	for i := range transfers {
		t := &transfers[i]
		for offset, last := 0, false; !last; {
			n := min(t.Data.Len()-offset, limit)
			o, err := s.room(n, limit)
			if err != nil {
				return err
			}
			o.headers = appendHeader(o.headers, s.next, offset, n, &t.Descriptor)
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

// room returns a segment that can take a piece of n bytes.
func (s *sender) room(n, limit int) (*outgoing, error) {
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

// dispatch sends the open segment on its way.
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
	s.mu.Lock()
	s.underWay.Push(o)
	s.mu.Unlock()
	if len(s.Sockets) == 2 && s.copier.Stream == nil {
		return s.write(s.Sockets[1], o) // nothing could overlap with it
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
	for s.underWay.Len() > 0 && (*s.underWay.At(0)).written {
		done := s.underWay.Pop()
		n += done.finishes
		s.free <- done
	}
	if n > 0 {
		s.events.Sent(n)
	}
	return nil
}
