package doctor

import (
	"context"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/penstock-go/penstock/internal/host/sysfs"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/gpudirect"
	"github.com/penstock-go/penstock/rdma"
)

// maxPortsTried bounds the ports that one GPU is tried with.
const maxPortsTried = 4

// Gather reads a machine's facts, all but NATS and Peer, and runs the trials. It changes nothing.
func Gather(ctx context.Context, tree *sysfs.Tree, choice Choice, ask Asker) *Facts {
	f := &Facts{Version: factsVersion, OS: runtime.GOOS, Choice: choice, XDP: tryXDP(), Clock: readClock(), Files: tree.Record()}
	var both sync.WaitGroup
	both.Go(func() {
		f.Verbs.Crash = errorText(ask(ctx, Question{Verbs: true}, func(a Answer) { f.Verbs = *a.Verbs }))
	})
	if !choice.Host {
		both.Go(func() { f.CUDA = gatherCUDA(ctx, ask) })
	}
	both.Wait()

	var working []rdma.PortInfo
	for _, p := range f.Verbs.Ports {
		if choice.allowsPort(p) && choice.addressable(p) && f.try(ctx, ask, -1, p.Name(), link.Host) != "" {
			working = append(working, p.info())
		}
	}
	for _, g := range f.CUDA.GPUs {
		if !choice.allowsGPU(g) || g.Error != "" {
			continue
		}
		modes := []string{link.Staged}
		if gpudirect.GPUObstacles(g.Info) == nil {
			if modes = []string{link.PeerMem, link.Staged}; g.DMABuf {
				modes = slices.Insert(modes, 0, link.DMABuf)
			}
		}
		for _, p := range gpudirect.Nearest(tree, g.PCIAddress, working)[:min(len(working), maxPortsTried)] {
			if best := f.try(ctx, ask, g.Index, p.Name(), modes...); best == modes[0] || slices.Contains(gpudirect.Modes, best) {
				break
			}
		}
	}
	// The rules read what they need, and so the record comes to hold just that.
	diagnose(f, tree)
	return f
}

func gatherCUDA(ctx context.Context, ask Asker) (c CUDA) {
	if err := ask(ctx, Question{CUDA: true}, func(a Answer) { c = *a.CUDA }); err != nil {
		return CUDA{Crash: err.Error()}
	}
	var uuids []string
	for _, g := range c.GPUs {
		uuids = append(uuids, g.UUID)
	}
	if uuids == nil {
		return c
	}
	if err := ask(ctx, Question{NVML: uuids}, func(a Answer) {
		c.Driver, c.NVMLError = a.CUDA.Driver, a.CUDA.NVMLError
		for i, g := range a.CUDA.GPUs {
			c.GPUs[i].Managed = g.Managed
		}
	}); err != nil {
		c.NVMLError = "libnvidia-ml.so.1 was asked, and " + err.Error()
	}
	return c
}

// try runs a trial of each mode, and returns the first that passed, or "".
func (f *Facts) try(ctx context.Context, ask Asker, gpu int, port string, modes ...string) (best string) {
	var left []Trial
	for _, mode := range modes {
		left = append(left, Trial{GPU: gpu, Port: port, Mode: mode})
	}
	done := func(t Trial) {
		f.Trials, left = append(f.Trials, t), left[1:]
		if t.Fault == nil && best == "" {
			best = t.Mode
		}
	}
	for len(left) > 0 && ctx.Err() == nil {
		err := ask(ctx, Question{Trials: left, GID: f.Choice.GIDIndex}, func(a Answer) { done(*a.Trial) })
		if len(left) > 0 {
			t := left[0]
			t.Fault = &gpudirect.Fault{Text: "the trial did not finish: " + errorText(err)}
			done(t)
		}
	}
	return best
}

func (c Choice) allowsGPU(g GPU) bool { return !c.Host && (c.GPU == nil || *c.GPU == g.Index) }

func (c Choice) allowsPort(p Port) bool {
	return c.Device == "" || c.Device == p.Device || c.Device == p.Name()
}

func (c Choice) addressable(p Port) bool {
	err := p.info().Usable()
	if err == nil && c.GIDIndex != nil {
		_, err = p.info().GID(*c.GIDIndex)
	}
	return err == nil
}

// MeasureNATS describes a connection, with the median of a few round trips.
func MeasureNATS(nc *nats.Conn) NATS {
	times := make([]time.Duration, 9)
	for i := range times {
		var err error
		if times[i], err = nc.RTT(); err != nil {
			return NATS{Error: "NATS took the connection, but did not answer a ping: " + err.Error() + ": look at the server's log"}
		}
	}
	slices.Sort(times)
	return NATS{Server: nc.ConnectedAddr(), Version: nc.ConnectedServerVersion(), RoundTrip: times[len(times)/2]}
}
