package radar

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
)

func timedPair(t *testing.T, captures string) string {
	return pair(t, `{"global": {"core:datatype": "ru8", "core:sample_rate": 10}, "captures": [`+captures+`]}`, []byte("01234567"))
}

func TestSigMFFramesCarryTheRecordingsTimes(t *testing.T) {
	const day = 1577836800_000 // 2020-01-01, in milliseconds
	for captures, want := range map[string][]int64{
		``: {0, 200, 400, 600, 800, 1000},
		`{"core:datetime": 4042322160, "core:global_index": 1000}, {"core:sample_start": 4, "core:global_index": 1014}`: {0, 200, 1400, 1600, 1800, 2000},
		`{"core:datetime": "2020-01-01T00:00:00Z"}, {"core:sample_start": 4, "core:datetime": "2020-01-01 00:00:05.5"}`: {day, day + 200, day + 5500, day + 5700, day + 5900, day + 6100},
		`{"core:sample_start": 4, "core:datetime": "2020-01-01T01:00:00+01:00"}`:                                        {day - 400, day - 200, day, day + 200, day + 400, day + 600},
	} {
		var got []int64
		for _, f := range run(t, ReadSigMF(timedPair(t, captures), FrameBytes(2), Loop(), Frames(6))).Frames {
			got = append(got, f.Captured.UnixMilli())
		}
		if !slices.Equal(got, want) {
			t.Errorf("%s: got %v, want %v", captures, got, want)
		}
	}
}

func TestARecordingDatedSecondsAgoAddsNoLatency(t *testing.T) {
	start := time.Now()
	date := start.Add(-20 * time.Second).UTC()
	in := timedPair(t, fmt.Sprintf(`{"core:datetime": %q}`, date.Format(time.RFC3339Nano)))
	into(t, ReadSigMF(in), pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
		if !f.Captured().Equal(date) || f.Ingested().Before(start) {
			t.Errorf("captured at %v and ingested at %v, in a run from %v", f.Captured(), f.Ingested(), start)
		}
		return nil
	}))
}

// A user's stage gives its frames a format of its own, so only their times reach the output.
func TestASigMFOutputInventsNoDate(t *testing.T) {
	for captures, want := range map[string]string{
		``: `[{"sample_start":0}]`,
		`{"core:datetime": "2020-01-01T00:00:00Z"}, {"core:sample_start": 4, "core:global_index": 14}`: `[{"datetime":"2020-01-01T00:00:00.000000000Z","sample_start":0},` +
			`{"datetime":"2020-01-01T00:00:01.400000000Z","sample_start":4}]`,
	} {
		frames, out := run(t, ReadSigMF(timedPair(t, captures), FrameBytes(2))).Frames, outPath(t)
		for i := range frames {
			frames[i].NamedMetadata = nil
		}
		into(t, &pipelinetest.Source{Format: testenv.Must(IQ{Type: pipeline.Uint8, Samples: 2, SampleRate: 10}.Format()), Frames: frames}, WriteSigMF(out))
		m, _ := load(t, out)
		wantJSON(t, m.Captures, want)
	}
}

func TestTAIBecomesUTCInASigMFOutput(t *testing.T) {
	for date, ahead := range map[string]int{"2016-12-31T23:59:59.000000000Z": 36, "2017-01-01T00:00:00.000000000Z": 37, "2005-06-01T00:00:00.000000000Z": 32} {
		in, out := pipelinetest.Feed(testenv.Must(IQ{Type: pipeline.Uint8, Samples: 2}.Format()), []byte("ab")), outPath(t)
		in.Format.Clock, in.Frames[0].Captured = pipeline.TAI, testenv.Must(time.Parse(time.RFC3339, date)).Add(time.Duration(ahead)*time.Second)
		into(t, in, WriteSigMF(out))
		if m, _ := load(t, out); m.Captures[0]["core:datetime"] != date {
			t.Errorf("got %v, want %s", m.Captures, date)
		}
	}
}
