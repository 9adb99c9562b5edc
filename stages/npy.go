package stages

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"strconv"

	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/internal/stagekit"
	"github.com/penstock-go/penstock/pipeline"
)

// WriteNPY returns a sink that writes frames as one NumPy array, with the frame number as a new first axis. The frames must
// be in host or pinned memory, and w must be a new, empty file. Close w after the pipeline has finished.
//
// Batches and IQ samples are instead concatenated along their own first axis, so ten pictures in batches of eight make
// an array of ten pictures. Any other frame that is shorter than its shape is an error, and so is a change of layout.
// Strided frames are packed. NumPy has no complex integers, so those get an extra last axis of length 2.
//
// The header is updated after each frame is written. If the process is killed or the disk fills up, the file can still
// be opened, and holds all its complete frames.
func WriteNPY(w io.WriterAt) pipeline.Sink { return &npyWriter{w: w} }

type npyWriter struct {
	w      io.WriterAt
	format pipeline.Format
	row    npyRow
	frames int64
	rows   int64 // the length of the file's first axis

	header, packed []byte
}

// npyHeaderBytes is enough for any shape, so the header can be rewritten in place, within one disk sector.
const npyHeaderBytes = 256

var npyTypes = map[pipeline.Type]string{
	pipeline.Uint8: "|u1", pipeline.Int8: "|i1", pipeline.Uint16: "<u2", pipeline.Int16: "<i2", pipeline.Uint32: "<u4", pipeline.Int32: "<i4",
	pipeline.Float16: "<f2", pipeline.Float32: "<f4", pipeline.Float64: "<f8", pipeline.Complex64: "<c8", pipeline.Complex128: "<c16",
	pipeline.ComplexInt8: "|i1", pipeline.ComplexInt16: "<i2", pipeline.Uint64: "<u8", pipeline.Int64: "<i8", pipeline.Bool: "|b1",
}

// An npyRow is one entry along the file's first axis.
type npyRow struct {
	descr string // NumPy's name for the element type
	dims  string // the rest of the array's shape after the first axis, such as ", 480, 640"
	bytes int    // when packed

	// The row's layout in a frame.
	strides  []int // nil if it is packed
	extent   int   // bytes from its first element to the end of its last
	step     int   // bytes from one row to the next
	perFrame int   // rows in a full frame
}

func newNPYRow(f pipeline.Format) (npyRow, error) {
	r, shape := npyRow{descr: npyTypes[f.Type], bytes: f.Type.Size(), perFrame: 1}, rowShape(f)
	if r.descr == "" {
		return r, fmt.Errorf("NumPy has no type for %s: write raw frames instead", f)
	}
	for _, n := range shape {
		r.dims += ", " + strconv.Itoa(n)
		if r.bytes *= n; r.bytes > gpuring.MaxSlotSize {
			return r, fmt.Errorf("a frame of %s is over 1 GiB when packed", f)
		}
	}
	r.extent, r.step = r.bytes, r.bytes
	if f.Strides != nil {
		r.strides, r.extent, r.step = f.Strides[len(f.Shape)-len(shape):], f.Type.Size(), f.Strides[0]
		for i, stride := range r.strides {
			r.extent += (shape[i] - 1) * stride
		}
	}
	if joinsRows(f) {
		r.perFrame = f.Shape[0]
	}
	if f.Type == pipeline.ComplexInt8 || f.Type == pipeline.ComplexInt16 {
		r.dims += ", 2"
	}
	return r, nil
}

// count returns the number of rows in a frame of n bytes. It reports false if the frame is too short to be written.
func (r npyRow) count(n int, joined bool) (rows int, ok bool) {
	switch {
	case n >= (r.perFrame-1)*r.step+r.extent:
		return r.perFrame, true
	case !joined || r.step < r.extent: // a short frame of interleaved rows has no complete row
		return 0, false
	}
	rows = (n + r.step - 1) / r.step
	return rows, n%r.step == 0 || n%r.step >= r.extent
}

func (*npyWriter) Name() string { return "write-npy" }

func (n *npyWriter) OpenSink(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	in := env.Inputs()[0]
	if err := stagekit.OnHost(in); err != nil {
		return nil, err
	}
	row, err := newNPYRow(in.Format)
	if err != nil {
		return nil, err
	}
	if change := layoutChange(n.format, in.Format); n.frames > 0 && change != "" {
		return nil, fmt.Errorf("after %d frames %s, and a .npy file holds one layout: write the rest to another file", n.frames, change)
	}
	n.format, n.row = in.Format, row
	if err := n.writeHeader(n.rows); err != nil {
		return nil, fmt.Errorf("write the header, which needs a file and not a pipe: %w", err)
	}
	return n.handle, nil
}

func (n *npyWriter) handle(_ context.Context, f pipeline.Frame) error {
	if err := rejectPadding(f); err != nil {
		return err
	}
	data := f.Data().Bytes()
	rows, ok := n.row.count(len(data), joinsRows(n.format))
	if !ok {
		return fmt.Errorf("frame %d has %d bytes, too few for %s, and a .npy file cannot say that a frame is short: "+
			"write detections to a .jsonl file, or any frames to a .raw file", f.Sequence(), len(data), n.format)
	}
	if n.row.strides != nil {
		n.packed = n.packed[:0]
		for i := range rows {
			n.packed = appendPacked(n.packed, data[i*n.row.step:], rowShape(n.format), n.row.strides, n.format.Type.Size())
		}
		data = n.packed
	}
	end := npyHeaderBytes + n.rows*int64(n.row.bytes)
	_, err := n.w.WriteAt(data[:rows*n.row.bytes], end)
	if err == nil {
		err = n.writeHeader(n.rows + int64(rows))
	}
	if err == nil {
		n.frames++
		n.rows += int64(rows)
		return nil
	}
	if file, ok := n.w.(interface{ Truncate(int64) error }); ok {
		err = errors.Join(err, file.Truncate(end))
	}
	return fmt.Errorf("after %d whole frames: %w", n.frames, err)
}

func (n *npyWriter) writeHeader(rows int64) error {
	h := append(n.header[:0], "\x93NUMPY\x01\x00"...)
	h = append(h, npyHeaderBytes-10, 0)
	h = append(append(append(h, "{'descr': '"...), n.row.descr...), "', 'fortran_order': False, 'shape': ("...)
	h = append(strconv.AppendInt(h, rows, 10), cmp.Or(n.row.dims, ",")...) // a Python tuple of one needs a comma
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
