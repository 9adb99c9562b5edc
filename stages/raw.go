package stages

import (
	"context"
	"io"

	"github.com/penstock-go/penstock/internal/stagekit"
	"github.com/penstock-go/penstock/pipeline"
)

// WriteRaw returns a sink that writes each frame's bytes, one after another. It takes any format, in
// host memory. If a write to a file fails, the file is cut back to its whole frames.
func WriteRaw(w io.Writer) pipeline.Sink { return rawWriter{w} }

type rawWriter struct{ w io.Writer }

func (rawWriter) Name() string { return "write-raw" }

func (r rawWriter) OpenSink(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	write := func(_ context.Context, f pipeline.Frame) error { return stagekit.WriteWhole(r.w, f.Data().Bytes()) }
	return write, stagekit.OnHost(env.Inputs()[0])
}
