package command

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/penstock-go/penstock/internal/stream/status"
	"github.com/penstock-go/penstock/stages"
)

func rates(frames, bytes uint64, seconds float64) string {
	return fmt.Sprintf("%.0f frames/s, %s/s", float64(frames)/seconds, DecimalBytes(float64(bytes)/seconds))
}

// DecimalBytes formats a size in powers of ten, as network speeds are given.
func DecimalBytes(n float64) string {
	unit := 0
	for ; n >= 999.5 && unit < 5; unit++ {
		n /= 1000
	}
	return fmt.Sprintf("%.3g %s", n, []string{"B", "kB", "MB", "GB", "TB", "PB"}[unit])
}

// Micros formats a time that is given in microseconds.
func Micros(us float64) string { return status.FormatTime(us) }

// DescribeTotals formats a run's frames, bytes and rate. The time is from the first frame to the
// last, so the rate is computed from one frame fewer.
func DescribeTotals(frames, bytes uint64, seconds float64) string {
	text := fmt.Sprintf("%s, %s", CountFrames(frames), DecimalBytes(float64(bytes)))
	if frames > 1 && seconds >= 0.01 {
		text += fmt.Sprintf(" in %.2f s (%s)", seconds, rates(frames-1, bytes-bytes/frames, seconds))
	}
	return text
}

// DescribeDrops lists the dropped frames by cause.
func DescribeDrops(dropped map[string]uint64) string {
	if len(dropped) == 0 {
		return "none dropped"
	}
	var causes []string
	for _, cause := range slices.Sorted(maps.Keys(dropped)) {
		causes = append(causes, fmt.Sprintf("%d %s", dropped[cause], cause))
	}
	return "dropped " + strings.Join(causes, " and ")
}

// DescribeLatency formats the percentiles, and any doubt about the clocks.
func DescribeLatency(l stages.Latency) string {
	text := fmt.Sprintf("p50 %s, p99 %s, max %s", Micros(l.P50), Micros(l.P99), Micros(l.Max))
	if l.Uncorrected {
		text += " (uncorrected: it includes the offset between the two hosts' clocks)"
	} else if l.ClockError != nil && *l.ClockError > 0 {
		text += ", each ± " + Micros(*l.ClockError) + " for the two hosts' clocks"
	}
	return text
}

// CountFrames returns "1 frame" or "N frames".
func CountFrames(n uint64) string {
	if n == 1 {
		return "1 frame"
	}
	return fmt.Sprintf("%d frames", n)
}

// HasJSONKeys returns a function that reports whether a file holds a JSON object with all of the keys.
func HasJSONKeys(keys ...string) func(contents []byte) bool {
	return func(contents []byte) bool {
		var object map[string]json.RawMessage
		return json.Unmarshal(contents, &object) == nil && !slices.ContainsFunc(keys, func(key string) bool { return object[key] == nil })
	}
}
