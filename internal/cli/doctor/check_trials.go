package doctor

import (
	"fmt"

	"github.com/penstock-go/penstock/internal/base/size"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/gpudirect"
	"github.com/penstock-go/penstock/internal/link/rdmalink"
)

func (d *diagnosis) checkTrials() {
	for _, r := range append([]pairing{{}}, d.pairings...) { // host memory first
		for _, r.port = range d.ports {
			for _, mode := range d.modes(r.gpu) {
				d.checkTrial(r, mode)
			}
		}
	}
	if len(d.Trials) == 0 {
		d.add("try", Unknown, "no write was tried, because no RDMA port is ready", "fix the failures in the NIC section, and run penstock doctor again")
	}
}

// checkTrial reports one trial. r.mode is the best mode that the GPU has on any port.
func (d *diagnosis) checkTrial(r pairing, mode string) {
	fault, tried := d.trial(r.gpu, r.port, mode)
	if !tried {
		return
	}
	id, memory := "try."+r.port.Name()+"."+mode, "host memory"
	if r.gpu != nil {
		id, memory = fmt.Sprintf("try.gpu%d.%s.%s", r.gpu.Index, r.port.Name(), mode), "the GPU's memory"
		if mode == link.Staged {
			memory = "pinned host memory"
		}
	}
	if fault == nil {
		d.ok(id, "connected as a stream does, wrote %[2]s into and out of %[1]s by loopback, and every byte matched", memory, size.String(rdmalink.TrialBytes))
		return
	}
	o := d.explain(r.gpu, r.port, mode, *fault)
	switch {
	case mode == link.Host:
		d.portObstacles[r.port.Name()] = o
		d.addObstacles(id, d.portSeverity(), o)
	case r.mode == link.DMABuf && fault.Cause == gpudirect.BadAddress && d.host.PeerMem == "":
		d.ok(id, "peermem is unavailable because no peer-memory module is loaded; dmabuf works, so no module is needed")
	default:
		d.addObstacles(id, severity(r.zeroCopy()), o)
	}
}
