package pipeline

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"unicode"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/base/size"
)

// A portInfo describes a port's newest output, for Mermaid. It outlives the stage, so it refers to no ring.
type portInfo struct {
	opened      bool
	passthrough bool
	live        bool
	format      Format
	memory      gpu.Memory
	slots       int
	slotSize    int
	moved       []string // copies that the output's memory implies
}

func (o *Output) noteInGraph(out Input) {
	slotSize := out.Format.Size
	if !o.passthrough && o.ring().request != nil {
		slotSize = o.ring().Layout().SlotSize // it may have been made for a larger format
	}
	var moved []string
	for _, in := range o.env.inputs {
		if !o.passthrough && in.Memory != out.Memory && in.Format.Equal(out.Format) {
			moved = append(moved, describeCopy(in.Memory, out.Memory))
		}
	}
	p := o.env.stage.pipeline
	p.mu.Lock()
	defer p.mu.Unlock()
	o.port.info = portInfo{true, o.passthrough, out.Live, out.Format, out.Memory, out.Slots, slotSize, moved}
}

func describeCopy(from, to gpu.Memory) string { return fmt.Sprintf("copy: %s → %s", from, to) }

// NoteCopy tells [Pipeline.Mermaid] that the stage copies its frames' bytes from one memory to another,
// or within one. A stage whose output is its input's format in another memory need not say so.
func (e *Env) NoteCopy(from, to gpu.Memory) {
	s, text := e.stage, describeCopy(from, to)
	s.pipeline.mu.Lock()
	defer s.pipeline.mu.Unlock()
	if !slices.Contains(s.copies, text) {
		s.copies = append(s.copies, text)
	}
}

// Mermaid returns the pipeline as a Mermaid flowchart. Each edge shows its frames' format and memory. It is thick for
// GPU memory, and dotted if it is lossy. Each stage shows the rings that it owns, and is highlighted if it copies.
//
// Stages choose their formats and rings when they open, so before Run the chart has only names and edges. Call it
// after Run, or from any goroutine while the pipeline runs. Each feed has a chart of its own: see [Node.Feeds].
func (p *Pipeline) Mermaid() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	var nodes, edges strings.Builder
	var copying []string
	stages := slices.DeleteFunc(slices.Clone(p.stages), (*stage).dormant)
	for i, s := range stages {
		lines, copies := s.describe()
		if len(copies) > 0 {
			copying = append(copying, fmt.Sprint("s", i))
		}
		fmt.Fprintf(&nodes, "  s%d[%s]\n", i, mermaidLabel(append(lines, copies...)...))
		for _, port := range s.ports {
			for _, e := range port.edgesTo(stages) {
				to := fmt.Sprint("s", slices.Index(stages, e.to))
				if e.lane != nil {
					to = fmt.Sprintf("after%d[%s]", slices.Index(e.to.pipeline.stages, e.to), mermaidLabel(e.to.name))
				}
				fmt.Fprintf(&edges, "  s%d %s %s\n", i, e.arrow(port), to)
			}
		}
	}
	if len(copying) > 0 {
		fmt.Fprintf(&edges, "  classDef copies stroke:#d9480f,stroke-width:3px\n  class %s copies\n", strings.Join(copying, ","))
	}
	return "flowchart LR\n" + nodes.String() + edges.String()
}

func (s *stage) describe() (lines, copies []string) {
	lines, copies = []string{s.name}, slices.Clone(s.copies)
	if s.workers > 1 {
		lines = append(lines, fmt.Sprint(s.workers, " workers"))
	}
	if s.method != "" {
		lines = append(lines, s.method)
	}
	if s.mayFail {
		lines = append(lines, "may fail")
	}
	for _, port := range s.ports {
		info := port.info
		if info.passthrough {
			lines = append(lines, strings.TrimPrefix(port.name+": no copy", ": "))
		} else if info.opened {
			lines = append(lines, fmt.Sprintf("%s: %d × %s", cmp.Or(port.name, "ring"), info.slots, size.String(info.slotSize)))
		}
		copies = append(copies, info.moved...)
	}
	slices.Sort(copies)
	return lines, slices.Compact(copies)
}

// edgesTo returns the port's edges. In place of one to a stage that the chart leaves out, it has that stage's own.
func (p *port) edgesTo(shown []*stage) (edges []*edge) {
	for _, e := range p.edges {
		if e.lane != nil || slices.Contains(shown, e.to) {
			edges = append(edges, e)
		} else {
			edges = append(edges, e.to.node.port.edges...)
		}
	}
	return edges
}

func (e *edge) arrow(from *port) string {
	arrow, info := "-->", from.info
	if e.lossy() {
		arrow = "-.->"
	} else if info.memory.OnDevice() {
		arrow = "==>"
	}
	var lines []string
	if from.name != "" {
		lines = append(lines, from.name)
	}
	if info.opened {
		lines = append(lines, info.format.String(), "in "+info.memory.String())
	}
	if len(lines) > 0 {
		arrow += "|" + mermaidLabel(lines...) + "|"
	}
	return arrow
}

// mermaidLabel quotes lines of text. Names come from users and formats from peers, so whatever
// Mermaid, Markdown or HTML might read as markup becomes a character code.
func mermaidLabel(lines ...string) string {
	var b strings.Builder
	for i, line := range lines {
		if i > 0 {
			b.WriteString("<br>")
		}
		for _, r := range line {
			if unicode.IsLetter(r) || unicode.IsDigit(r) || strings.ContainsRune(" -_.,:/()[]×→≤", r) {
				b.WriteRune(r)
			} else {
				fmt.Fprintf(&b, "#%d;", r)
			}
		}
	}
	return `"` + b.String() + `"`
}
