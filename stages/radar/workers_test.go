package radar

import (
	"math/rand/v2"
	"testing"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/test/stagetest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
)

func TestWorkersGiveWhatOneWould(t *testing.T) {
	scene := run(t, Pattern(NewScene(sized(16, 1, 2, 64)), Frames(12)))
	iq := testenv.Must(IQ{Type: pipeline.ComplexInt8, Samples: 256}.Format())
	random, blocks := rand.NewChaCha8([32]byte{}), make([][]byte, 12)
	for i := range blocks {
		blocks[i] = make([]byte, 512-44*i) // the last ones are shorter than a segment
		testenv.Must(random.Read(blocks[i]))
	}
	everywhere(t, func(t *testing.T, m gpu.Memory) {
		radar, radio := feed(m, scene.Format, scene.Payloads()...), feed(m, iq, blocks...)
		stagetest.SameWithWorkers(t, radar, RangeDoppler(RemoveClutter()))
		stagetest.SameWithWorkers(t, radar, RangeDoppler(), CFAR(1e-2))
		stagetest.SameWithWorkers(t, radio, Spectrum(64))
	})
}
