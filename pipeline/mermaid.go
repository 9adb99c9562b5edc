package pipeline

import (
	"fmt"
	"slices"
	"strings"
	"unicode"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/base/size"
)

// A graphInfo describes a stage's newest output, for Mermaid. It outlives the stage, so it refers to no ring.
type graphInfo struct {
	opened      bool
	passthrough bool
	format      Format
	memory      gpu.Memory
	slots       int
	slotSize    int
	moved       []string // copies that the output's memory implies
	copies      []string // copies declared with Env.NoteCopy
}

func (s *stage) updateGraphInfo(change func(*graphInfo)) {
	s.pipeline.mu.Lock()
	defer s.pipeline.mu.Unlock()
	change(&s.graphInfo)
}

func (s *stage) noteOutput(o *Output, out Input) {
	slotSize := out.Format.Size
	if o.ring != nil && o.ring.request != nil {
		slotSize = o.ring.Layout().SlotSize // it may have been made for a larger format
	}
	var moved []string
	for _, in := range o.env.inputs {
		if o.ring != nil && in.Memory != out.Memory && in.Format.Equal(out.Format) {
			moved = append(moved, describeCopy(in.Memory, out.Memory))
		}
	}
	s.updateGraphInfo(func(info *graphInfo) {
		*info = graphInfo{true, o.ring == nil, out.Format, out.Memory, out.Slots, slotSize, moved, info.copies}
	})
}

func describeCopy(from, to gpu.Memory) string { return fmt.Sprintf("copy: %s → %s", from, to) }

// NoteCopy tells [Pipeline.Mermaid] that the stage copies its frames' bytes from one memory to another,
// or within one. A stage whose output is its input's format in another memory need not say so.
func (e *Env) NoteCopy(from, to gpu.Memory) {
	e.stage.updateGraphInfo(func(info *graphInfo) {
		if text := describeCopy(from, to); !slices.Contains(info.copies, text) {
			info.copies = append(info.copies, text)
		}
	})
}

// Mermaid returns the pipeline as a Mermaid flowchart. Each edge shows its frames' format and memory, and is thick
// for GPU memory. Each stage shows the ring that it owns, and is highlighted if it copies.
//
// Stages choose their formats and rings when they open, so before Run the chart has only names and edges. Call it
// after Run, or from any goroutine while the pipeline runs.
func (p *Pipeline) Mermaid() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	var nodes, edges strings.Builder
	var copying []string
	for i, s := range p.stages {
		info, lines, arrow := s.graphInfo, []string{s.name}, "-->"
		if info.passthrough {
			lines = append(lines, "no copy")
		} else if info.opened {
			lines = append(lines, fmt.Sprintf("ring: %d × %s", info.slots, size.String(info.slotSize)))
		}
		copies := slices.Compact(slices.Sorted(slices.Values(slices.Concat(info.moved, info.copies))))
		if len(copies) > 0 {
			copying = append(copying, fmt.Sprint("s", i))
		}
		fmt.Fprintf(&nodes, "  s%d[%s]\n", i, mermaidLabel(append(lines, copies...)...))
		if info.memory.OnDevice() {
			arrow = "==>"
		}
		if info.opened {
			arrow += "|" + mermaidLabel(info.format.String(), "in "+info.memory.String()) + "|"
		}
		for _, e := range s.next {
			fmt.Fprintf(&edges, "  s%d %s s%d\n", i, arrow, slices.Index(p.stages, e.to))
		}
	}
	if len(copying) > 0 {
		fmt.Fprintf(&edges, "  classDef copies stroke:#d9480f,stroke-width:3px\n  class %s copies\n", strings.Join(copying, ","))
	}
	return "flowchart LR\n" + nodes.String() + edges.String()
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
			if unicode.IsLetter(r) || unicode.IsDigit(r) || strings.ContainsRune(" -_.,:/()[]×→", r) {
				b.WriteRune(r)
			} else {
				fmt.Fprintf(&b, "#%d;", r)
			}
		}
	}
	return `"` + b.String() + `"`
}
