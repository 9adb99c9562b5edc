package stages

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"

	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/internal/stagekit"
	"github.com/penstock-go/penstock/pipeline"
)

// WriteNPY returns a sink that writes frames in host or pinned memory to a new, empty file, as one NumPy array of
// frames × shape. The caller closes w after the pipeline has run.
//
// Strided frames are packed, and short ones padded with zeros, with a warning. Complex integers, which NumPy
// lacks, get a last dimension of 2. A change of type or shape is an error. The header counts a frame only once it
// is written, so a file that a kill or a full disk cuts short still opens, with its whole frames.
func WriteNPY(w io.WriterAt) pipeline.Sink { return &npyWriter{w: w} }

type npyWriter struct {
	w      io.WriterAt
	format pipeline.Format
	array  npyArray
	frames int64
	warned bool

	header, padded, packed []byte
}

// npyHeaderBytes has room for any shape, so that the header is rewritten in place, within one sector.
const npyHeaderBytes = 256

var npyTypes = map[pipeline.Type]string{
	pipeline.Uint8: "|u1", pipeline.Int8: "|i1", pipeline.Uint16: "<u2", pipeline.Int16: "<i2", pipeline.Uint32: "<u4", pipeline.Int32: "<i4",
	pipeline.Float16: "<f2", pipeline.Float32: "<f4", pipeline.Float64: "<f8", pipeline.Complex64: "<c8", pipeline.Complex128: "<c16",
	pipeline.ComplexInt8: "|i1", pipeline.ComplexInt16: "<i2", pipeline.Uint64: "<u8", pipeline.Int64: "<i8", pipeline.Bool: "|b1",
}

// An npyArray is one frame, as the file holds it.
type npyArray struct {
	descr string
	shape []int
	bytes int
}

func newNPYArray(f pipeline.Format) (npyArray, error) {
	a := npyArray{npyTypes[f.Type], f.Shape, f.Type.Size()}
	if a.descr == "" {
		return a, fmt.Errorf("NumPy has no type for %s: write raw frames instead", f)
	}
	for _, n := range f.Shape {
		if a.bytes *= n; a.bytes > gpuring.MaxSlotSize {
			return a, fmt.Errorf("a frame of %s is over 1 GiB when packed", f)
		}
	}
	if f.Type == pipeline.ComplexInt8 || f.Type == pipeline.ComplexInt16 {
		a.shape = append(slices.Clone(a.shape), 2)
	}
	return a, nil
}

func (*npyWriter) Name() string { return "write-npy" }

func (n *npyWriter) OpenSink(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	in := env.Inputs()[0]
	if err := stagekit.OnHost(in); err != nil {
		return nil, err
	}
	array, err := newNPYArray(in.Format)
	if err != nil {
		return nil, err
	}
	if n.frames > 0 && (array.descr != n.array.descr || !slices.Equal(array.shape, n.array.shape)) {
		return nil, fmt.Errorf("after %d frames the format changed from %s to %s, and a .npy file holds one type and shape: write the rest to another file",
			n.frames, n.format, in.Format)
	}
	n.format, n.array = in.Format, array
	if err := n.writeHeader(0); err != nil {
		return nil, fmt.Errorf("write the header, which needs a file and not a pipe: %w", err)
	}
	need := array.bytes
	if in.Format.Strides != nil {
		need = in.Format.Type.Size()
		for i, stride := range in.Format.Strides {
			need += (in.Format.Shape[i] - 1) * stride
		}
	}
	return func(_ context.Context, f pipeline.Frame) error {
		data := f.Data().Bytes()
		if len(data) < need {
			if !n.warned {
				n.warned = true
				env.Logger().Warn("frames that are shorter than their shape are padded with zeros in the .npy file",
					"first", f.Sequence(), "bytes", len(data), "shape_bytes", need)
			}
			n.padded = slices.Grow(n.padded[:0], need)[:need]
			clear(n.padded[copy(n.padded, data):])
			data = n.padded
		}
		if in.Format.Strides != nil {
			n.packed = appendPacked(n.packed[:0], data, in.Format.Shape, in.Format.Strides, in.Format.Type.Size())
			data = n.packed
		}
		return n.write(data[:array.bytes])
	}, nil
}

func (n *npyWriter) write(data []byte) error {
	end := npyHeaderBytes + n.frames*int64(len(data))
	_, err := n.w.WriteAt(data, end)
	if err == nil {
		err = n.writeHeader(1)
	}
	if err == nil {
		n.frames++
		return nil
	}
	if file, ok := n.w.(interface{ Truncate(int64) error }); ok {
		err = errors.Join(err, file.Truncate(end))
	}
	return fmt.Errorf("after %d whole frames: %w", n.frames, err)
}

// writeHeader counts that many frames more than there were.
func (n *npyWriter) writeHeader(more int64) error {
	h := append(n.header[:0], "\x93NUMPY\x01\x00"...)
	h = append(h, npyHeaderBytes-10, 0)
	h = append(append(append(h, "{'descr': '"...), n.array.descr...), "', 'fortran_order': False, 'shape': ("...)
	h = strconv.AppendInt(h, n.frames+more, 10)
	for _, size := range n.array.shape {
		h = strconv.AppendInt(append(h, ", "...), int64(size), 10)
	}
	for h = append(h, "), }"...); len(h) < npyHeaderBytes-1; {
		h = append(h, ' ')
	}
	n.header = append(h, '\n')
	_, err := n.w.WriteAt(n.header, 0)
	return err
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
