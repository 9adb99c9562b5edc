// Package dca1000 reads the header that TI's DCA1000 puts before its samples, in packets and in recordings.
package dca1000

import "encoding/binary"

// The sizes of a packet on the wire.
const (
	HeaderBytes = 10
	FullPayload = 1456 // in every packet but a recording's last
)

// Position returns a packet's number, which starts at 1, and how many bytes of samples were sent before it.
// These are the header's first four bytes and its last six. In a recording, other fields may lie between them.
func Position(header []byte) (number uint32, bytesBefore int64) {
	le, count := binary.LittleEndian, header[len(header)-6:]
	return le.Uint32(header), int64(le.Uint32(count)) | int64(le.Uint16(count[4:]))<<32
}
