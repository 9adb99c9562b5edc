package stages

import (
	"encoding/binary"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/x448/float16"

	"github.com/penstock-go/penstock/pipeline"
)

// A jsonArray encodes an array as nested JSON arrays.
type jsonArray struct {
	*array
	columns []string // names for the last dimension, which is then written as an object
	// batched is the layout of each frame in an array that is as Batch made it, whose items give their rows. Else it is nil.
	batched *pipeline.Format
}

func newJSONArray(a *array) jsonArray {
	columns := strings.Split(a.Attrs["columns"], ",")
	distinct := slices.Compact(slices.Sorted(slices.Values(columns)))
	if len(a.Shape) < 2 || len(columns) != a.Shape[len(a.Shape)-1] || len(distinct) != len(columns) || distinct[0] == "" {
		columns = nil
	}
	var batched *pipeline.Format
	if a.Kind == BatchKind && len(a.Shape) > 1 && batchedBytes(a.Format) == a.Size/a.Shape[0] {
		batched = &pipeline.Format{Type: a.Type, Shape: a.Shape[1:], VariableRows: true}
		if a.Strides != nil {
			batched.Strides = a.Strides[1:]
		}
	}
	return jsonArray{a, columns, batched}
}

// appendFrom appends the array's rows in a frame, or null.
func (a jsonArray) appendFrom(b []byte, f pipeline.Frame) ([]byte, error) {
	data, rows, err := a.read(f)
	if rows == pipeline.Absent {
		return append(b, "null"...), nil
	}
	if a.batched != nil && rows == len(f.Items()) && f.Format().Kind == BatchKind {
		return a.appendBatch(b, f, data), err
	}
	return a.append(b, data, rows, a.Shape[1:]), err
}

// appendBatch appends the frames of a batch without the zeros that fill their places.
func (a jsonArray) appendBatch(b []byte, f pipeline.Frame, data []byte) []byte {
	name, index := "", f.Format().PartIndex(a.Name)
	if a.isPart {
		name = a.Name
	}
	b = append(b, '[')
	for i := range f.Items() {
		item, rows := &f.Items()[i], a.Shape[1]
		if a.isPart && index < item.Parts() && item.PartLength(index) == pipeline.Absent {
			b = append(b, "null,"...)
			continue
		}
		if part := BatchPart(f, i, name); part.Present && hasWholeRows(a.batched, part.Data.Len()) {
			rows = part.Rows
		}
		b = append(a.append(b, data[i*a.rowBytes:][:rows*(a.rowBytes/a.Shape[1])], rows, a.Shape[2:]), ',')
	}
	return closeList(b, ']')
}

// append appends n entries of the given shape from packed data.
func (a jsonArray) append(b, data []byte, n int, shape []int) []byte {
	named := len(shape) == 0 && a.columns != nil
	brackets := "[]"
	if named {
		brackets = "{}"
	}
	b = append(b, brackets[0])
	for i := range n {
		entry := data[len(data)/n*i:][:len(data)/n]
		if named {
			b = append(appendString(b, a.columns[i]), ':')
		}
		if len(shape) == 0 {
			b = appendElement(b, a.Type, entry)
		} else {
			b = a.append(b, entry, shape[0], shape[1:])
		}
		b = append(b, ',')
	}
	return closeList(b, brackets[1])
}

var complexHalves = map[pipeline.Type]pipeline.Type{
	pipeline.ComplexInt8: pipeline.Int8, pipeline.ComplexInt16: pipeline.Int16,
	pipeline.Complex64: pipeline.Float32, pipeline.Complex128: pipeline.Float64,
}

// appendElement appends one element, whose bytes are all of e.
func appendElement(b []byte, t pipeline.Type, e []byte) []byte {
	var word [8]byte
	copy(word[:], e)
	bits := binary.LittleEndian.Uint64(word[:])
	switch t {
	case pipeline.Bool:
		return strconv.AppendBool(b, bits != 0)
	case pipeline.Uint8, pipeline.Uint16, pipeline.Uint32, pipeline.Uint64:
		return strconv.AppendUint(b, bits, 10)
	case pipeline.Int8, pipeline.Int16, pipeline.Int32, pipeline.Int64:
		unused := 64 - 8*len(e)
		return strconv.AppendInt(b, int64(bits<<unused)>>unused, 10)
	case pipeline.BFloat16:
		return appendFloat(b, float64(math.Float32frombits(uint32(bits)<<16)), 32)
	case pipeline.Float16:
		return appendFloat(b, float64(float16.Frombits(uint16(bits)).Float32()), 32)
	case pipeline.Float32:
		return appendFloat(b, float64(math.Float32frombits(uint32(bits))), 32)
	case pipeline.Float64:
		return appendFloat(b, math.Float64frombits(bits), 64)
	}
	b = append(appendElement(append(b, '['), complexHalves[t], e[:len(e)/2]), ',')
	return append(appendElement(b, complexHalves[t], e[len(e)/2:]), ']')
}

// appendFloat appends the fewest digits that give the value back. JSON has no numbers for NaN and the infinities, so
// they become the strings that Python's float and JavaScript's Number accept.
func appendFloat(b []byte, v float64, bits int) []byte {
	switch size := math.Abs(v); {
	case math.IsNaN(v):
		return append(b, `"NaN"`...)
	case math.IsInf(v, 1):
		return append(b, `"Infinity"`...)
	case math.IsInf(v, -1):
		return append(b, `"-Infinity"`...)
	case size != 0 && size < 1e-6 || size >= 1e15:
		return strconv.AppendFloat(b, v, 'e', -1, bits)
	}
	return strconv.AppendFloat(b, v, 'f', -1, bits)
}
