package doctor

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/penstock-go/penstock/internal/base/size"
	"github.com/penstock-go/penstock/internal/host/pci"
	"github.com/penstock-go/penstock/internal/host/sysfs"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/gpudirect"
	"github.com/penstock-go/penstock/stages"
)

// A Status is how much a check's finding matters.
type Status string

// The statuses.
const (
	OK      Status = "ok"
	Warn    Status = "warn" // it costs speed, or rules out one way where another works
	Fail    Status = "fail" // it is in the way of zero-copy, or of any stream
	Unknown Status = "unknown"
)

// A Check is one finding.
type Check struct {
	ID     string `json:"id"`
	Status Status `json:"status"`
	Detail string `json:"detail"`
	Fix    string `json:"fix"`

	section string
}

// A Plan is a list of changes, in order, that would give zero-copy.
type Plan struct {
	Mode    string   `json:"mode"` // that it leads to, if that is known
	Changes []string `json:"changes"`
}

// A Pair is a GPU and a port.
type Pair struct {
	GPU      string `json:"gpu"`
	Port     string `json:"port"`
	Distance string `json:"distance"`
	Best     bool   `json:"best"` // for that GPU
}

// A Report is a diagnosis.
type Report struct {
	// BestPath is to a host like this one, or after a test with a peer, to that peer.
	BestPath stages.Path `json:"best_path"`
	// Plans has the shortest first. It is empty if nothing needs to change.
	Plans    []Plan  `json:"plans"`
	Checks   []Check `json:"checks"`
	Topology []Pair  `json:"topology"`
	Note     string  `json:"note,omitempty"`

	// ZeroCopy says that BestPath is, and with a GPU if one was asked for.
	ZeroCopy bool `json:"-"`
	// GPU is the index of the one that BestPath uses, or -1.
	GPU int `json:"-"`

	peer string
}

// Diagnose applies the rules.
func Diagnose(f *Facts) *Report { return diagnose(f, sysfs.Replay(f.Files)) }

// An exam is a diagnosis under way.
type exam struct {
	*Facts
	*Report
	tree    *sysfs.Tree
	host    gpudirect.Host
	process process
	trials  map[Trial]*gpudirect.Fault
	section string

	ports  []Port  // those chosen
	routes []route // the best of each chosen GPU that opens
	best   route
	// What is missing for any GPU and for any port to be had, and what is wrong with each port.
	noGPU, noPort gpudirect.Obstacles
	broken        map[string]gpudirect.Obstacles
}

// A route is a kind of memory and a port, and the best mode that passed its trial, if any did.
type route struct {
	gpu      *GPU  // nil for host memory
	port     *Port // nil if there is none
	distance pci.Distance
	mode     string
}

func (r route) direct() bool { return r.mode != "" && r.mode != link.Staged }

func diagnose(f *Facts, tree *sysfs.Tree) *Report {
	e := &exam{
		Facts: f, Report: &Report{Note: f.Note, GPU: -1, Plans: []Plan{}, Topology: []Pair{}}, tree: tree,
		host: gpudirect.ReadHost(tree), process: readProcess(tree), trials: map[Trial]*gpudirect.Fault{}, broken: map[string]gpudirect.Obstacles{},
	}
	e.host.Driver = cmp.Or(e.host.Driver, f.CUDA.Driver)
	for _, t := range f.Trials {
		e.trials[Trial{GPU: t.GPU, Port: t.Port, Mode: t.Mode}] = t.Fault
	}
	for _, p := range f.Verbs.Ports {
		if f.Choice.allowsPort(p) {
			e.ports = append(e.ports, p)
		}
	}
	e.best = e.route(nil)
	for i, g := range f.CUDA.GPUs {
		if f.Choice.allowsGPU(g) && g.Error == "" {
			e.routes = append(e.routes, e.route(&f.CUDA.GPUs[i]))
		}
	}
	if len(e.routes) > 0 {
		e.best = slices.MinFunc(e.routes, e.compare)
		e.GPU = e.best.gpu.Index
	}

	for _, s := range []struct {
		name  string
		check func()
	}{{"GPU", e.checkGPUs}, {"Card", e.checkCards}, {sectionBus, e.checkBus}, {"Process", e.checkProcess}, {"Trials", e.checkTrials}} {
		e.section = s.name
		s.check()
	}
	e.conclude()
	e.checkPeer()
	e.ZeroCopy = e.BestPath.ZeroCopy && (e.best.gpu != nil || !f.Choice.NeedGPU)
	return e.Report
}

func (e *exam) add(id string, status Status, detail, fix string) {
	e.Checks = append(e.Checks, Check{id, status, detail, fix, e.section})
}

func (e *exam) ok(id, format string, args ...any) { e.add(id, OK, fmt.Sprintf(format, args...), "") }

func (e *exam) blocked(id string, status Status, o gpudirect.Obstacles) {
	e.add(id, status, o.Found(), strings.Join(o.Fixes(), "; then "))
}

func (e *exam) device(address string) pci.Device { return pci.Device{Tree: e.tree, Address: address} }

// trial returns how a mode did on a route, and whether it was tried.
func (e *exam) trial(g *GPU, p *Port, mode string) (fault *gpudirect.Fault, tried bool) {
	if p == nil {
		return nil, false
	}
	key := Trial{GPU: -1, Port: p.Name(), Mode: mode}
	if g != nil {
		key.GPU = g.Index
	}
	fault, tried = e.trials[key]
	return fault, tried
}

func (e *exam) passed(g *GPU, p *Port, mode string) bool {
	fault, tried := e.trial(g, p, mode)
	return tried && fault == nil
}

// route returns the best for a kind of memory.
func (e *exam) route(g *GPU) route {
	best, modes := route{gpu: g}, []string{link.Host}
	if g != nil {
		modes = []string{link.DMABuf, link.PeerMem, link.Staged}
	}
	for i := range e.ports {
		r := route{gpu: g, port: &e.ports[i]}
		if g != nil {
			r.distance = pci.Between(e.device(g.PCIAddress), e.device(r.port.PCIAddress))
		}
		if m := slices.IndexFunc(modes, func(mode string) bool { return e.passed(g, r.port, mode) }); m >= 0 {
			r.mode = modes[m]
		}
		if i == 0 || e.compare(r, best) < 0 {
			best = r
		}
	}
	return best
}

// compare puts first what works, then what could be made to, then what is near.
func (e *exam) compare(a, b route) int {
	rank := func(r route) (flaws []int) {
		emulated, active := r.port != nil && r.port.Emulated, r.port != nil && r.port.State == "active"
		for _, flaw := range []bool{!r.direct(), r.mode == "", r.gpu != nil && gpudirect.GPUObstacles(r.gpu.Info) != nil, !active} {
			if flaws = append(flaws, 0); flaw {
				flaws[len(flaws)-1] = 1
			}
		}
		return append(flaws, r.distance.Cost(emulated))
	}
	return slices.Compare(rank(a), rank(b))
}

// obstacles returns what keeps a route's GPU from a direct mode, apart from what keeps it from all.
func (e *exam) obstacles(r route, mode string) (o gpudirect.Obstacles) {
	fault, tried := e.trial(r.gpu, r.port, mode)
	switch {
	case tried && fault == nil:
		return nil
	case mode == link.DMABuf:
		if o = e.exportObstacles(r.gpu); r.port != nil && r.port.DMABuf == "no" {
			o = append(o, e.host.ImportObstacles(r.port.Name())...)
		}
	case !tried:
		o = e.host.PeerMemObstacles()
	}
	if o == nil && tried {
		if o = e.explain(r.gpu, r.port, mode, *fault); mode == link.PeerMem && r.port.Emulated {
			o = append(o, e.host.PeerMemObstacles()...) // a real NIC would need it
		}
	}
	return o
}

func (e *exam) explain(g *GPU, p *Port, mode string, fault gpudirect.Fault) gpudirect.Obstacles {
	memory := "the host"
	if g != nil {
		memory = gpudirect.Name(g.Info)
	}
	o := e.host.Explain(mode, p.Name(), memory, fault)
	if len(o.Fixes()) == 0 {
		o[0].Fix = "look for the driver's reason in the kernel's log (sudo dmesg | tail), and for a process that fills the GPU or holds the NIC"
	}
	return o
}

// conclude gives the verdict, from what the checks have found.
func (e *exam) conclude() {
	r := e.best
	path := link.Path{Link: link.RDMA, Producer: r.mode, Consumer: r.mode}
	common := slices.Concat(e.noGPU, e.noPort)
	if r.port != nil {
		common = append(common, e.broken[r.port.Name()]...)
	}
	if e.process.starved() && r.mode == "" {
		common = append(common, gpudirect.Obstacle{Fix: gpudirect.FixMemlock})
	}
	if r.mode == "" {
		path = link.Path{Link: link.TCP, Producer: link.Host, Consumer: link.Host}
		if fault, _ := e.trial(r.gpu, r.port, link.Staged); fault != nil {
			common = append(common, e.explain(r.gpu, r.port, link.Staged, *fault)...)
		}
		if r.gpu != nil {
			path.Producer, path.Consumer = link.Staged, link.Staged
		}
	}
	var ways []gpudirect.Obstacles
	var modes []string
	if r.gpu != nil && !r.direct() {
		if never := gpudirect.GPUObstacles(r.gpu.Info); never != nil {
			common = append(common, never...)
		} else {
			modes = gpudirect.Modes
		}
	}
	why := []string{e.describe(r), common.Found()}
	for _, mode := range modes {
		o := e.obstacles(r, mode)
		if ways = append(ways, o); r.mode != "" {
			why = append(why, "no "+mode+": "+o.Found())
		}
	}
	if (r.mode == link.Host || r.mode == link.Staged) && e.process.cramped() {
		why = append(why, "a ring over the locked-memory limit of "+size.String(e.process.memlock)+" will fall back to tcp")
	}
	why = slices.DeleteFunc(why, func(s string) bool { return s == "" })
	e.BestPath = stages.Path{
		Link: path.Link, Producer: path.Producer, Consumer: path.Consumer,
		ZeroCopy: path.ZeroCopy(), Encrypted: path.Link == link.TCP, Why: strings.Join(why, "; "),
	}
	e.Plans = plans(common, modes, ways)
}

// plans lists the ways, shortest first. One that needs new hardware is left out if another does not,
// and so is any other if one needs nothing of its own.
func plans(common gpudirect.Obstacles, modes []string, ways []gpudirect.Obstacles) []Plan {
	found := []Plan{}
	software := slices.ContainsFunc(ways, func(o gpudirect.Obstacles) bool { return !o.Hardware() })
	for i, o := range ways {
		plan := Plan{modes[i], slices.Concat(common, o).Fixes()}
		switch {
		case len(plan.Changes) == 0:
		case len(o) == 0:
			return []Plan{plan}
		case software && o.Hardware():
		case !slices.ContainsFunc(found, func(p Plan) bool { return slices.Equal(p.Changes, plan.Changes) }):
			found = append(found, plan)
		}
	}
	if len(ways) == 0 && len(common) > 0 {
		found = append(found, Plan{Changes: common.Fixes()})
	}
	slices.SortStableFunc(found, func(a, b Plan) int { return cmp.Compare(len(a.Changes), len(b.Changes)) })
	return found
}

// describe says what a route that works is made of, and which flags choose it.
func (e *exam) describe(r route) string {
	if r.mode == "" {
		return ""
	}
	text := "rings in host memory through " + r.port.Name()
	if r.gpu != nil {
		text = gpudirect.Name(r.gpu.Info) + " through " + r.port.Name()
	}
	if r.port.Emulated {
		text += " (Soft-RoCE, emulated by the CPU)"
	} else if r.distance != pci.Unknown {
		text += fmt.Sprintf(" (%v)", r.distance)
	}
	if r.gpu != nil && r.direct() && len(e.CUDA.GPUs)+len(e.Verbs.Ports) > 2 {
		text += fmt.Sprintf(", as with --memory gpu:%d --device %s", r.gpu.Index, r.port.Name())
	}
	if r.direct() {
		text += ", proven by a loopback write"
	}
	return text
}

func (e *exam) checkTrials() {
	for i := range e.ports {
		e.checkTrial(route{port: &e.ports[i]}, link.Host)
	}
	for _, r := range e.routes {
		for i := range e.ports {
			for _, mode := range []string{link.DMABuf, link.PeerMem, link.Staged} {
				e.checkTrial(route{gpu: r.gpu, port: &e.ports[i], mode: r.mode}, mode)
			}
		}
	}
	if len(e.Trials) == 0 {
		e.add("try", Unknown, "no write was tried, as no RDMA port is ready", "clear the failures under Card, and run this again")
	}
}

// checkTrial reports one trial. The route's mode is the best that its GPU has on any port.
func (e *exam) checkTrial(r route, mode string) {
	fault, tried := e.trial(r.gpu, r.port, mode)
	if !tried {
		return
	}
	id, memory := "try."+r.port.Name()+"."+mode, "host memory"
	if r.gpu != nil {
		if id, memory = fmt.Sprintf("try.gpu%d.%s.%s", r.gpu.Index, r.port.Name(), mode), "the GPU's memory"; mode == link.Staged {
			memory = "pinned host memory"
		}
	}
	if fault == nil {
		e.ok(id, "registered %s, wrote %s into it and out of it by loopback, and every byte matched", memory, size.String(gpudirect.TrialBytes))
		return
	}
	o := e.explain(r.gpu, r.port, mode, *fault)
	switch {
	case mode == link.Host:
		e.broken[r.port.Name()] = o
		e.blocked(id, e.portSeverity(), o)
	case r.mode == link.DMABuf && fault.Cause == gpudirect.BadAddress && e.host.PeerMem == "":
		e.ok(id, "refused, as no peer-memory module is loaded; dmabuf works, so none is needed")
	default:
		e.blocked(id, severity(r.direct()), o)
	}
}

// severity is the status of an obstacle, which is only a warning if there is a way around it.
func severity(wayAround bool) Status {
	if wayAround {
		return Warn
	}
	return Fail
}
