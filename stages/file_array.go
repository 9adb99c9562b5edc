package stages

import (
	"fmt"
	"slices"

	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/pipeline"
)

// An array reads the rows of a frame, or of one of its parts, for a sink that writes them to a file.
type array struct {
	pipeline.Format
	isPart   bool
	rowBytes int    // when packed
	packed   []byte // reused for each strided frame
}

// plainName is what a file calls the array of a frame that has no parts.
const plainName = "data"

// arraysOf returns an array for each part of a complete format, or one for the whole frame.
func arraysOf(f pipeline.Format) ([]*array, error) {
	formats := f.Parts
	if len(formats) == 0 {
		formats = []pipeline.Format{f}
		formats[0].Name = plainName
	}
	arrays := make([]*array, len(formats))
	for i, format := range formats {
		if format.Type.Size() == 0 { // a type from a later version is kept as bytes
			format.Type, format.Shape, format.Strides = pipeline.Uint8, []int{format.Size}, nil
		}
		bytes := format.Type.Size()
		for _, n := range format.Shape {
			if bytes *= n; bytes > gpuring.MaxSlotSize { // strides of 0 can repeat a few bytes that often
				return nil, fmt.Errorf("%s is over 1 GiB when packed", format)
			}
		}
		arrays[i] = &array{Format: format, isPart: len(f.Parts) > 0, rowBytes: bytes / format.Shape[0]}
	}
	return arrays, nil
}

// read returns the array's rows in a frame, densely packed, and their number, which may be [pipeline.Absent]. The data
// is valid until the next call, or the frame's release.
func (a *array) read(f pipeline.Frame) (data []byte, rows int, err error) {
	span := f.Data()
	if a.isPart {
		part := f.Part(a.Name)
		if span = part.Data; !part.Present {
			return nil, pipeline.Absent, nil
		}
	}
	rows = a.Rows(span.Len())
	end, _ := a.RowBytes(rows) // Rows is within the declaration
	if a.Strides != nil {
		end = max(end, rows*a.Strides[0]) // the last row may come with its padding
	}
	switch {
	case rows < a.Shape[0] && span.Len() > end:
		return nil, 0, fmt.Errorf("frame %d has %d bytes of %s, which end within a row: send whole rows", f.Sequence(), span.Len(), a.Format)
	case rows == 0:
		return nil, 0, nil
	case a.Strides == nil:
		return span.Bytes()[:end], rows, nil
	}
	var shape [8]int
	copy(shape[:], a.Shape)
	shape[0] = rows
	a.packed = appendPacked(slices.Grow(a.packed[:0], rows*a.rowBytes), span.Bytes(), shape[:len(a.Shape)], a.Strides, a.Type.Size())
	return a.packed, rows, nil
}

// appendPacked appends the elements of a strided array in order.
func appendPacked(dst, src []byte, shape, strides []int, element int) []byte {
	for last := len(shape) - 1; last >= 0 && strides[last] == element; last-- {
		shape, element = shape[:last], element*shape[last]
	}
	if len(shape) == 0 {
		return append(dst, src[:element]...)
	}
	for i := range shape[0] {
		dst = appendPacked(dst, src[i*strides[0]:], shape[1:], strides[1:], element)
	}
	return dst
}
