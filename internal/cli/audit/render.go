package audit

import (
	"fmt"
	"strings"

	"github.com/penstock-go/penstock/internal/base/size"
	"github.com/penstock-go/penstock/internal/stream/control"
)

// String returns the verdict, followed by the measurements.
func (r *Report) String() string {
	var b strings.Builder
	verdict := map[string]string{ZeroCopy: "Zero-copy", Copies: "Not zero-copy", Unknown: "Unknown"}[r.Verdict]
	fmt.Fprintf(&b, "%s: %s\n\nProcess %d (%s), over %.1f s\n", verdict, r.Why, r.PID, control.Printable(r.Command, 64), r.Seconds)
	fmt.Fprintf(&b, "  %-32s %10s  %s\n", "", "bytes", "per payload byte")
	row := func(what string, bytes uint64, note string) {
		per := "-"
		if r.Payload > 0 {
			per = ratio(float64(bytes) / float64(r.Payload))
		}
		fmt.Fprintln(&b, strings.TrimRight(fmt.Sprintf("  %-32s %10s  %-7s %s", what, size.String(int(bytes)), per, note), " "))
	}
	for _, s := range r.Streams {
		direction, claim := "received", "(by its own report, not zero-copy)"
		if s.Sent {
			direction = "sent"
		}
		if s.ZeroCopy {
			claim = "(by its own report, zero-copy)"
		}
		row("payload "+direction+" by "+s.Link, s.Bytes, claim)
	}
	row("read from sockets", r.Sockets.In, "")
	row("written to sockets", r.Sockets.Out, "")
	row("read from files and pipes", r.Files.In, "")
	row("written to files and pipes", r.Files.Out, "")
	if c := r.CUDA; c != nil {
		row("CUDA, host to GPU", c.HostToDevice, "")
		row("CUDA, GPU to host", c.DeviceToHost, "")
		if c.HostToHost > 0 {
			row("CUDA, host to host", c.HostToHost, "")
		}
		row("CUDA, GPU to GPU", c.DeviceToDevice, "(stays off the host, so not counted)")
	} else if r.blindSpot == "" {
		b.WriteString("  CUDA: the process has not loaded it\n")
	}
	if d := r.Delay; d != nil && d.Count > 0 {
		fmt.Fprintf(&b, "\nIts threads waited for a CPU %d times: mean %.1f µs, p50 at most %.0f µs, p99 at most %.0f µs, longest %.0f µs\n", d.Count, d.Mean, d.P50, d.P99, d.Max)
	} else if d != nil {
		b.WriteString("\nIts threads never waited for a CPU.\n")
	}
	b.WriteString("\nNot seen:\n")
	for _, text := range r.Unseen {
		fmt.Fprintf(&b, "  - %s\n", control.Printable(text, 1024))
	}
	return b.String()
}
