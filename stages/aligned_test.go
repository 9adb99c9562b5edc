package stages_test

import (
	"context"
	"testing"

	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
	"github.com/penstock-go/penstock/stages"
)

// An aligned frame's format and metadata may come from a peer.
func FuzzParts(f *testing.F) {
	f.Add(`[{"type":"int16","shape":[2]},{"size":3}]`, []byte("\x04\x00\x00\x00\x00\x00\x00\x00\xff\xff\xff\xff\x00\x00\x00\x00\x03\x00\x00\x00\x00\x00\x80\x3f"))
	f.Fuzz(func(t *testing.T, parts string, metadata []byte) {
		formats, _ := stages.PartFormats(pipeline.Format{Kind: stages.AlignedKind, Attrs: map[string]string{"parts": parts}})
		for _, format := range formats {
			if format.Size < 1 {
				t.Errorf("got %#v", format)
			}
		}
		in := &pipelinetest.Source{Slots: 1, Frames: []pipelinetest.Frame{{Data: make([]byte, 600), Metadata: metadata[:min(len(metadata), pipeline.MaxMetadata)]}}}
		err := pipelinetest.Into(t.Context(), in, pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
			end := 0
			for i := range 10 {
				if data, _, ok := stages.Part(f, i); ok {
					at := data.Offset() - f.Data().Offset()
					if at < end || at+data.Len() > f.Data().Len() {
						t.Errorf("part %d has %d bytes at %d, after one that ends at %d", i, data.Len(), at, end)
					}
					end = at + data.Len()
				}
			}
			return nil
		}))
		testenv.NoError(t, err)
	})
}
