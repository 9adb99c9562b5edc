package rdmalink

import (
	"encoding/binary"

	"github.com/penstock-go/penstock/internal/flow"
)

// A packet on the control pair is its kind, the count of packets that its sender has taken, and a body.
const (
	headerSize = 5
	maxPacket  = headerSize + flow.MaxMessage
)

// The kinds of packet.
const (
	packetMessage = 1 + iota
	packetAck     // only the header
	packetHello   // the consumer is connected
	packetProbed  // the body is how many of the probe's two writes completed, then the status of the next
)

// windowSize is the number of receives that each end keeps posted on the control pair.
const windowSize = 32

// A window keeps an end from sending a packet for which the peer has no receive.
//
// The last place is kept for an ack, and one is due only when it frees half of the peer's window.
// So if both ends have filled theirs, the later of their last packets is an ack that opens the other.
type window struct {
	sent, acked uint32 // our packets, and those of them that the peer has taken
	taken, told uint32 // the peer's packets whose receives are posted again, and the count that it last heard
}

func (w *window) canSend(kind byte) bool {
	if kind == packetAck {
		return w.sent-w.acked < windowSize && w.taken-w.told >= windowSize/2
	}
	return w.sent-w.acked < windowSize-1
}

// encode appends a packet to b. Call didSend if it goes out.
func (w *window) encode(b []byte, kind byte, body []byte) []byte {
	return append(binary.LittleEndian.AppendUint32(append(b, kind), w.taken), body...)
}

func (w *window) didSend() { w.sent, w.told = w.sent+1, w.taken }

// take accounts for a packet from the peer, whose receive has been posted again.
func (w *window) take(packet []byte) (kind byte, body []byte, err error) {
	if len(packet) < headerSize {
		return 0, nil, malformed("a control packet of %d bytes", len(packet))
	}
	acked := binary.LittleEndian.Uint32(packet[1:])
	if acked-w.acked > w.sent-w.acked {
		return 0, nil, malformed("it claims to have taken %d control packets of %d", acked, w.sent)
	}
	w.acked = acked
	w.taken++
	return packet[0], packet[headerSize:], nil
}
