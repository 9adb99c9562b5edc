package doctor

import (
	"fmt"
	"slices"
	"strings"

	"github.com/penstock-go/penstock/internal/host/pci"
	"github.com/penstock-go/penstock/internal/link/gpudirect"
	"github.com/penstock-go/penstock/internal/stream/control"
	"github.com/penstock-go/penstock/stages"
)

// A Status is the severity of a check's result.
type Status string

// The statuses.
const (
	OK      Status = "ok"
	Warn    Status = "warn" // it costs speed, or rules out one mode or port while another works
	Fail    Status = "fail" // it prevents zero-copy, or prevents any stream
	Unknown Status = "unknown"
)

// A Check is the result of one check.
type Check struct {
	ID     string `json:"id"`
	Status Status `json:"status"`
	Detail string `json:"detail"`
	Fix    string `json:"fix"`

	section string
}

// A Plan is a list of changes, in order, that would give zero-copy.
type Plan struct {
	Mode    string   `json:"mode"` // the mode that the plan enables, if known
	Changes []string `json:"changes"`
}

// A Pair is the PCIe distance between a GPU and a port.
type Pair struct {
	GPU      string `json:"gpu"`
	Port     string `json:"port"`
	Distance string `json:"distance"`
	Best     bool   `json:"best"` // this is the GPU's best port
}

// A Report is the result of a diagnosis. Its JSON form is the output of `doctor --json`.
type Report struct {
	// BestPath is the best path to a host like this one. After a test with a peer, it is the path measured to that peer.
	BestPath stages.Path `json:"best_path"`
	// Plans has the shortest first. It is empty if nothing needs to change.
	Plans    []Plan  `json:"plans"`
	Checks   []Check `json:"checks"`
	Topology []Pair  `json:"topology"`
	// Streams holds the results of a test with a peer.
	Streams []Stream `json:"streams,omitempty"`
	Note    string   `json:"note,omitempty"`

	// ZeroCopy is true if BestPath is zero-copy, and uses a GPU if the user asked for one.
	ZeroCopy bool `json:"-"`
	// GPU is the index of the GPU that BestPath uses, or -1.
	GPU int `json:"-"`

	peer     string // the other host
	measured bool   // BestPath is from a whole test with it
	grace    bool
}

// A page is text for a terminal. Saved facts and peers are untrusted, so each line is made printable.
type page struct{ strings.Builder }

func (p *page) line(format string, args ...any) {
	p.WriteString(strings.TrimRight(control.Printable(fmt.Sprintf(format, args...), 8192), " ") + "\n")
}

// String returns the verdict, followed by a line for each check.
func (r *Report) String() string {
	var p page
	to := "another host"
	if r.measured {
		to = r.peer
	}
	if r.BestPath.Link == noLink {
		p.line("Best path to %s: none works", to)
	} else {
		p.line("Best path to %s: %v", to, r.BestPath)
	}
	why := r.BestPath.Why
	for _, mode := range gpudirect.DirectModes {
		why = strings.ReplaceAll(why, "; no "+mode+":", "\nno "+mode+":")
	}
	for text := range strings.Lines(why) {
		p.line("  %s", text)
	}
	firstWithFix := map[string]string{} // the id of the first check that gave each fix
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
	} else if !r.measured {
		p.line("Nothing needs to change. To test the network too, run penstock doctor --serve NAME here, and --peer NAME on another host.")
	}
	if r.Streams != nil {
		p.line("")
		r.streamTable(&p)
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
			p.line("%s", section)
			if section == sectionPCIe {
				r.matrix(&p)
			}
		}
		p.line("  %-7s  %-*s  %s", c.Status, widths[section], c.ID, c.Detail)
		if first, repeated := firstWithFix[c.Fix]; repeated {
			p.line("  %-7s  %*s  the same as for %s", "", widths[section], "fix:", first)
		} else if c.Fix != "" {
			firstWithFix[c.Fix] = c.ID
			p.line("  %-7s  %*s  %s", "", widths[section], "fix:", c.Fix)
		}
	}
	return p.String()
}

// matrix prints the PCIe distances, with a row for each GPU, and a legend of the distances that occur.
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
			p.line("  %-7v  %s", d, d.Meaning(r.grace))
		}
	}
	p.line("")
}
