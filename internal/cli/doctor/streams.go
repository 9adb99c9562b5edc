package doctor

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/penstock-go/penstock/internal/base/size"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/stream/control"
	"github.com/penstock-go/penstock/stages"
)

// modeAuto is the name, in a report, of the mode that streams choose by themselves.
const modeAuto = "auto"

// A Stream is one direction of a test with a peer, on one link and in one mode.
type Stream struct {
	Link      string       `json:"link"`
	Mode      string       `json:"mode"`      // the one that was asked for
	Direction string       `json:"direction"` // send or receive
	Error     string       `json:"error,omitempty"`
	Path      *stages.Path `json:"path,omitempty"`

	VerifiedBytes  uint64  `json:"verified_bytes"`
	BytesPerSecond float64 `json:"bytes_per_second"`
	// P50 and P99 are half an echo's round trip, so both directions have the same. They are 0 if either failed.
	P50 float64 `json:"p50_us"`
	P99 float64 `json:"p99_us"`
}

func (s StepResult) bytesPerSecond() float64 {
	return float64(s.Bytes) * (1 - 1/float64(max(s.Frames, 1))) / max(s.Seconds, 1e-9) // the time starts at the first frame
}

// streamsOf returns a Stream for each step but the echoes, whose results it adds to both directions.
func streamsOf(steps []StepResult) (streams []Stream) {
	for _, step := range steps {
		s := Stream{Link: step.Link, Mode: cmp.Or(step.Mode, modeAuto), Direction: step.Step, Error: step.reason()}
		if step.Step != stepEcho {
			if s.Error == "" {
				s.Path, s.VerifiedBytes, s.BytesPerSecond = &step.Path, step.Bytes, step.bytesPerSecond()
			}
			streams = append(streams, s)
			continue
		}
		for i := max(len(streams)-2, 0); i < len(streams); i++ {
			streams[i].P50, streams[i].P99 = float64(step.P50)/1e3, float64(step.P99)/1e3
			if s.Error != "" {
				streams[i].Error = "in the echo, " + s.Error
			}
		}
	}
	return streams
}

// checkStaging warns if staging beat the direct mode that streams choose, as it can when the NIC is far from the GPU.
func (d *diagnosis) checkStaging() {
	const margin = 1.2 // two runs of the same mode may differ by less
	for _, staged := range d.Streams {
		i := slices.IndexFunc(d.Streams, func(s Stream) bool {
			return s.Link == link.RDMA && s.Mode == modeAuto && s.Direction == staged.Direction && s.Path != nil && s.Path.ZeroCopy
		})
		if staged.Mode == link.Staged && i >= 0 && staged.BytesPerSecond > margin*d.Streams[i].BytesPerSecond {
			d.add("peer.staged."+staged.Direction, Warn,
				fmt.Sprintf("%s: staging made %s, and the direct path only %s", d.way(staged.Direction), decimalRate(staged.BytesPerSecond), decimalRate(d.Streams[i].BytesPerSecond)),
				"run penstock bench --compare between the hosts, which says at which end to give --rdma-mode staged")
		}
	}
}

// way names a direction, as in "to rack1".
func (r *Report) way(step string) string {
	return map[string]string{stepSend: "to ", stepReceive: "from "}[step] + r.peer
}

// streamTable prints a row for each stream, and then why any failed.
func (r *Report) streamTable(p *page) {
	var text strings.Builder
	var failures []string
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	row := func(cells ...string) {
		for _, cell := range cells {
			fmt.Fprint(table, control.Printable(cell, 200), "\t")
		}
		fmt.Fprintln(table)
	}
	micros := func(n float64) string {
		if n == 0 {
			return "-"
		}
		return shortDuration(time.Duration(n * 1e3))
	}
	row("Link", "Mode", "Direction", "Path", "Verified", "Rate", "p50", "p99")
	for _, s := range r.Streams {
		if s.Path == nil {
			row(s.Link, s.Mode, r.way(s.Direction), "failed", "-", "-", "-", "-")
		} else {
			end := func(mode, nic string) string { return strings.TrimSuffix(mode+" on "+nic, " on ") }
			path := end(s.Path.Producer, s.Path.ProducerNIC) + " to " + end(s.Path.Consumer, s.Path.ConsumerNIC)
			row(s.Link, s.Mode, r.way(s.Direction), path, size.String(int(s.VerifiedBytes)), decimalRate(s.BytesPerSecond), micros(s.P50), micros(s.P99))
		}
		if s.Error != "" {
			failures = append(failures, fmt.Sprintf("%s %s %s: %s", s.Link, s.Mode, r.way(s.Direction), s.Error))
		}
	}
	table.Flush()
	for _, line := range slices.Concat(strings.Split(strings.TrimSpace(text.String()), "\n"), failures) {
		p.line("  %s", line)
	}
}
