package stages

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/penstock-go/penstock/internal/stagekit"
	"github.com/penstock-go/penstock/pipeline"
)

// WriteNPY returns a sink that writes frames as one NumPy array, with the frame number as a new first axis. The frames must
// be in host or pinned memory, and w must be a new, empty file. Close w after the pipeline has finished.
//
// Batches and IQ samples are instead concatenated along their own first axis, so ten pictures in batches of eight make
// an array of ten pictures. Any other frame that is shorter than its shape is an error, and so is a change of layout.
// Frames with parts or with variable rows are refused: use [WriteNPZ].
//
// Strided frames are packed. NumPy has no complex integers, so those get an extra last axis of length 2.
//
// The header is updated after each frame is written. If the process is killed or the disk fills up, the file can still
// be opened, and holds all its complete frames.
func WriteNPY(w io.WriterAt) pipeline.Sink { return &npyWriter{file: npyFile{w: w}} }

type npyWriter struct {
	file   npyFile
	format pipeline.Format
	array  *array
	frames int64
}

func (*npyWriter) Name() string { return "write-npy" }

func (n *npyWriter) OpenSink(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	env.KeepAll()
	in := env.Inputs()[0]
	if err := cmp.Or(stagekit.Uncompressed(in), stagekit.OnHost(in)); err != nil {
		return nil, err
	}
	if err := requireOneArray(in, "a .npy file"); err != nil {
		return nil, err
	}
	if npyTypes[in.Format.Type] == "" {
		return nil, fmt.Errorf("NumPy has no type for %s: write a .npz file, or raw frames", in.Format)
	}
	arrays, err := arraysOf(in.Format)
	if err != nil {
		return nil, err
	}
	if change := layoutChange(n.format, in.Format); n.frames > 0 && change != "" {
		return nil, fmt.Errorf("after %d frames %s, and a .npy file holds one layout: %w, or use .npz", n.frames, change, stagekit.ErrNeedsAnotherFile)
	}
	n.format, n.array = in.Format, arrays[0]
	n.file.setEntry(in.Format.Type, rowShape(in.Format))
	if err := n.file.writeHeader(); err != nil {
		return nil, fmt.Errorf("write the header, which needs a file and not a pipe: %w", err)
	}
	return n.handle, nil
}

func (n *npyWriter) handle(_ context.Context, f pipeline.Frame) error {
	if err := rejectPadding(f); err != nil {
		return err
	}
	data, rows, err := n.array.read(f)
	if err != nil || rows < n.format.Shape[0] && !joinsRows(n.format) {
		return fmt.Errorf("frame %d has %d bytes, too few for %s, and a .npy file cannot say that a frame is short: "+
			"write a .npz file, or join the frames' bytes in a .raw file", f.Sequence(), f.Data().Len(), n.format)
	}
	if err := n.file.append(data); err != nil {
		return fmt.Errorf("after %d whole frames: %w", n.frames, errors.Join(err, n.file.undo()))
	}
	n.file.keep()
	n.frames++
	return nil
}
