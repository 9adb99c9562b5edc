package stages

import (
	"context"
	"io"
	"os"

	"github.com/penstock-go/penstock/pipeline"
)

// WriteRaw returns a sink that writes each frame's bytes, one after another. It takes any format, in
// host memory. If a write to a file fails, the file is cut back to its whole frames.
func WriteRaw(w io.Writer) pipeline.Sink { return rawWriter{w} }

type rawWriter struct{ w io.Writer }

func (rawWriter) Name() string { return "write-raw" }

func (r rawWriter) OpenSink(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	if in := env.Inputs()[0]; in.Memory.OnDevice() {
		return nil, in.Mismatch("host memory (put stages.ToHost before it)")
	}
	return func(_ context.Context, f pipeline.Frame) error {
		n, err := r.w.Write(f.Data().Bytes())
		if file, ok := r.w.(*os.File); ok && err != nil {
			if end, err := file.Seek(int64(-n), io.SeekCurrent); err == nil {
				_ = file.Truncate(end) // a device cannot be, and the write's error is the one to tell
			}
		}
		return err
	}, nil
}
