package pipeline

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"unsafe"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/internal/base/size"
)

// MaxParts is the most parts that a format has.
const MaxParts = 64

// Absent is the rows or length of a part that is left out of a frame. That differs from a part with no rows.
const Absent = -1

// partAlignment suits kernels and DLPack.
const partAlignment = 256

// completeParts completes each part, and makes the format that of the bytes which hold them all.
func (f Format) completeParts() (Format, error) {
	switch {
	case len(f.Parts) > MaxParts:
		return f, fmt.Errorf("%d parts: the limit is %d", len(f.Parts), MaxParts)
	case f.Type != "" && f.Type != Uint8 || len(f.Shape) > 1 || f.Strides != nil || f.VariableRows:
		return f, errors.New("a format with parts has no type, shape or rows of its own: set them in each part, or clear Parts")
	}
	f.Parts, f.Shape, f.Size = slices.Clone(f.Parts), nil, 0
	for i, part := range f.Parts {
		err := checkName(part.Name)
		switch {
		case err != nil:
		case f.PartIndex(part.Name) != i:
			err = errors.New("two parts have that name")
		case len(part.Parts) > 0 || len(part.Metadata) > 0 || part.Items != 0:
			err = errors.New("only a whole frame has parts, metadata or items")
		default:
			f.Parts[i], err = part.Complete()
		}
		if err != nil {
			return f, fmt.Errorf("the part %.40q: %w", part.Name, err)
		}
		if f.Size = size.RoundUp(f.Size, partAlignment) + f.Parts[i].Size; f.Size > gpuring.MaxSlotSize {
			return f, fmt.Errorf("the parts up to %q need %d bytes: %w", part.Name, f.Size, errTooLarge)
		}
	}
	return f, nil
}

// PartIndex returns the index in Parts of the part with that name, or -1.
func (f Format) PartIndex(name string) int { return partIndex(f.Parts, name) }

func partIndex(parts []Format, name string) int {
	for i := range parts {
		if parts[i].Name == name {
			return i
		}
	}
	return -1
}

// PartOffset returns where a part starts in each frame of a complete format. It is a multiple of 256 bytes.
func (f Format) PartOffset(index int) int { return partOffset(f.Parts, index) }

func partOffset(parts []Format, index int) (offset int) {
	for i := range parts[:index] {
		offset += size.RoundUp(parts[i].Size, partAlignment)
	}
	return offset
}

// row returns the bytes that one row of a complete format spans, and the bytes from one row to the next.
func (f *Format) row() (span, stride int) {
	span = max(f.Type.Size(), 1)
	for i, n := range f.Shape[1:] {
		if f.Strides == nil {
			span *= n
		} else {
			span += (n - 1) * f.Strides[i+1]
		}
	}
	if f.Strides == nil {
		return span, span
	}
	return span, f.Strides[0]
}

// Rows returns how many whole rows there are in the first bytes of a frame or a part. The format must be complete.
func (f Format) Rows(bytes int) int {
	switch span, stride := f.row(); {
	case bytes < span:
		return 0
	case stride == 0:
		return f.Shape[0]
	default:
		return min((bytes-span)/stride+1, f.Shape[0])
	}
}

// RowBytes returns how many bytes hold the first rows of a frame or a part. The format must be complete.
func (f Format) RowBytes(rows int) (int, error) {
	switch {
	case rows < 0 || rows > f.Shape[0]:
		return 0, fmt.Errorf("%d rows, but %s declares from 0 to %d", rows, f, f.Shape[0])
	case rows == 0:
		return 0, nil
	}
	span, stride := f.row()
	if stride == 0 && rows != f.Shape[0] {
		return 0, fmt.Errorf("%d rows of %s, whose rows have a stride of 0, so that its length cannot say how many there are", rows, f)
	}
	return (rows-1)*stride + span, nil
}

// A Part is one named array of a frame. The zero Part is absent.
type Part struct {
	// Data holds the rows that the part has in this frame. It is valid until the frame is released.
	Data    gpu.Span
	Rows    int
	Present bool
}

// Rows returns the length of the frame's outermost dimension. For a frame with parts, see [Part.Rows].
func (f Frame) Rows() int { return f.live().format.Rows(f.Data().Len()) }

// Part returns one of the frame's parts. It is absent if the sender left it out, or if the format has no such part.
func (f Frame) Part(name string) Part {
	h := f.live()
	i := partIndex(h.format.Parts, name)
	if i < 0 {
		return Part{}
	}
	data := f.Data()
	offset, length := h.part(i, data.Len())
	if length == Absent {
		return Part{}
	}
	offset = min(offset, data.Len()) // an empty part may start beyond the frame's end
	return Part{data.Slice(offset, offset+length), h.format.Parts[i].Rows(length), true}
}

// part locates a part in a frame of n bytes. Unless it was given a length, it is as long as the frame allows.
func (h *header) part(index, n int) (offset, length int) {
	offset, length = partOffset(h.format.Parts, index), h.format.Parts[index].Size
	if h.side != nil && len(h.side.parts) > 0 {
		length = h.side.parts.at(index)
	}
	return offset, min(length, max(n-offset, 0))
}

// Part returns the memory for one of the output's parts, with room for all its rows. If the format declares no such
// part, Part panics, which fails the stage with a plain error.
func (d Draft) Part(name string) gpu.Span {
	format := d.format()
	i := partIndex(format.Parts, name)
	if i < 0 {
		panic(misuse{fmt.Errorf("write the part %q: the output's format is %s, so add it to Format.Parts", name, format)})
	}
	offset := partOffset(format.Parts, i)
	return d.claim.Data().Slice(offset, offset+format.Parts[i].Size)
}

// SendRows is [Draft.Send] for the first rows of a frame. For a format with parts, give a count for each part, which
// may be [Absent]. Or give one count, which is for all the parts that have [Format.VariableRows], and the others are
// sent whole. With no count, everything is sent whole.
func (d Draft) SendRows(rows ...int) error {
	var lengths [MaxParts]int
	format := d.format()
	parts := format.Parts
	if len(parts) == 0 {
		parts = unsafe.Slice(format, 1)
	}
	shared := len(rows) == 1 && slices.ContainsFunc(parts, func(p Format) bool { return p.VariableRows })
	if len(rows) != 0 && len(rows) != len(parts) && !shared {
		d.Discard()
		return fmt.Errorf("send %d row counts for %s: give one for each part, or one for the parts with VariableRows", len(rows), format)
	}
	for i := range parts {
		part, n := &parts[i], parts[i].Shape[0]
		if len(rows) == len(parts) {
			n = rows[i]
		} else if shared && part.VariableRows {
			n = rows[0]
		}
		var err error
		if n == Absent && len(format.Parts) > 0 {
			lengths[i] = Absent
		} else if n == part.Shape[0] && !part.VariableRows {
			lengths[i] = part.Size // which may be more than its shape describes
		} else if lengths[i], err = part.RowBytes(n); err != nil {
			d.Discard()
			return fmt.Errorf("send %w", err)
		}
	}
	if len(format.Parts) == 0 {
		return d.Send(lengths[0])
	}
	return d.SendParts(lengths[:len(parts)]...)
}

// SendParts is [Draft.SendRows] with the length of each part in bytes, or [Absent].
//
// The frame's data runs to the end of the last part that has any bytes. Unused rows before that travel too, so put a
// large part that varies last.
func (d Draft) SendParts(lengths ...int) error {
	format, side := d.format(), d.header().ownSide()
	side.parts = side.parts[:0]
	for _, n := range lengths {
		side.parts = side.parts.append(n)
	}
	end, err := format.checkParts(side.parts)
	if err != nil {
		d.Discard()
		return fmt.Errorf("send %w", err)
	}
	return d.Send(end)
}

// checkParts checks lengths against the format's parts, and returns where the last byte ends.
func (f *Format) checkParts(lengths partLengths) (end int, err error) {
	if lengths.count() != len(f.Parts) {
		return 0, fmt.Errorf("%d parts, but %s declares %d", lengths.count(), f.String(), len(f.Parts))
	}
	for i := range f.Parts {
		switch n := lengths.at(i); {
		case n < Absent || n > f.Parts[i].Size:
			return 0, fmt.Errorf("%d bytes of the part %q, which is declared to have from 0 to %d", n, f.Parts[i].Name, f.Parts[i].Size)
		case n > 0:
			end = partOffset(f.Parts, i) + n
		}
	}
	return end, nil
}

// sameParts reports whether the lengths of one format's parts also describe the other's.
func sameParts(a, b []Format) bool {
	return slices.EqualFunc(a, b, func(a, b Format) bool { return a.Name == b.Name && a.Size == b.Size })
}

func describeParts(parts []Format) string {
	described := make([]string, len(parts))
	for i, part := range parts {
		described[i] = part.String()
	}
	return "{" + strings.Join(described, ", ") + "}"
}

// partLengths holds each part's length in bytes, or Absent, as a little-endian int32.
type partLengths []byte

func (p partLengths) count() int   { return len(p) / 4 }
func (p partLengths) at(i int) int { return int(int32(le.Uint32(p[4*i:]))) }

// append saturates, so that a length beyond any limit stays beyond it.
func (p partLengths) append(n int) partLengths {
	return le.AppendUint32(p, uint32(min(max(n, -1<<31), 1<<31-1)))
}

// An Element is a Go type that a frame's elements can be viewed as.
type Element interface {
	~uint8 | ~int8 | ~uint16 | ~int16 | ~uint32 | ~int32 | ~uint64 | ~int64 | ~float32 | ~float64 | ~complex64 | ~complex128
}

// Elements views a frame's or a part's host memory as a slice of T, with no copy. It is valid as long as the span is.
//
//	scores := pipeline.Elements[float32](f.Part("scores").Data)
func Elements[T Element](data gpu.Span) []T {
	var element T
	if data.Len() < int(unsafe.Sizeof(element)) {
		return nil
	}
	bytes := data.Bytes()
	return unsafe.Slice((*T)(unsafe.Pointer(&bytes[0])), len(bytes)/int(unsafe.Sizeof(element)))
}
