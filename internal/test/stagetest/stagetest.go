// Package stagetest has checks that the tests of several packages of stages share.
package stagetest

import (
	"bytes"
	"testing"

	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
)

// SameWithWorkers checks that a chain of processors sends the same frames, one for each of its input's, whether each
// processor has one worker or three.
func SameWithWorkers(t *testing.T, source *pipelinetest.Source, processors ...pipeline.Processor) {
	t.Helper()
	run := func(workers int) []pipelinetest.Frame {
		in, out, p := *source, &pipelinetest.Recording{}, pipeline.New("workers")
		in.Slots = 8
		node := p.From(&in)
		for _, processor := range processors {
			node = node.Then(processor).Workers(workers)
		}
		node.To(out)
		testenv.NoError(t, p.Run(t.Context()))
		if len(out.Frames) != len(in.Frames) {
			t.Fatalf("%d workers made %d frames from %d", workers, len(out.Frames), len(in.Frames))
		}
		return out.Frames
	}
	one, three := run(1), run(3)
	for i, want := range one {
		if got := three[i]; got.Sequence != want.Sequence || got.Flags != want.Flags || !bytes.Equal(got.Data, want.Data) || !bytes.Equal(got.Metadata, want.Metadata) {
			t.Errorf("frame %d differs with three workers: it is numbered %d, and has %d bytes for %d", i, got.Sequence, len(got.Data), len(want.Data))
		}
	}
}
