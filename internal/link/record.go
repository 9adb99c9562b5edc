package link

import (
	"fmt"

	"github.com/penstock-go/penstock/internal/base/size"
	"github.com/penstock-go/penstock/internal/flow"
)

// RecordSize returns the room for one record, in whole cache lines. A record is a frame's descriptor, followed by its side
// data. A link whose producer writes to the consumer's host memory gives it an array of them.
func RecordSize(sideDataSize int) int { return size.RoundUp(flow.DescriptorSize+sideDataSize, 64) }

// EncodeRecord writes the transfer's record to b, and returns its length.
func (t *Transfer) EncodeRecord(b []byte) int {
	t.Descriptor.Encode(b)
	return flow.DescriptorSize + copy(b[flow.DescriptorSize:], t.SideData)
}

// DecodeRecord reads the record for t.Slot. The producer may still be writing to b, so the side data is copied to the ring's
// arena, where it can be validated.
func (t *Transfer) DecodeRecord(b []byte, ring *Ring) error {
	t.SideData = nil
	if err := t.Descriptor.Decode(b, ring.Layout.SlotSize, ring.SideData.Size()); err != nil {
		return err
	}
	if slot := int(t.Descriptor.SourceSlot); ring.Borrowed() && slot >= ring.SourceSlots {
		return fmt.Errorf("%w: a frame in slot %d of a ring of %d", flow.ErrProtocol, slot, ring.SourceSlots)
	}
	if n := int(t.Descriptor.SideDataLength); n > 0 {
		t.SideData = ring.SideData.Slot(t.Slot, n)
		copy(t.SideData, b[flow.DescriptorSize:])
	}
	return nil
}
