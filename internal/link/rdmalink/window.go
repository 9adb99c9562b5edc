package rdmalink

import (
	"encoding/binary"

	"github.com/penstock-go/penstock/internal/flow"
)

// A control packet holds its kind (1 byte), the number of packets that its sender has received (4 bytes), and a body.
const (
	headerSize = 5
	maxPacket  = headerSize + flow.MaxMessage
)

// The kinds of packet.
const (
	packetMessage = 1 + iota
	packetAck     // only the header
	packetHello   // the consumer is connected
	packetProbed  // the body is the number of probe writes that completed, then the status of the one that failed
)

// windowSize is the number of receives that each end keeps posted on the control pair.
const windowSize = 32

// A window is the flow control of the control queue pair. It stops an end from sending when the peer has no receive posted.
//
// The last place in the window is reserved for an ack, and an ack is sent only when it frees half of the peer's window. This
// avoids deadlock: if both ends have filled their windows, the later of their last packets is an ack that reopens the other's.
type window struct {
	sent, acked        uint32 // packets sent, and how many of them the peer has acknowledged
	received, reported uint32 // packets received (with their receives posted again), and how many of them we have acknowledged
}

func (w *window) canSend(kind byte) bool {
	if kind == packetAck {
		return w.sent-w.acked < windowSize && w.received-w.reported >= windowSize/2
	}
	return w.sent-w.acked < windowSize-1
}

// encode appends a packet to b. Call didSend if the packet is sent.
func (w *window) encode(b []byte, kind byte, body []byte) []byte {
	return append(binary.LittleEndian.AppendUint32(append(b, kind), w.received), body...)
}

func (w *window) didSend() { w.sent, w.reported = w.sent+1, w.received }

// receive accounts for a packet from the peer, whose receive has been posted again.
func (w *window) receive(packet []byte) (kind byte, body []byte, err error) {
	if len(packet) < headerSize {
		return 0, nil, malformed("a control packet of %d bytes", len(packet))
	}
	acked := binary.LittleEndian.Uint32(packet[1:])
	if acked-w.acked > w.sent-w.acked {
		return 0, nil, malformed("it acknowledges %d control packets, but only %d were sent", acked, w.sent)
	}
	w.acked = acked
	w.received++
	return packet[0], packet[headerSize:], nil
}
