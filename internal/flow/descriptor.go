package flow

import (
	"encoding/binary"
	"fmt"
	"math"
)

// DescriptorSize is a descriptor's size on the wire.
const DescriptorSize = 176

// InStagesUnit is the unit of Descriptor.InStages, in nanoseconds.
const InStagesUnit = 100

// A Descriptor is a frame's header. Links write it to host memory, so that the consumer's CPU never has to read GPU memory.
// Times are nanoseconds since 1970.
type Descriptor struct {
	// Epoch and Sequence are those that the frame's first source gave it. A relay keeps them.
	Epoch, Sequence uint64
	Length          uint32
	// SideDataLength is the size of the frame's part lengths, metadata and items, which links carry to host memory too.
	SideDataLength uint32
	Flags          uint32
	// Transfer counts the frames sent to this consumer before this one, across all of its connections.
	Transfer uint64
	// Position counts the frames offered to this subscription before this one. SourceLost is how many of those the source lost.
	// They let a consumer detect every gap without relying on sequence numbers.
	Position, SourceLost uint64
	Format               uint32 // the number of the frame's format within the stream
	SourceSlot           uint16 // where the frame lies in the producer's ring, for a consumer that reads it there

	Captured  int64 // by the clock that the format declares
	Ingested  int64 // when its latency starts; this and the next two are by the producer's real-time clock
	Published int64 // when the frame was offered to the consumers
	Posted    int64 // when the frame had credit and was given to the link
	// InStages is the time from when the source sent the frame until Published, in InStagesUnits.
	InStages uint32
	// Adding Skew to the producer's clock gives the capturing host's clock, to within SkewError. SkewHost identifies that
	// host. All are 0 unless the frame was relayed from another host. See package clock.
	Skew                int64
	SkewError, SkewHost uint32

	Dropped [producerCauses]uint32 // this subscription's totals so far, modulo 2³²
	LeadIn  uint32                 // how many of those came before its first key frame

	TraceID    [16]byte // zero if the frame is not traced
	SpanID     [8]byte
	TraceFlags byte
}

// Finished says that GPU work was still writing the frame until now. That time belongs to the producer's stages, and not to the
// wait for credit or to the link.
func (d *Descriptor) Finished(now int64) {
	d.InStages = uint32(min(int64(d.InStages)+max(now-d.Published, 0)/InStagesUnit, math.MaxUint32))
	d.Published, d.Posted = now, now
}

var le = binary.LittleEndian

// Encode writes DescriptorSize bytes.
func (d *Descriptor) Encode(b []byte) {
	b = b[:DescriptorSize]
	le.PutUint64(b[0:], d.Sequence)
	le.PutUint32(b[8:], d.Length)
	le.PutUint32(b[12:], d.Flags)
	le.PutUint64(b[16:], d.Transfer)
	le.PutUint64(b[24:], uint64(d.Captured))
	le.PutUint64(b[32:], uint64(d.Published))
	le.PutUint64(b[40:], uint64(d.Posted))
	for i, n := range d.Dropped {
		le.PutUint32(b[48+4*i:], n)
	}
	le.PutUint32(b[84:], d.LeadIn)
	copy(b[88:], d.TraceID[:])
	copy(b[104:], d.SpanID[:])
	le.PutUint32(b[112:], d.SideDataLength)
	le.PutUint32(b[116:], d.InStages)
	le.PutUint64(b[120:], uint64(d.Skew))
	le.PutUint32(b[128:], d.SkewError)
	le.PutUint32(b[132:], d.Format)
	le.PutUint64(b[136:], uint64(d.Ingested))
	le.PutUint64(b[144:], d.Position)
	le.PutUint64(b[152:], d.SourceLost)
	le.PutUint64(b[160:], d.Epoch)
	le.PutUint32(b[168:], uint32(d.TraceFlags)|uint32(d.SourceSlot)<<16)
	le.PutUint32(b[172:], d.SkewHost)
}

// Decode reads a descriptor from a peer, and checks that its payload and its side data fit in the given sizes. The peer may
// still be writing to b, so each field is read once, and only the copy is checked.
func (d *Descriptor) Decode(b []byte, slotSize, sideDataSize int) error {
	if len(b) < DescriptorSize {
		return fmt.Errorf("%w: a descriptor of %d bytes, not %d", ErrProtocol, len(b), DescriptorSize)
	}
	d.Sequence, d.Length, d.Flags, d.Transfer = le.Uint64(b[0:]), le.Uint32(b[8:]), le.Uint32(b[12:]), le.Uint64(b[16:])
	d.Captured, d.Published, d.Posted = int64(le.Uint64(b[24:])), int64(le.Uint64(b[32:])), int64(le.Uint64(b[40:]))
	for i := range d.Dropped {
		d.Dropped[i] = le.Uint32(b[48+4*i:])
	}
	d.LeadIn = le.Uint32(b[84:])
	copy(d.TraceID[:], b[88:])
	copy(d.SpanID[:], b[104:])
	d.SideDataLength = le.Uint32(b[112:])
	d.InStages, d.Skew, d.SkewError = le.Uint32(b[116:]), int64(le.Uint64(b[120:])), le.Uint32(b[128:])
	d.Format, d.Ingested, d.Position, d.SourceLost = le.Uint32(b[132:]), int64(le.Uint64(b[136:])), le.Uint64(b[144:]), le.Uint64(b[152:])
	d.Epoch, d.TraceFlags, d.SourceSlot, d.SkewHost = le.Uint64(b[160:]), b[168], le.Uint16(b[170:]), le.Uint32(b[172:])
	if int64(d.Length) > int64(slotSize) {
		return fmt.Errorf("%w: a frame of %d bytes for a slot of %d", ErrProtocol, d.Length, slotSize)
	}
	if int64(d.SideDataLength) > int64(sideDataSize) {
		return fmt.Errorf("%w: a frame has %d bytes of part lengths, metadata and items, but its stream declares at most %d", ErrProtocol, d.SideDataLength, sideDataSize)
	}
	return nil
}
