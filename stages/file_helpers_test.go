package stages_test

import (
	"context"
	"encoding/binary"
	"testing"
	"time"

	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
)

func littleEndian[T any](values ...T) []byte {
	return testenv.Must(binary.Append([]byte{}, binary.LittleEndian, values))
}

// inTurn is a source that runs the others one after another, so its format changes.
func inTurn(sources ...pipeline.Source) pipeline.Source {
	return pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
		for _, source := range sources {
			if err := source.Produce(ctx, env); err != nil {
				return err
			}
		}
		return nil
	})
}

// sending is a source of frames from the stream "cam" in epoch 9, numbered from first and captured at that many seconds.
// Each function fills and sends one.
func sending(format pipeline.Format, first uint64, frames ...func(pipeline.Draft) error) pipeline.Source {
	return pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
		out, err := env.NewOutput(pipeline.OutputConfig{Format: format, Slots: 2})
		for i := 0; err == nil && i < len(frames); i++ {
			var d pipeline.Draft
			if d, err = out.Claim(ctx); err == nil {
				d.SetID(pipeline.ID{Stream: "cam", Epoch: 9, Sequence: first + uint64(i)})
				d.SetCaptured(time.Unix(int64(first)+int64(i), 0))
				err = frames[i](d)
			}
		}
		return err
	})
}

func withData(data []byte) func(pipeline.Draft) error {
	return func(d pipeline.Draft) error { return d.Send(copy(d.Data().Bytes(), data)) }
}

// results has two frames of a model's results. The second lacks its mask, and has no boxes.
func results() *pipelinetest.Source {
	return &pipelinetest.Source{
		Format: pipeline.Format{Metadata: map[string]int{"model": 8}, Parts: []pipeline.Format{
			{Name: "boxes", Type: pipeline.Int16, Shape: []int{3, 2}, VariableRows: true},
			{Name: "mask", Shape: []int{2, 2}},
			{Name: "score", Type: pipeline.Float32, Shape: []int{1}},
		}},
		Frames: []pipelinetest.Frame{
			{Sequence: 4, Captured: time.Unix(1, 5e8), NamedMetadata: map[string][]byte{"model": []byte("v8")},
				Parts: map[string][]byte{"boxes": littleEndian[int16](1, 2, -3, 4), "mask": {1, 0, 0, 1}, "score": littleEndian[float32](0.5)}},
			{Sequence: 6, Captured: time.Unix(2, 0), Flags: pipeline.Incomplete | 1<<16,
				Parts: map[string][]byte{"boxes": {}, "score": littleEndian[float32](0.25)}},
		},
	}
}

// asItem sends a one-byte frame for each input frame, which it lists as its item.
var asItem = pipeline.ProcessorFunc(func(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	out, err := env.NewOutput(pipeline.OutputConfig{Format: pipeline.Format{Size: 1, Items: 2}})
	return func(ctx context.Context, f pipeline.Frame) error {
		d := testenv.Must(out.Claim(ctx))
		if err := d.AddItem(f, 1, -time.Millisecond); err != nil {
			d.Discard()
			return err
		}
		return withData([]byte{7})(d)
	}, err
})

func runInto(t *testing.T, sink pipeline.Sink, source pipeline.Source, processors ...pipeline.Processor) error {
	p := pipeline.New("test")
	node := p.From(source)
	for _, processor := range processors {
		node = node.Then(processor)
	}
	node.To(sink)
	return p.Run(t.Context())
}
