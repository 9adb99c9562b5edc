package doctor

import (
	"context"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/penstock-go/penstock/internal/base/version"
	"github.com/penstock-go/penstock/internal/host/sysfs"
	"github.com/penstock-go/penstock/internal/link/gpudirect"
	"github.com/penstock-go/penstock/internal/stream/control"
	"github.com/penstock-go/penstock/rdma"
)

// Gather collects a machine's facts, except NATS and Peer, and runs the trials. It changes nothing on the machine.
func Gather(ctx context.Context, tree *sysfs.Tree, choice Choice, ask Asker) *Facts {
	f := &Facts{Version: factsVersion, OS: runtime.GOOS, Choice: choice, XDP: tryXDP(), Clock: readClock(), Files: tree.Record()}
	f.Release, f.Host = version.String(), control.Self().Host
	var both sync.WaitGroup
	both.Go(func() {
		f.Verbs.Crash = errorText(ask(ctx, Question{Verbs: true}, func(a Answer) { f.Verbs = *a.Verbs }))
	})
	both.Go(func() {
		if !choice.Host {
			f.CUDA = gatherCUDA(ctx, ask)
		}
		f.gatherDecoders(ctx, ask)
	})
	both.Wait()

	var working []string // the ports that pass a trial with host memory
	for _, c := range f.rank(tree, nil).Choices {
		if f.runTrials(ctx, ask, -1, c.Port.Name(), []string{c.Mode}) != nil {
			working = append(working, c.Port.Name())
		}
	}
	for _, g := range f.CUDA.GPUs {
		if !choice.allowsGPU(g) || g.Error != "" {
			continue
		}
		// Go through the choices as a stream does, until one works. A port's modes are all tried together, for the report.
		passed := map[string][]string{}
		for _, c := range f.rank(tree, &g).Choices {
			port := c.Port.Name()
			if _, tried := passed[port]; !tried && slices.Contains(working, port) {
				passed[port] = f.runTrials(ctx, ask, g.Index, port, f.modes(&g))
			}
			if slices.Contains(passed[port], c.Mode) {
				break
			}
		}
	}
	// Run the checks once on the live tree, so that f.Files records exactly the files that they read.
	diagnose(f, tree)
	return f
}

func gatherCUDA(ctx context.Context, ask Asker) (c CUDA) {
	if err := ask(ctx, Question{CUDA: true}, func(a Answer) { c = *a.CUDA }); err != nil {
		return CUDA{Crash: err.Error()}
	}
	if c.GPUs == nil {
		return c
	}
	if err := ask(ctx, Question{NVML: new(c)}, func(a Answer) { c = *a.CUDA }); err != nil {
		c.NVMLError = "querying libnvidia-ml.so.1 failed: " + err.Error()
	}
	return c
}

func (f *Facts) gatherDecoders(ctx context.Context, ask Asker) {
	q, found := Question{Decoders: true}, Decoders{}
	for _, g := range f.CUDA.GPUs {
		if f.Choice.allowsGPU(g) && g.Error == "" {
			q.GPUs = append(q.GPUs, g.Index)
		}
	}
	err := ask(ctx, q, func(a Answer) { found = *a.Decoders })
	found.Crash, f.Decoders = errorText(err), &found
}

// runTrials runs a trial of each mode, and returns the modes that passed. A crash fails only the current trial.
func (f *Facts) runTrials(ctx context.Context, ask Asker, gpu int, port string, modes []string) (passed []string) {
	var pending []Trial
	for _, mode := range modes {
		pending = append(pending, Trial{GPU: gpu, Port: port, Mode: mode})
	}
	done := func(t Trial) {
		f.Trials, pending = append(f.Trials, t), pending[1:]
		if t.Fault == nil {
			passed = append(passed, t.Mode)
		}
	}
	for len(pending) > 0 && ctx.Err() == nil {
		err := ask(ctx, Question{Trials: pending, Choice: f.Choice}, func(a Answer) { done(*a.Trial) })
		if len(pending) > 0 {
			t := pending[0]
			t.Fault = &gpudirect.Fault{Text: "the trial did not finish: " + errorText(err)}
			done(t)
		}
	}
	return passed
}

func (c Choice) allowsGPU(g GPU) bool { return !c.Host && (c.GPU == nil || *c.GPU == g.Index) }

// rank returns the ranking that a stream on g would go through, given the user's choice.
func (f *Facts) rank(tree *sysfs.Tree, g *GPU) gpudirect.Ranking {
	var all []rdma.PortInfo
	for _, p := range f.Verbs.Ports {
		all = append(all, p.info())
	}
	ports := gpudirect.ReadPorts(tree, g.info(), all)
	for i, p := range f.Verbs.Ports {
		ports[i].PKeys = p.PKeys
	}
	ranking, _ := gpudirect.Rank(g.info(), ports, f.Choice.options()) // checkNICs reports an empty list
	return ranking
}

func (f *Facts) modes(g *GPU) []string { return gpudirect.Modes(g.info(), f.Choice.RDMAMode) }

// MeasureNATS describes a connection, with the median of a few round trips.
func MeasureNATS(nc *nats.Conn) NATS {
	times := make([]time.Duration, 9)
	for i := range times {
		var err error
		if times[i], err = nc.RTT(); err != nil {
			return NATS{Error: "NATS accepted the connection, but did not answer a ping: " + err.Error() + ": look at the server's log"}
		}
	}
	slices.Sort(times)
	return NATS{Server: nc.ConnectedAddr(), Version: nc.ConnectedServerVersion(), RoundTrip: times[len(times)/2]}
}
