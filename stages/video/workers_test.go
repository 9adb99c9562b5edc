package video

import (
	"math/rand/v2"
	"testing"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/test/stagetest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
)

func TestWorkersGiveWhatOneWould(t *testing.T) {
	l, random := testenv.Must(ParseLayout("64x48:nv12")), rand.New(rand.NewPCG(1, 2))
	var frames [][]byte
	for range 12 {
		frames = append(frames, randomPicture(l, random).bytes())
	}
	hostAndGPU(t, func(t *testing.T, m gpu.Memory) {
		in := pipelinetest.Feed(testenv.Must(l.Format()), frames...)
		in.Memory = m
		stagetest.SameWithWorkers(t, in, RGB())
		stagetest.SameWithWorkers(t, in, Tensor(pipeline.Float16, Resize(24, 16)))
	})
}
