package doctor

import (
	"fmt"
	"slices"
	"strings"

	"github.com/penstock-go/penstock/internal/host/pci"
	"github.com/penstock-go/penstock/internal/link/gpudirect"
	"github.com/penstock-go/penstock/internal/stream/control"
)

// A page is text for a terminal. Saved facts and peers are strangers, so each line is made printable.
type page struct{ strings.Builder }

func (p *page) line(format string, args ...any) {
	p.WriteString(strings.TrimRight(control.Printable(fmt.Sprintf(format, args...), 8192), " ") + "\n")
}

// String gives the verdict, and then a line for each check.
func (r *Report) String() string {
	var p page
	to := "another host"
	if r.peer != "" {
		to = r.peer
	}
	if r.BestPath.Link == noLink {
		p.line("Best path to %s: none works", to)
	} else {
		p.line("Best path to %s: %v", to, r.BestPath)
	}
	why := r.BestPath.Why
	for _, mode := range gpudirect.Modes {
		why = strings.ReplaceAll(why, "; no "+mode+":", "\nno "+mode+":")
	}
	for text := range strings.Lines(why) {
		p.line("  %s", text)
	}
	said := map[string]string{} // where each fix was first given
	for i, plan := range r.Plans {
		title := "For zero-copy"
		if i > 0 {
			title = "Or"
		} else if r.BestPath.ZeroCopy {
			title = "For rings on the GPU"
		}
		if plan.Mode != "" {
			title += " by " + plan.Mode
		}
		p.line("")
		p.line("%s:", title)
		for n, change := range plan.Changes {
			p.line("  %d. %s", n+1, change)
		}
	}
	if len(r.Plans) > 0 {
		p.line("Then run penstock doctor again.")
	} else if r.peer == "" {
		p.line("Nothing needs to change. To prove it across the wire: penstock doctor --serve NAME here, --peer NAME there.")
	}
	if r.Note != "" {
		p.line("")
		p.line("Note: %s", r.Note)
	}

	widths := map[string]int{}
	for _, c := range r.Checks {
		widths[c.section] = max(widths[c.section], min(len(c.ID), 40), len("fix:"))
	}
	section := ""
	for _, c := range r.Checks {
		if c.section != section {
			section = c.section
			p.line("")
			if p.line("%s", section); section == sectionBus {
				r.matrix(&p)
			}
		}
		p.line("  %-7s  %-*s  %s", c.Status, widths[section], c.ID, c.Detail)
		if first, repeated := said[c.Fix]; repeated {
			p.line("  %-7s  %*s  as for %s", "", widths[section], "fix:", first)
		} else if c.Fix != "" {
			said[c.Fix] = c.ID
			p.line("  %-7s  %*s  %s", "", widths[section], "fix:", c.Fix)
		}
	}
	return p.String()
}

// matrix draws the distances, a row for each GPU, and says what those that occur mean.
func (r *Report) matrix(p *page) {
	head, rows := fmt.Sprintf("%-7s", ""), []string{}
	for i, pair := range r.Topology {
		if i == 0 || pair.GPU != r.Topology[i-1].GPU {
			rows = append(rows, fmt.Sprintf("%-7s", pair.GPU))
		}
		width, cell := max(len(pair.Port), len("unknown*")), pair.Distance
		if len(rows) == 1 {
			head += fmt.Sprintf("  %-*s", width, pair.Port)
		}
		if pair.Best {
			cell += "*"
		}
		rows[len(rows)-1] += fmt.Sprintf("  %-*s", width, cell)
	}
	for _, row := range append([]string{head}, rows...) {
		p.line("  %s", row)
	}
	p.line("  %-7s  the GPU's best port", "*")
	for d := pci.Unknown; d <= pci.SYS; d++ {
		if slices.ContainsFunc(r.Topology, func(pair Pair) bool { return pair.Distance == d.String() }) {
			p.line("  %-7v  %s", d, d.Meaning())
		}
	}
	p.line("")
}
