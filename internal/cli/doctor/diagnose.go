package doctor

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/penstock-go/penstock/internal/host/pci"
	"github.com/penstock-go/penstock/internal/host/sysfs"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/gpudirect"
)

// sections lists the sections of a report in order, each with the method that runs its checks.
var sections = []struct {
	name  string
	check func(*diagnosis)
}{
	{"GPU", (*diagnosis).checkGPUs},
	{"NIC", (*diagnosis).checkNICs},
	{sectionPCIe, (*diagnosis).checkPCIe},
	{"Process", (*diagnosis).checkProcess},
	{"Video decoders", (*diagnosis).checkDecoders},
	{"Loopback trials", (*diagnosis).checkTrials},
}

// Diagnose runs every check on the facts.
func Diagnose(f *Facts) *Report { return diagnose(f, sysfs.Replay(f.Files)) }

// A diagnosis is the state that the checks share while they build a Report.
type diagnosis struct {
	*Facts
	*Report
	tree    *sysfs.Tree
	host    gpudirect.Host
	process process
	trials  map[Trial]*gpudirect.Fault
	section string // the one being checked

	ports    []*Port   // those that the user's choice allows
	pairings []pairing // the best for each chosen GPU that can be opened
	best     pairing   // the best of those, or the best for host memory if there are none
	// The checks fill these in for the verdict: why there is no usable GPU, why there is no port, and what is wrong with each port.
	noGPU, noPort gpudirect.Obstacles
	portObstacles map[string]gpudirect.Obstacles
}

// A pairing is a ring's memory together with a port.
type pairing struct {
	gpu      *GPU  // nil for host memory
	port     *Port // nil if there is none
	distance pci.Distance
	mode     string // the best mode that passed its trial, or ""
}

func (r pairing) zeroCopy() bool { return r.mode != "" && r.mode != link.Staged }

func diagnose(f *Facts, tree *sysfs.Tree) *Report {
	d := &diagnosis{
		Facts: f, Report: &Report{Note: f.Note, GPU: -1, Plans: []Plan{}, Topology: []Pair{}}, tree: tree,
		host: gpudirect.ReadHost(tree), process: readProcess(tree),
		trials: map[Trial]*gpudirect.Fault{}, portObstacles: map[string]gpudirect.Obstacles{},
	}
	d.host.Driver, d.grace = cmp.Or(d.host.Driver, f.CUDA.Driver), d.host.Grace
	for _, t := range f.Trials {
		d.trials[Trial{GPU: t.GPU, Port: t.Port, Mode: t.Mode}] = t.Fault
	}
	for _, p := range f.rank(tree, nil).Ports {
		d.ports = append(d.ports, d.port(p))
	}
	d.best = d.bestPairing(nil)
	for i, g := range f.CUDA.GPUs {
		if f.Choice.allowsGPU(g) && g.Error == "" {
			d.pairings = append(d.pairings, d.bestPairing(&f.CUDA.GPUs[i]))
		}
	}
	if len(d.pairings) > 0 {
		d.best = slices.MinFunc(d.pairings, func(a, b pairing) int { return cmp.Or(a.penalty()-b.penalty(), a.distance.Cost()-b.distance.Cost()) })
		d.GPU = d.best.gpu.Index
	}

	for _, s := range sections {
		d.section = s.name
		s.check(d)
	}
	d.conclude()
	d.checkPeer()
	d.ZeroCopy = d.BestPath.ZeroCopy && (d.best.gpu != nil || !f.Choice.NeedGPU)
	return d.Report
}

func (d *diagnosis) add(id string, status Status, detail, fix string) {
	d.Checks = append(d.Checks, Check{id, status, detail, fix, d.section})
}

func (d *diagnosis) ok(id, format string, args ...any) {
	d.add(id, OK, fmt.Sprintf(format, args...), "")
}

func (d *diagnosis) addObstacles(id string, status Status, o gpudirect.Obstacles) {
	d.add(id, status, o.Found(), strings.Join(o.Fixes(), "; then "))
}

func (d *diagnosis) device(address string) pci.Device {
	return pci.Device{Tree: d.tree, Address: address}
}

func (d *diagnosis) port(ranked gpudirect.Port) *Port {
	return &d.Verbs.Ports[slices.IndexFunc(d.Verbs.Ports, func(p Port) bool { return p.Device == ranked.Device && p.Number == ranked.Number })]
}

// trial returns the result of a mode's trial with a GPU and a port, and whether that trial ran.
func (d *diagnosis) trial(g *GPU, p *Port, mode string) (fault *gpudirect.Fault, tried bool) {
	if p == nil {
		return nil, false
	}
	key := Trial{GPU: -1, Port: p.Name(), Mode: mode}
	if g != nil {
		key.GPU = g.Index
	}
	fault, tried = d.trials[key]
	return fault, tried
}

// bestPairing returns the port and the mode that a stream on g takes: the first of its choices that passed its trial. If none
// did, it returns the port that is easiest to fix.
func (d *diagnosis) bestPairing(g *GPU) pairing {
	ranking := d.rank(d.tree, g)
	for _, c := range ranking.Choices {
		if fault, tried := d.trial(g, d.port(c.Port), c.Mode); tried && fault == nil {
			return pairing{g, d.port(c.Port), c.Port.Distance, c.Mode}
		}
	}
	best := pairing{gpu: g}
	for i, p := range ranking.Ports {
		if r := (pairing{gpu: g, port: d.port(p), distance: p.Distance}); i == 0 || r.penalty() < best.penalty() {
			best = r
		}
	}
	return best
}

// penalty is lowest for a pairing that is zero-copy, then for one that works, then for one that is easier to fix.
func (r pairing) penalty() (n int) {
	unsupportedGPU, portDown := r.gpu != nil && gpudirect.GPUObstacles(r.gpu.Info) != nil, r.port == nil || r.port.State != "active"
	for i, flaw := range []bool{portDown, unsupportedGPU, r.mode == "", !r.zeroCopy()} {
		if flaw {
			n += 1 << i
		}
	}
	return n
}

// obstacles returns what prevents one direct mode on a pairing. It leaves out what prevents every mode.
func (d *diagnosis) obstacles(r pairing, mode string) (o gpudirect.Obstacles) {
	fault, tried := d.trial(r.gpu, r.port, mode)
	switch {
	case tried && fault == nil:
		return nil
	case mode == link.DMABuf:
		o = d.exportObstacles(r.gpu)
		if r.port != nil && r.port.DMABuf == "no" {
			o = append(o, d.host.ImportObstacles(r.port.Name())...)
		}
	case !tried:
		o = d.host.PeerMemObstacles()
	}
	if o == nil && tried {
		o = d.explain(r.gpu, r.port, mode, *fault)
		if mode == link.PeerMem && r.port.Emulated {
			o = append(o, d.host.PeerMemObstacles()...) // a real NIC would need it
		}
	}
	return o
}

func (d *diagnosis) explain(g *GPU, p *Port, mode string, fault gpudirect.Fault) gpudirect.Obstacles {
	memory := "the host"
	if g != nil {
		memory = gpudirect.GPUName(g.Info)
	}
	o := d.host.Explain(mode, p.Name(), memory, fault)
	if len(o.Fixes()) == 0 {
		o[0].Fix = "look for the driver's reason in the kernel's log (sudo dmesg | tail), and for a process that has filled the GPU's memory or is using the NIC"
	}
	return o
}

// severity returns the status of an obstacle. It is only a warning if another mode or port works.
func severity(hasAlternative bool) Status {
	if hasAlternative {
		return Warn
	}
	return Fail
}
