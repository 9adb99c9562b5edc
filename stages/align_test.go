package stages_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
	"github.com/penstock-go/penstock/stages"
)

// alignAll describes each aligned frame by the first byte of each part, or "-" for a missing one.
// after may add to the description.
func alignAll(t *testing.T, c stages.AlignConfig, after func(pipeline.Frame) string, sources ...pipeline.Source) (string, map[string]uint64) {
	t.Helper()
	p := pipeline.New("test")
	var nodes []*pipeline.Node
	for _, s := range sources {
		nodes = append(nodes, p.From(s))
	}
	var got []string
	p.Join(stages.Align(c), nodes...).To(pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
		var parts []string
		for i := range sources {
			if data, _, ok := stages.Part(f, i); ok {
				parts = append(parts, fmt.Sprint(cudatest.Read(t, data)[0]))
			} else {
				parts = append(parts, "-")
			}
		}
		text := strings.Join(parts, "+")
		if strings.Contains(text, "-") != (f.Flags()&pipeline.Incomplete != 0) {
			t.Errorf("%s has the flags %d", text, f.Flags())
		}
		if after != nil {
			text += after(f)
		}
		got = append(got, text)
		return nil
	}))
	testenv.NoError(t, p.Run(t.Context()))
	return strings.Join(got, " "), p.Dropped()
}

func recordingAt(ms ...int) *pipelinetest.Source {
	in := &pipelinetest.Source{}
	for i, at := range ms {
		in.Frames = append(in.Frames, pipelinetest.Frame{Data: []byte{byte(i)}, Captured: time.UnixMilli(int64(at))})
	}
	return in
}

// However the inputs interleave and however small their rings, the result is that of a search of all pairs.
func TestAlignFindsTheNearestFrames(t *testing.T) {
	inEachMemory(t, func(t *testing.T, memory gpu.Memory) {
		for seed := range uint64(60) {
			random := rand.New(rand.NewPCG(seed, 1))
			tolerance := random.IntN(12)
			var times [][]int
			var sources []pipeline.Source
			for range 2 + random.IntN(3) {
				var ms []int
				for at, gap, end := random.IntN(50), 1+random.IntN(25), random.IntN(200); at < end; at += 1 + random.IntN(gap) {
					ms = append(ms, at)
				}
				in := recordingAt(ms...)
				in.Slots, in.Memory = 2+random.IntN(4), []gpu.Memory{memory, memory, gpu.Host}[random.IntN(3)]
				times, sources = append(times, ms), append(sources, in)
			}
			var want []string
			used, unmatched := map[[2]int]bool{}, 0
			for n, at := range times[0] {
				text := fmt.Sprint(n)
				for input, ms := range times[1:] {
					best, nearest := -1, tolerance+1
					for i, other := range ms {
						if d := max(at-other, other-at); d < nearest {
							best, nearest = i, d
						}
					}
					if best < 0 {
						text += "+-"
					} else {
						text, used[[2]int{input, best}] = fmt.Sprint(text, "+", best), true
					}
				}
				want = append(want, text)
			}
			for _, ms := range times[1:] {
				unmatched += len(ms)
			}
			got, dropped := alignAll(t, stages.AlignConfig{Tolerance: time.Duration(tolerance) * time.Millisecond}, nil, sources...)
			if got != strings.Join(want, " ") || dropped["unmatched"] != uint64(unmatched-len(used)) || len(dropped) > 1 {
				t.Fatalf("%v within %d:\ngot  %s, dropping %v\nwant %s, dropping %d", times, tolerance, got, dropped, strings.Join(want, " "), unmatched-len(used))
			}
		}
	})
}

func TestAlignInTime(t *testing.T) {
	const ms = time.Millisecond
	for name, c := range map[string]struct {
		lead, other   timetable
		want, dropped string
	}{
		"a later frame settles it": {timetable{at: []int{10}}, timetable{at: []int{7, 12}}, "0+1@2ms", "map[unmatched:1]"},
		"the deadline settles it":  {timetable{at: []int{10, 100}}, timetable{at: []int{7}}, "0+0@50ms 1+-@50ms", "map[]"},
		"the rate settles it":      {timetable{at: []int{10}}, timetable{at: []int{7}, rate: pipeline.Rate{Num: 30, Den: 1}}, "0+0@0s", "map[]"},
		"a ring of one settles it": {timetable{at: []int{10, 30}}, timetable{at: []int{7, 31}, slots: 1}, "0+0@0s 1+1@1ms", "map[]"},
		"a live leader keeps a slot": {
			timetable{at: []int{0, 10, 20, 30}, slots: 3, live: true}, timetable{}, "0+-@20ms 1+-@20ms 2+-@50ms 3+-@50ms", "map[]",
		},
		"a live follower keeps a slot": {
			timetable{at: []int{39}}, timetable{at: []int{0, 10, 20, 30, 40}, slots: 2, live: true}, "0+4@1ms", "map[unmatched:4]",
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				delay := func(f pipeline.Frame) string { return fmt.Sprint("@", time.Since(f.Captured())) }
				got, dropped := alignAll(t, stages.AlignConfig{Tolerance: 5 * ms, Deadline: 50 * ms}, delay, c.lead, c.other)
				if got != c.want || fmt.Sprint(dropped) != c.dropped {
					t.Errorf("got %s and %v, want %s and %s", got, dropped, c.want, c.dropped)
				}
			})
		})
	}
}

func TestASilentInputDoesNotOverrunALiveOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		got, dropped := alignAll(t, stages.AlignConfig{Tolerance: 5 * time.Millisecond, Deadline: time.Second}, nil,
			timetable{at: []int{1, 11, 21, 31}}, timetable{at: []int{2, 12, 22, 32}, slots: 3, live: true}, timetable{})
		if got != "0+0+- 1+1+- 2+2+- 3+3+-" || len(dropped) != 0 {
			t.Errorf("got %s, dropping %v", got, dropped)
		}
	})
}

func TestAlignFollowsAClockThatStepsBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		// The follower's second frame is captured before its first, and sent just after it.
		got, dropped := alignAll(t, stages.AlignConfig{}, nil, timetable{at: []int{100}}, pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
			now := int(time.Now().UnixMilli())
			return recordingAt(now+9000, now+100).Produce(ctx, env)
		}))
		if got != "0+1" || dropped["unmatched"] != 1 {
			t.Errorf("got %s, dropping %v", got, dropped)
		}
	})
}
