package tcplink

import (
	"encoding/binary"

	"github.com/penstock-go/penstock/internal/flow"
)

// A segment holds a count of pieces (u32), a header for each piece, and then their payloads back to back. A piece is a frame or
// part of one. Its header holds its transfer's number on this connection (u64), its offset in the frame (u32), its length
// (u32), and the frame's descriptor. Last comes the side data of each frame whose piece at offset 0 is in the segment.
const (
	countSize  = 4
	headerSize = 16 + flow.DescriptorSize

	maxPieces  = 128
	maxPayload = 1 << 20
	minSplit   = 256 << 10 // below this, a piece's fixed costs outweigh spreading it over sockets
)

var le = binary.LittleEndian

// payloadLimit is the largest payload of a segment, for a stream with the given slot size.
func payloadLimit(slotSize int) int { return min(maxPieces*slotSize, maxPayload) }

func appendHeader(b []byte, transfer uint64, offset, n int, d *flow.Descriptor) []byte {
	b = le.AppendUint32(le.AppendUint32(le.AppendUint64(b, transfer), uint32(offset)), uint32(n))
	b = append(b, make([]byte, flow.DescriptorSize)...)
	d.Encode(b[len(b)-flow.DescriptorSize:])
	return b
}
