package capture

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/penstock-go/penstock/pipeline"
)

// A Report counts a receiver's packets. After a run, Received is Used plus the sum of Discarded. During a run it may
// be higher, because some packets are buffered.
type Report struct {
	// Received counts the datagrams that reached the receiver. For a file, that includes those of other flows.
	Received uint64 `json:"received"`
	// Used counts the packets that were placed in a frame, and the stream's context packets.
	Used uint64 `json:"used"`
	// Lost counts the packets that are missing from the sensor's numbering.
	Lost uint64 `json:"lost"`
	// Discarded counts unused packets by reason: "foreign", "short", "fragment", "not_data", "no_context", "unsupported",
	// "repeated", "late", "out_of_range", "source_overrun" or "stopped". Reasons with a count of zero are left out.
	Discarded map[string]uint64 `json:"discarded"`
	// KernelDrops counts the times that the kernel had no buffer space for a packet. Such packets also count as Lost.
	KernelDrops uint64 `json:"kernel_drops"`
	// Restarts counts the times that the sensor restarted its numbering, or that another sender took over.
	Restarts uint64 `json:"restarts"`
	// ZeroFilled counts the frames that were sent with holes. See [KeepIncomplete].
	ZeroFilled uint64 `json:"zero_filled_frames"`
	// Invalid and OverRange count the VITA 49 packets that the sender marked as not valid, and as clipped.
	Invalid   uint64 `json:"invalid"`
	OverRange uint64 `json:"over_range"`
	// Discontinuities counts the gaps in VITA 49 samples that lost packets do not explain.
	Discontinuities uint64 `json:"discontinuities"`

	// Source is "xdp", "socket" or "file". It is empty until the input is open.
	Source string `json:"source"`
	// XDP is nil unless Source is "xdp".
	XDP *XDPReport `json:"xdp,omitempty"`
}

// An XDPReport says which XDP features the network interface's driver provided.
type XDPReport struct {
	// Mode is "driver", or "generic" if the driver has no XDP and the kernel runs the program instead.
	Mode string `json:"mode"`
	// ZeroCopy says that the NIC writes packets directly into the AF_XDP buffers. They are still copied into frames.
	ZeroCopy bool `json:"zero_copy"`
	// Queues is the number of receive queues that are read.
	Queues int `json:"queues"`
	// Passed counts the packets that came through the network stack instead, such as fragmented ones.
	Passed uint64 `json:"passed"`
	// Why explains a fallback from driver mode or from zero-copy.
	Why string `json:"why,omitempty"`
}

// String returns the counts as one line of text.
func (r Report) String() string {
	text := fmt.Sprintf("%d packets received: %d used", r.Received, r.Used)
	var reasons []string
	for _, reason := range slices.Sorted(maps.Keys(r.Discarded)) {
		reasons = append(reasons, fmt.Sprintf("%d %s", r.Discarded[reason], reason))
	}
	if len(reasons) > 0 {
		text += ", discarded " + strings.Join(reasons, " and ")
	}
	text += fmt.Sprintf("; %d lost", r.Lost)
	addIfAny := func(format string, n uint64) {
		if n > 0 {
			text += fmt.Sprintf(format, n)
		}
	}
	addIfAny("; %d dropped by this host's kernel", r.KernelDrops)
	addIfAny("; restarts: %d", r.Restarts)
	addIfAny("; zero-filled frames: %d", r.ZeroFilled)
	addIfAny("; marked invalid: %d", r.Invalid)
	addIfAny("; marked over range: %d", r.OverRange)
	addIfAny("; discontinuities: %d", r.Discontinuities)
	return text
}

// An outcome says that a packet was used, or why it was discarded.
type outcome uint8

const (
	used outcome = iota
	foreign
	short
	fragment
	notData
	noContext
	unsupported
	repeated
	late
	outOfRange
	overrun
	stopped
	hasSamples // not final: a parser returns it for a packet that goes on to the sequencer
)

var discardReasons = [hasSamples]string{
	foreign: "foreign", short: "short", fragment: "fragment", notData: "not_data", noContext: "no_context", unsupported: "unsupported",
	repeated: "repeated", late: "late", outOfRange: "out_of_range", overrun: pipeline.SourceOverrun, stopped: "stopped",
}

// The causes under which frames are dropped, besides pipeline.SourceOverrun.
const causeIncomplete, causeInvalid = "incomplete", "invalid"

// counts is a Report with an array in place of Used and Discarded, so that it can be updated and copied without allocating.
type counts struct {
	Report
	outcomes [hasSamples]uint64
}

func (c *counts) report() Report {
	r := c.Report
	r.Used, r.Discarded = c.outcomes[used], map[string]uint64{}
	for o, n := range c.outcomes {
		if n > 0 && outcome(o) != used {
			r.Discarded[discardReasons[o]] = n
		}
	}
	return r
}
