package video

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
	"github.com/penstock-go/penstock/stages"
)

// clipOf returns a Y4M file with a one-pixel frame for each letter.
func clipOf(fps int, letters string) string {
	file := fmt.Sprintf("YUV4MPEG2 W1 H1 F%d:1 Cmono\n", fps)
	for _, letter := range letters {
		file += "FRAME\n" + string(letter)
	}
	return file
}

func TestARecordingsFramesCarryItsOwnTimes(t *testing.T) {
	for name, c := range map[string]struct {
		source       pipeline.Source
		milliseconds []int64
	}{
		"looping": {ReadY4M(strings.NewReader(clipOf(25, "ab")), Loop(), Frames(5)), []int64{0, 40, 80, 120, 160}},
		"joined":  {ReadY4M(strings.NewReader(clipOf(25, "ab") + clipOf(10, "cd"))), []int64{0, 40, 80, 180}},
		"raw":     {ReadRaw(strings.NewReader("abc"), testenv.Must(ParseLayout("1x1:mono:fps=50"))), []int64{0, 20, 40}},
	} {
		var got []int64
		p, start := pipeline.New("test"), time.Now()
		p.From(c.source).Pace(1000).To(pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
			if got = append(got, f.Captured().UnixMilli()); f.Ingested().Before(start) {
				t.Errorf("%s: frame %d was ingested at %v", name, f.Sequence(), f.Ingested())
			}
			return nil
		}))
		if err := p.Run(t.Context()); err != nil || !slices.Equal(got, c.milliseconds) {
			t.Errorf("%s: captured at %v ms, want %v: %v", name, got, c.milliseconds, err)
		}
	}
}

func TestTwoRecordingsAlignByTheirRates(t *testing.T) {
	slow, fast := ReadY4M(strings.NewReader(clipOf(10, "ABCD"))), ReadY4M(strings.NewReader(clipOf(30, "abcdefghijkl")))
	got, err := pipelinetest.Join(t.Context(), stages.Align(stages.AlignConfig{Tolerance: 5 * time.Millisecond}), slow, fast)
	var pairs []string
	for _, f := range got.Frames {
		pairs = append(pairs, string([]byte{f.Data[0], f.Data[len(f.Data)-1]}))
	}
	if want := []string{"Aa", "Bd", "Cg", "Dj"}; err != nil || !slices.Equal(pairs, want) {
		t.Errorf("got %q, want %q: %v", pairs, want, err)
	}
}
