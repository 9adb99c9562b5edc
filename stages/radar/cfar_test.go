package radar

import (
	"bytes"
	"encoding/json"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
)

func TestTheRealMoverIsFound(t *testing.T) {
	const speedBin = 0.0823 * 77.4201 / 79.3761 // as published, but for the middle of the sweep in place of its start
	p, frame := realFrame(t)
	everywhere(t, func(t *testing.T, m gpu.Memory) {
		for _, options := range [][]TransformOption{nil, {RemoveClutter()}} {
			found := AppendDetections(nil, run(t, feed(m, testenv.Must(p.Format()), frame), RangeDoppler(options...), CFAR(1e-6)).Frames[0].Data)
			i := slices.IndexFunc(found, func(d Detection) bool { return d.DopplerBin != 0 })
			if i < 0 {
				t.Fatalf("nothing moves in %+v", found)
			}
			if d := found[i]; d.RangeBin != 60 || d.DopplerBin != 7 || math.Abs(d.Range-60*0.0488) > 0.005 ||
				math.Abs(d.Speed-7*speedBin) > 0.001 || math.Abs(d.Power-107.91) > 0.05 {
				t.Errorf("the strongest mover is %+v", d)
			}
		}
	})
}

func TestASourceRefusesTheOptionsOfOtherSources(t *testing.T) {
	for name, option := range map[string]SourceOption{"FrameBytes": FrameBytes(8), "KeepIncomplete": KeepIncomplete()} {
		_, err := pipelinetest.Run(t.Context(), Pattern(NewScene(DefaultProfile()), Frames(1), option))
		if err == nil || !strings.Contains(err.Error(), "Pattern takes no "+name) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestSimulatedTargetsAreFoundWhereTheyAre(t *testing.T) {
	fourLanes := sized(64, 1, 2, 256)
	fourLanes.Lanes, fourLanes.Real, fourLanes.Bits, fourLanes.FramePeriod = 4, true, 12, 1 // far enough to wrap
	everywhere(t, func(t *testing.T, m gpu.Memory) {
		for _, p := range []Profile{DefaultProfile(), fourLanes} {
			scene := NewScene(p)
			raw := run(t, Pattern(scene, Frames(6)))
			frames := run(t, feed(m, raw.Format, raw.Payloads()...), RangeDoppler(), CFAR(1e-9)).Frames
			if len(frames) != 6 {
				t.Fatalf("got %d frames, want 6", len(frames))
			}
			for _, f := range frames {
				found, targets := AppendDetections(nil, f.Data), scene.At(f.Sequence)
				for _, target := range targets {
					if len(found) != len(targets) || !slices.ContainsFunc(found, func(d Detection) bool {
						return math.Abs(d.Range-target.Range) < 0.6*p.RangeResolution() && math.Abs(d.Speed-target.Speed) < 0.6*p.SpeedResolution() && d.SNR > 20 && d.SNR < 34
					}) {
						t.Fatalf("frame %d: found %+v, want %+v", f.Sequence, found, targets)
					}
				}
			}
		}
	})
}

func TestNoiseRaisesNoMoreFalseAlarmsThanAskedFor(t *testing.T) {
	const probability, frames = 1e-3, 30
	for _, w := range []Window{Hann, Rectangular} {
		for _, receivers := range []int{1, 8} {
			p, alarms := sized(64, 1, receivers, 128), 0
			for _, f := range run(t, Pattern(Scene{Profile: p, Noise: 100}, Frames(frames)), RangeDoppler(Windowed(w)), CFAR(probability)).Frames {
				alarms += len(f.Data) / detectionBytes
			}
			// A window spreads one alarm over several cells, of which only the peak counts.
			ratio := float64(alarms) / (probability * frames * 64 * 128)
			if t.Logf("%s, %d antennas: %.2f of the asked rate", w, receivers, ratio); ratio > 1.2 || ratio < 0.3 {
				t.Fail()
			}
		}
	}
}

func mapFormat(t *testing.T, p Profile) pipeline.Format {
	return run(t, Pattern(Scene{Profile: p}, Frames(1)), RangeDoppler()).Format
}

func TestPeaksAtEdgesAndInCrowds(t *testing.T) {
	format := mapFormat(t, sized(256, 2, 4, 256))
	flat := slices.Repeat([]float32{1}, 256*256)
	edges, crowd := slices.Clone(flat), slices.Clone(flat)
	edges[0], edges[255*256], edges[100*256+255], edges[100*256+254] = 1000, 999, 500, 500 // Doppler wraps; a tie is one peak
	for y := 0; y < 252; y += 7 {
		for x := 0; x < 252; x += 7 {
			crowd[y*256+x] = float32(1000 + y*256 + x)
		}
	}
	everywhere(t, func(t *testing.T, m gpu.Memory) {
		out := run(t, feed(m, format, pack(edges), pack(flat), make([]byte, format.Size), pack(crowd)), CFAR(1e-6))
		if got := AppendDetections(nil, out.Frames[0].Data); len(got) != 2 || got[0].RangeBin != 0 || got[0].DopplerBin != -128 ||
			got[0].SNR != 30 || got[1].RangeBin != 254 || out.Frames[0].Flags != 0 {
			t.Errorf("at the edges: %+v", got)
		}
		if n := len(out.Frames[1].Data) + len(out.Frames[2].Data); n != 0 {
			t.Errorf("%d bytes of detections in flat maps", n)
		}
		if got := AppendDetections(nil, out.Frames[3].Data); len(got) != maxDetections || got[0].RangeBin != 245 || out.Frames[3].Flags != pipeline.Incomplete {
			t.Errorf("of 1,296 peaks: %d, the first %+v, with flags %d", len(got), got[0], out.Frames[3].Flags)
		}
	})
}

func TestJSONLHasALineForEachFrame(t *testing.T) {
	format := run(t, Pattern(NewScene(DefaultProfile()), Frames(1)), RangeDoppler(), CFAR(1e-6)).Format
	first := feed(gpu.Host, format, pack([]float32{2.5, -0.25, 100, 20, 60, -7, 1, 2, float32(math.Inf(1)), 4, 5, 6}), nil)
	first.Frames[0].Captured, first.Frames[1].Captured, first.Frames[1].Flags = time.Unix(1, 5e8), time.Unix(2, 0), pipeline.Incomplete
	format.Clock = pipeline.DeviceClock
	second := feed(gpu.Host, format, nil)
	second.Frames[0].Captured = time.Unix(0, 77)
	var text bytes.Buffer
	into(t, chain(first, second), WriteJSONL(&text))
	want := `{"frame":0,"captured":"1970-01-01T00:00:01.5Z","detections":[{"range_m":2.5000,"speed_mps":-0.2500,"power_db":100.00,"snr_db":20.00,"range_bin":60,"doppler_bin":-7},` +
		`{"range_m":1.0000,"speed_mps":2.0000,"power_db":null,"snr_db":4.00,"range_bin":5,"doppler_bin":6}]}
{"frame":1,"captured":"1970-01-01T00:00:02Z","incomplete":true,"detections":[]}
{"frame":0,"clock":"device","captured_ns":77,"detections":[]}
`
	if text.String() != want {
		t.Errorf("got\n%s", &text)
	}
	for line := range strings.Lines(text.String()) {
		if !json.Valid([]byte(line)) {
			t.Errorf("not JSON: %s", line)
		}
	}
	wantError(t, pipelinetest.Into(t.Context(), Pattern(NewScene(DefaultProfile())), WriteJSONL(&text)), "write-jsonl: needs detections", "radar-pattern sends")
}
