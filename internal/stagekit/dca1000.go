package stagekit

import "encoding/binary"

// The sizes of a packet that TI's DCA1000 capture card sends.
const (
	DCAHeaderBytes = 10
	DCAFullPayload = 1456 // in every packet but a recording's last
)

// DCAPosition returns a DCA1000 packet's number, which starts at 1, and how many bytes of samples were sent before it.
// These are the header's first four bytes and its last six. In a recording, other fields may lie between them.
func DCAPosition(header []byte) (number uint32, bytesBefore int64) {
	le, count := binary.LittleEndian, header[len(header)-6:]
	return le.Uint32(header), int64(le.Uint32(count)) | int64(le.Uint16(count[4:]))<<32
}
