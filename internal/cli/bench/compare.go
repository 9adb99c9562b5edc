package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"text/tabwriter"

	"github.com/penstock-go/penstock/internal/base/size"
	"github.com/penstock-go/penstock/internal/cli/command"
	"github.com/penstock-go/penstock/internal/config"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/stream/control"
	"github.com/penstock-go/penstock/stages"
)

// noise is the ratio of two rates below which neither is called faster.
const noise = 1.1

// Modes holds the --rdma-mode of each end. An end that has no choice has none.
type Modes struct {
	Producer string `json:"producer_mode,omitempty"`
	Consumer string `json:"consumer_mode,omitempty"`
}

func (m Modes) String() string {
	switch {
	case m.Producer == "":
		return m.Consumer + " consumer"
	case m.Consumer == "":
		return m.Producer + " producer"
	}
	return m.Producer + " to " + m.Consumer
}

// A Variant holds the results of one pair of modes, or else the reason why it has none.
type Variant struct {
	Modes
	Error   string   `json:"error,omitempty"`
	Results []Result `json:"results,omitempty"`
}

// A Comparison has a Variant for each pair of modes. The first is direct at every end that has a choice.
type Comparison struct {
	Variants []Variant `json:"variants"`
}

// hasChoice reports whether a comparison may set this end's mode.
func (e End) hasChoice() bool {
	return e.GPU != nil && cmp.Or(config.Get[string](e.Options, config.RDMAMode), "auto") == "auto"
}

// Compare runs the plan on the rdma link, direct and staged. The ends are varied apart, because a NIC that is far from its GPU
// may read from it much more slowly than it writes to it. Compare fails unless two variants work, but returns what it has.
func (e End) Compare(ctx context.Context, plan Plan) (c Comparison, err error) {
	server, err := e.awaitServer(ctx)
	if err != nil {
		return c, err
	}
	if !server.HasChoice && !e.hasChoice() {
		return c, command.Usagef("there is nothing to compare: only a ring on a GPU can be direct or staged, and each end has " +
			"its ring in host memory or its mode fixed by --rdma-mode; to measure that path, leave out --compare")
	}
	choices := map[bool][]string{false: {""}, true: {link.Direct, link.Staged}}
	for _, producer := range choices[server.HasChoice] {
		for _, consumer := range choices[e.hasChoice()] {
			c.Variants = append(c.Variants, Variant{Modes: Modes{producer, consumer}})
		}
	}
	progress, working := plan.Progress, 0
	for i := range c.Variants {
		v := &c.Variants[i]
		e.modes, plan.Progress = v.Modes, func(done, total int, pass string) { progress(done, total, v.String()+": "+pass) }
		v.Results, err = e.Measure(ctx, plan)
		switch refusal, _ := errors.AsType[*control.Refusal](err); {
		case err == nil:
			working++
		case errors.Is(err, stages.ErrNoPath) || refusal != nil && refusal.Code == control.NoLink:
			v.Results, v.Error = nil, errors.Unwrap(err).Error() // the size and the pass are beside the point
		default: // such as wrong bytes, which must not pass for a missing mode
			return Comparison{c.Variants[:i]}, fmt.Errorf("%v: %w", v.Modes, err)
		}
	}
	if working < 2 {
		return c, command.Unmetf("there is nothing to compare, as only %d of the %d variants can run: penstock doctor says what to change", working, len(c.Variants))
	}
	return c, nil
}

// String returns each variant's path, a table by frame size, and advice.
func (c Comparison) String() string {
	var b strings.Builder
	var working []Variant
	for _, v := range c.Variants {
		if v.Error != "" {
			fmt.Fprintf(&b, "%v: not possible\n  %s\n", v.Modes, v.Error)
			continue
		}
		working = append(working, v)
		fmt.Fprintf(&b, "%v: %v\n  %s\n", v.Modes, v.Results[0].Path, v.Results[0].Path.Why)
	}
	if working == nil {
		return b.String()
	}
	b.WriteString("\n")
	table := tabwriter.NewWriter(&b, 0, 0, 2, ' ', tabwriter.AlignRight)
	fmt.Fprintln(table, "Frame\tModes\tRate\tRatio\tCPU s/GB\tOffered/s\tp50\tp99\tVerified\t")
	var advice []string
	for i, first := range working[0].Results {
		frame, best := size.String(first.FrameBytes), working[0]
		for _, v := range working {
			r := v.Results[i]
			fmt.Fprintf(table, "%s\t%v\t%s/s\t%.2f\t%.3g\t%.0f\t%s\t%s\t%d\t\n", frame, v.Modes, command.DecimalBytes(r.BytesPerSecond),
				r.BytesPerSecond/first.BytesPerSecond, r.CPUPerGB, r.Offered, command.Micros(r.Latency.P50), command.Micros(r.Latency.P99), r.Verified)
			if r.BytesPerSecond > noise*best.Results[i].BytesPerSecond {
				best = v
			}
		}
		if best.Modes != working[0].Modes {
			advice = append(advice, fmt.Sprintf("For frames of %s, %s has %.1f times the rate.\n", frame, best.flags(), best.Results[i].BytesPerSecond/first.BytesPerSecond))
		}
	}
	table.Flush()
	if advice == nil && len(working) > 1 {
		advice = []string{fmt.Sprintf("No variant is over %.0f%% faster than the first, which is the default: leave out --rdma-mode.\n", 100*(noise-1))}
	}
	return b.String() + "\n" + strings.Join(advice, "")
}

// flags says how a user selects modes of which at least one is staged.
func (m Modes) flags() string {
	switch {
	case m.Producer != link.Staged:
		return "--rdma-mode staged at the consumer"
	case m.Consumer != link.Staged:
		return "--rdma-mode staged at the producer"
	}
	return "--rdma-mode staged at both ends"
}
