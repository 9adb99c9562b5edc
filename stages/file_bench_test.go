package stages_test

import (
	"context"
	"errors"
	"io"
	"path/filepath"
	"testing"

	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
	"github.com/penstock-go/penstock/stages"
)

// BenchmarkWriteResults writes 20 boxes with their scores, and a line of metadata, for each frame.
func BenchmarkWriteResults(b *testing.B) {
	format := pipeline.Format{Metadata: map[string]int{"note": 64}, Parts: []pipeline.Format{
		{Name: "boxes", Type: pipeline.Float32, Shape: []int{100, 4}, VariableRows: true},
		{Name: "scores", Type: pipeline.Float32, Shape: []int{100}, VariableRows: true},
	}}
	note := []byte("a line of text that is too long to be copied on the stack")
	for name, sink := range map[string]func(*testing.B) pipeline.Sink{
		"jsonl": func(*testing.B) pipeline.Sink { return stages.WriteJSONL(io.Discard) },
		"npz":   func(b *testing.B) pipeline.Sink { return stages.WriteNPZ(filepath.Join(b.TempDir(), "out.npz")) },
	} {
		b.Run(name, func(b *testing.B) {
			b.ReportAllocs()
			testenv.NoError(b, pipelinetest.Into(b.Context(), pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
				out, err := env.NewOutput(pipeline.OutputConfig{Format: format, Slots: 16})
				for i := 0; i < b.N && err == nil; i++ {
					d := testenv.Must(out.Claim(ctx))
					pipeline.Elements[float32](d.Part("scores"))[i%20] = 1 / float32(i+1)
					err = errors.Join(d.SetNamedMetadata("note", note), d.SendRows(20))
				}
				return err
			}), sink(b)))
		})
	}
}
