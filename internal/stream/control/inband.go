package control

import (
	"context"
	"encoding/binary"
	"fmt"
	"sync"

	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/link"
)

// A Kind is the type of an in-band message.
type Kind byte

// The kinds. The consumer sends the requests, and the producer the rest.
const (
	KindDescribe Kind = 'd'
	KindJoin     Kind = 'j'
	KindPause    Kind = 'p'
	KindReady    Kind = 'r'
	KindAnswer   Kind = 'a' // its number is that of the request
	KindFormat   Kind = 'f' // its number is the format's
)

// Messages are split into fragments. A fragment holds its type, its flags, the message's kind, the message's number (4 bytes),
// and a part of the message's JSON.
const (
	typeFragment   = 5
	fragmentHeader = 7
	flagFirst      = 1
	flagLast       = 2
)

// A Packet is a reassembled in-band message.
type Packet struct {
	Kind   Kind
	Number uint32
	JSON   []byte
}

// InBand carries set-up messages and formats of any size on an open connection, without NATS.
type InBand struct {
	conn  link.Conn
	limit int

	sending  sync.Mutex
	fragment []byte

	partial []byte // the message that Receive is reassembling
}

// NewProducerInBand returns the producer's end, which accepts only messages as small as a request.
func NewProducerInBand(conn link.Conn) *InBand { return &InBand{conn: conn, limit: maxRequest} }

// NewConsumerInBand returns the consumer's end.
func NewConsumerInBand(conn link.Conn) *InBand { return &InBand{conn: conn, limit: maxFormatJSON} }

// Send sends a set-up message. It waits while the peer is not reading.
func (b *InBand) Send(ctx context.Context, kind Kind, number uint32, m Message) error {
	data, err := Encode(m)
	if err != nil {
		return err
	}
	return b.send(ctx, Packet{kind, number, data})
}

// SendFormat sends a format's JSON, which must precede its first frame on the connection.
func (b *InBand) SendFormat(ctx context.Context, number uint32, text []byte) error {
	return b.send(ctx, Packet{KindFormat, number, text})
}

func (b *InBand) send(ctx context.Context, p Packet) error {
	b.sending.Lock()
	defer b.sending.Unlock()
	for flags, rest := byte(flagFirst), p.JSON; flags&flagLast == 0; flags &^= flagFirst {
		n := min(len(rest), flow.MaxMessage-fragmentHeader)
		if n == len(rest) {
			flags |= flagLast
		}
		b.fragment = binary.LittleEndian.AppendUint32(append(b.fragment[:0], typeFragment, flags, byte(p.Kind)), p.Number)
		b.fragment, rest = append(b.fragment, rest[:n]...), rest[n:]
		if err := b.conn.Deliver(ctx, b.fragment); err != nil {
			return err
		}
	}
	return nil
}

// Receive handles a message from the link. If that is a packet's last fragment, it returns the packet.
func (b *InBand) Receive(message []byte) (*Packet, error) {
	if len(message) < fragmentHeader || message[0] != typeFragment {
		return nil, nil
	}
	flags, part := message[1], message[fragmentHeader:]
	if flags&flagFirst != 0 { // the previous message may be incomplete
		b.partial = nil
	}
	if len(b.partial)+len(part) > b.limit {
		return nil, fmt.Errorf("%w: a set-up message of over %d bytes", flow.ErrProtocol, b.limit)
	}
	b.partial = append(b.partial, part...)
	if flags&flagLast == 0 {
		return nil, nil
	}
	p := &Packet{Kind(message[2]), binary.LittleEndian.Uint32(message[3:]), b.partial}
	b.partial = nil
	return p, nil
}

// Answer decodes a reply. A refusal is returned as a *Refusal.
func (p *Packet) Answer(into Message) error {
	return decodeReply("the producer's answer", p.JSON, into)
}
