package stages_test

import (
	"bytes"
	"testing"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
	"github.com/penstock-go/penstock/stages"
)

func TestVerifyFollowsARestartedProducer(t *testing.T) {
	sent := testenv.Must(pipelinetest.Run(t.Context(), stages.Pattern(stages.PatternConfig{FrameBytes: 16, Frames: 1, Verifiable: true})))
	inEpoch := func(epoch uint64) func(pipeline.Draft) error {
		return func(d pipeline.Draft) error {
			d.SetID(pipeline.ID{Epoch: epoch})
			return withData(sent.Frames[0].Data)(d)
		}
	}
	testenv.NoError(t, runInto(t, stages.Verify(), sending(sent.Format, 0, inEpoch(1), inEpoch(2))))
	refused(t, runInto(t, stages.Verify(), sending(sent.Format, 0, inEpoch(1), inEpoch(1))), "frame 0 came after frame 0")
}

func TestAPlainPatternStampsEachFrame(t *testing.T) {
	inEachMemory(t, func(t *testing.T, m gpu.Memory) {
		for _, size := range []int{3, 1000} {
			c := stages.PatternConfig{FrameBytes: size, Frames: 101, First: 7, Slots: 22, Verifiable: true}
			want, err := pipelinetest.Run(t.Context(), stages.Pattern(c))
			testenv.NoError(t, err)
			c.Memory, c.Verifiable = m, false
			got, err := pipelinetest.Run(t.Context(), stages.Pattern(c))
			if err != nil || len(got.Frames) != len(want.Frames) {
				t.Fatalf("%d frames: %v", len(got.Frames), err)
			}
			for i, f := range got.Frames {
				if w := want.Frames[i]; f.Sequence != w.Sequence || !bytes.HasPrefix(f.Data, w.Data[:min(8, size)]) {
					t.Fatalf("frame %d of %d bytes is numbered %d, and starts %x", i, size, f.Sequence, f.Data[:3])
				}
			}
		}
	})
}
