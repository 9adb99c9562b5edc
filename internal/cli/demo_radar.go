package cli

import (
	"context"
	"encoding/json"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/penstock-go/penstock/stages"
	"github.com/penstock-go/penstock/stages/radar"
)

const demoRadarFrames = 20 // after these the fastest target leaves the map

// A radarFrame is a line of a .jsonl file: one frame's detections.
type radarFrame struct {
	Frame      uint64      `json:"frame"`
	Detections []detection `json:"detections"`
}

type detection struct {
	Range float64 `json:"range_m"`
	Speed float64 `json:"speed_mps"`
	SNR   float64 `json:"snr_db"`
}

// demoRadar streams the simulated radar in real time to a consumer that detects its targets. Then it checks the
// detections that the consumer wrote.
func demoRadar(ctx context.Context, url string) error {
	dir, err := os.MkdirTemp("", "penstock-demo")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	scene, path := radar.NewScene(radar.DefaultProfile()), filepath.Join(dir, "detections.jsonl")
	run := func(memory string) (stages.ConsumerReport, error) {
		return runPair(ctx, url, "demo.radar."+memory,
			[]string{"pattern:radar", "--frames", strconv.Itoa(demoRadarFrames), "--fps", fmt.Sprint(1 / scene.Profile.FramePeriod)},
			[]string{path, "--process", "range-doppler,cfar:1e-9", "--memory", memory})
	}
	report, err := run("auto")
	if err != nil && strings.Contains(err.Error(), "cuFFT is missing") {
		fmt.Println("This machine has no cuFFT, so the radar's stages run on the host.")
		report, err = run("host")
	}
	if err != nil {
		return err
	}
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	var frames []radarFrame
	for line := range strings.Lines(string(text)) {
		var s radarFrame
		if err := json.Unmarshal([]byte(line), &s); err != nil {
			return fmt.Errorf("read the detections: %w", err)
		}
		frames = append(frames, s)
	}
	if len(frames) != demoRadarFrames {
		return fmt.Errorf("the radar sent %d frames, but there are detections for %d", demoRadarFrames, len(frames))
	}
	last, err := checkScene(scene, frames)
	if err != nil {
		return err
	}
	where := "the GPU"
	if report.Path.Consumer == "host" {
		where = "the host"
	}
	fmt.Printf("Radar     %d frames of a simulated 77 GHz radar, through range-Doppler and CFAR on %s\n", len(frames), where)
	showScene(scene, frames, last)
	fmt.Printf("          all %d targets found in every frame, within a bin (%.2f m, %.2f m/s); no false alarms\n",
		len(scene.Targets), scene.Profile.RangeResolution(), scene.Profile.SpeedResolution())
	return nil
}

// checkScene fails unless each frame has one detection within a bin of each target, and no others. It
// returns the last frame's detections, in the order of the targets.
func checkScene(scene radar.Scene, frames []radarFrame) (matched []detection, err error) {
	for _, s := range frames {
		left := slices.Clone(s.Detections)
		matched = matched[:0]
		for _, t := range scene.At(s.Frame) {
			i := slices.IndexFunc(left, func(b detection) bool {
				return math.Abs(b.Range-t.Range) <= scene.Profile.RangeResolution() && math.Abs(b.Speed-t.Speed) <= scene.Profile.SpeedResolution()
			})
			if i < 0 {
				return nil, fmt.Errorf("radar frame %d: the target at %.2f m and %+.2f m/s was not detected", s.Frame, t.Range, t.Speed)
			}
			matched = append(matched, left[i])
			left = slices.Delete(left, i, i+1)
		}
		if len(left) > 0 {
			return nil, fmt.Errorf("radar frame %d: there is a detection at %.2f m and %+.2f m/s, but no target", s.Frame, left[0].Range, left[0].Speed)
		}
	}
	return matched, nil
}

// showScene plots the detections by range and speed, with letters for the last frame's. Then it lists those
// beside the simulated targets.
func showScene(scene radar.Scene, frames []radarFrame, last []detection) {
	const rows, columns = 7, 56
	p := scene.Profile
	far, fast := float64(p.RangeBins())*p.RangeResolution(), float64(p.Loops)/2*p.SpeedResolution()
	var plot [rows][]rune
	for y := range plot {
		plot[y] = []rune(strings.Repeat(" ", columns))
	}
	mark := func(b detection, r rune) {
		y, x := int(math.Round((1-b.Speed/fast)/2*(rows-1))), int(b.Range/far*columns)
		plot[min(max(y, 0), rows-1)][min(max(x, 0), columns-1)] = r
	}
	for _, s := range frames {
		for _, b := range s.Detections {
			mark(b, '·')
		}
	}
	for i, b := range last {
		mark(b, 'A'+rune(i))
	}
	labels := map[int]string{0: fmt.Sprintf("%+.0f m/s", fast), rows / 2: "0 m/s", rows - 1: fmt.Sprintf("%+.0f m/s", -fast)}
	for y, row := range plot {
		fmt.Printf("%9s │%s\n", labels[y], strings.TrimRight(string(row), " "))
	}
	fmt.Printf("%9s └%s\n%9s  0 m%*.0f m\n", "", strings.Repeat("─", columns), "", columns-5, far)
	for i, t := range scene.At(frames[len(frames)-1].Frame) {
		fmt.Printf("%9c detected %5.2f m %+5.2f m/s, %2.0f dB; simulated %5.2f m %+5.2f m/s\n", 'A'+rune(i), last[i].Range, last[i].Speed, last[i].SNR, t.Range, t.Speed)
	}
}
