package doctor

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/penstock-go/penstock/internal/base/size"
	"github.com/penstock-go/penstock/internal/host/pci"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/gpudirect"
	"github.com/penstock-go/penstock/stages"
)

// conclude sets the report's best path and plans, from what the checks have found.
func (d *diagnosis) conclude() {
	r := d.best
	path := link.Path{Link: link.RDMA, Producer: r.mode, Consumer: r.mode}
	common := slices.Concat(d.noGPU, d.noPort) // the obstacles to every mode
	if r.port != nil {
		common = append(common, d.portObstacles[r.port.Name()]...)
	}
	if d.process.memlockTooLow() && r.mode == "" {
		common = append(common, gpudirect.Obstacle{Fix: gpudirect.FixMemlock})
	}
	if r.mode == "" {
		path = link.Path{Link: link.TCP, Producer: link.Host, Consumer: link.Host}
		if fault, _ := d.trial(r.gpu, r.port, link.Staged); fault != nil {
			common = append(common, d.explain(r.gpu, r.port, link.Staged, *fault)...)
		}
		if r.gpu != nil {
			path.Producer, path.Consumer = link.Staged, link.Staged
		}
	}
	var perMode []gpudirect.Obstacles
	var modes []string
	if r.gpu != nil && !r.zeroCopy() {
		if unsupported := gpudirect.GPUObstacles(r.gpu.Info); unsupported != nil {
			common = append(common, unsupported...)
		} else if d.Choice.RDMAMode == link.Staged {
			common = append(common, gpudirect.Obstacle{Found: "--rdma-mode is staged", Fix: "leave out --rdma-mode"})
		} else {
			modes = slices.DeleteFunc(slices.Clone(gpudirect.DirectModes), func(mode string) bool { return !gpudirect.Allows(d.Choice.RDMAMode, mode) })
		}
	}
	why := []string{d.describe(r), common.Found()}
	for _, mode := range modes {
		o := d.obstacles(r, mode)
		perMode = append(perMode, o)
		if r.mode != "" {
			why = append(why, "no "+mode+": "+o.Found())
		}
	}
	if r.mode != "" && r.mode != link.DMABuf && d.process.memlockLow() {
		why = append(why, "a process's rings must fit within its locked-memory limit of "+size.String(d.process.Memlock)+", or streams will fall back")
	}
	why = slices.DeleteFunc(why, func(s string) bool { return s == "" })
	d.BestPath = stages.Path{
		Link: path.Link, Producer: path.Producer, Consumer: path.Consumer,
		ZeroCopy: path.ZeroCopy(), Encrypted: path.Link == link.TCP, Why: strings.Join(why, "; "),
	}
	if r.mode != "" {
		d.BestPath.ProducerNIC, d.BestPath.ConsumerNIC = r.port.Name(), r.port.Name()
	}
	d.Plans = plans(common, modes, perMode)
}

// plans returns a plan for each mode, shortest first. A plan that needs new hardware is left out if another needs only
// software. If a mode has only the common obstacles, its plan is the only one returned.
func plans(common gpudirect.Obstacles, modes []string, perMode []gpudirect.Obstacles) []Plan {
	found := []Plan{}
	softwareOnly := slices.ContainsFunc(perMode, func(o gpudirect.Obstacles) bool { return !o.Hardware() })
	for i, o := range perMode {
		plan := Plan{modes[i], slices.Concat(common, o).Fixes()}
		switch {
		case len(plan.Changes) == 0: // nothing to suggest
		case len(o) == 0:
			return []Plan{plan}
		case softwareOnly && o.Hardware(): // left out
		case !slices.ContainsFunc(found, func(p Plan) bool { return slices.Equal(p.Changes, plan.Changes) }):
			found = append(found, plan)
		}
	}
	if len(perMode) == 0 && len(common) > 0 {
		found = append(found, Plan{Changes: common.Fixes()})
	}
	slices.SortStableFunc(found, func(a, b Plan) int { return cmp.Compare(len(a.Changes), len(b.Changes)) })
	return found
}

// describe names the GPU and the port of a pairing that works, and the flags that select them.
func (d *diagnosis) describe(r pairing) string {
	if r.mode == "" {
		return ""
	}
	text := "rings in host memory through " + r.port.Name()
	if r.gpu != nil {
		text = gpudirect.GPUName(r.gpu.Info) + " through " + r.port.Name()
	}
	if r.port.Emulated {
		text += " (Soft-RoCE, emulated by the CPU)"
	} else if r.distance != pci.Unknown {
		text += fmt.Sprintf(" (%v)", r.distance)
	}
	if r.gpu != nil && r.zeroCopy() && len(d.CUDA.GPUs)+len(d.Verbs.Ports) > 2 {
		text += fmt.Sprintf(", which --memory gpu:%d --device %s selects", r.gpu.Index, r.port.Name())
	}
	if r.zeroCopy() {
		text += ", proven by a loopback write"
	}
	return text
}
