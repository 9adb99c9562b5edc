package stages

import (
	"context"
	"fmt"
	"io"
	"slices"

	"github.com/penstock-go/penstock/internal/stagekit"
	"github.com/penstock-go/penstock/pipeline"
)

// WriteRaw returns a sink that writes each frame's bytes, one frame after another. The frames must be in host or pinned
// memory. If a write to a file fails, the file is truncated to its complete frames.
//
// The file cannot record parts, variable rows or a change of layout, so those are errors: use [WriteNPZ]. Batches and IQ
// samples may vary in length, because their rows are concatenated.
//
// Compressed video is written as it is, which gives a bitstream that ffplay can play. Only its codec may not change.
func WriteRaw(w io.Writer) pipeline.Sink { return &rawWriter{w: w} }

type rawWriter struct {
	w      io.Writer
	format pipeline.Format
	frames uint64
}

func (*rawWriter) Name() string { return "write-raw" }

func (r *rawWriter) OpenSink(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	stagekit.KeepAllFor(env, r.w)
	in := env.Inputs()[0]
	if err := requireOneArray(in, "raw bytes"); err != nil && !stagekit.IsCompressed(&in.Format) {
		return nil, err
	}
	if change := r.change(in.Format); r.frames > 0 && change != "" {
		return nil, fmt.Errorf("after %d frames %s, and raw bytes would not show where: %w, or use .npz", r.frames, change, stagekit.ErrNeedsAnotherFile)
	}
	r.format = in.Format
	return func(_ context.Context, f pipeline.Frame) error {
		if err := rejectPadding(f); err != nil {
			return err
		}
		r.frames++
		return stagekit.WriteWhole(r.w, f.Data().Bytes())
	}, stagekit.OnHost(in)
}

// change is layoutChange, but also compares strides and sizes, because a raw file keeps the padding in each frame.
func (r *rawWriter) change(next pipeline.Format) string {
	if next.Kind == stagekit.CompressedVideoKind && next.Kind == r.format.Kind && next.Attrs["codec"] == r.format.Attrs["codec"] {
		return "" // the bitstream states the rest
	}
	if change := layoutChange(r.format, next); change != "" {
		return change
	}
	if !slices.Equal(r.format.Strides, next.Strides) || r.format.Size != next.Size && !joinsRows(next) {
		return fmt.Sprintf("the frames changed from %d bytes with strides %v to %d bytes with strides %v", r.format.Size, r.format.Strides, next.Size, next.Strides)
	}
	return ""
}
