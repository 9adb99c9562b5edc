package doctor

import (
	"fmt"
	"slices"
	"strings"

	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/stages"
)

// noLink is the name of the link when no link reaches the peer.
const noLink = "none"

// checkPeer reports the test with a peer, and replaces the predicted best path with the measured one.
func (d *diagnosis) checkPeer() {
	p := d.Peer
	if p == nil {
		return
	}
	d.section, d.peer, d.Streams = "Test with the peer", p.Host, streamsOf(p.Steps)
	if p.Error != "" {
		d.add("peer", Fail, p.Error, "on the other host, run penstock doctor --serve "+p.Name+" with the same --nats")
		return
	}
	d.measured = true
	if p.SameHost {
		d.add("peer", Warn, p.Host+" is this host, so the network was not tested", "run --serve on another host")
	}
	// A link counts only if it works in both directions, and the worse direction gives the verdict.
	paths := map[string][]stages.Path{}
	var failure, change string
	for _, step := range p.Steps {
		id := "peer." + step.Link + "." + step.Step
		switch {
		case step.Error != "" && slices.ContainsFunc(paths[link.RDMA], func(p stages.Path) bool { return p.Producer == step.Mode && p.Consumer == step.Mode }):
			d.add("peer.rdma."+step.Mode+"."+step.Step, Fail, "the mode that streams take worked once, and then failed: "+step.reason(), peerFix(step, p.Host))
		case step.Mode != "": // streams would not choose it, so it is only in the table
		case step.Error != "" && step.Link == link.TCP && failure == "":
			d.add(id, Warn, "if rdma fails, streams cannot fall back: "+step.reason(), peerFix(step, p.Host))
		case step.Error != "":
			detail, fix := step.reason(), peerFix(step, p.Host)
			d.add(id, Fail, detail, fix)
			if failure == "" {
				failure, change = "no "+step.Link+": "+detail, fix
			}
		case step.Step == stepEcho:
			d.ok(id, "a 4 KiB frame takes %s one way (p99 %s), measured as half the round trip over %d trips", shortDuration(step.P50), shortDuration(step.P99), step.Frames)
		default:
			paths[step.Link] = append(paths[step.Link], step.Path)
			text := fmt.Sprintf("%s: %s over %d frames, every byte verified; %v", d.way(step.Step), decimalRate(step.bytesPerSecond()), step.Frames, step.Path)
			switch {
			case step.Link == link.TCP || step.Path.ZeroCopy:
				d.ok(id, "%s", text)
			case len(d.Plans) > 0:
				d.add(id, Warn, text, "make the changes at the top of this report, and those that penstock doctor lists on "+p.Host)
			default:
				change = "make the changes that penstock doctor lists on " + p.Host + "; if it lists none, see the reason at the top of this report"
				d.add(id, Warn, text, change)
			}
		}
	}
	d.checkStaging()
	best := paths[link.RDMA]
	if len(best) < 2 {
		best = paths[link.TCP]
	}
	if len(best) < 2 {
		d.BestPath = stages.Path{Link: noLink, Why: failure}
	} else {
		d.BestPath = best[max(0, slices.IndexFunc(best, func(p stages.Path) bool { return !p.ZeroCopy }))]
	}
	if d.BestPath.Link == link.TCP {
		d.BestPath.Why = failure
	}
	if len(d.Plans) == 0 && !d.BestPath.ZeroCopy && change != "" {
		d.Plans = []Plan{{Changes: []string{change}}}
	}
}

// reason is the step's error, without the words that every such error has.
func (s StepResult) reason() string {
	return strings.NewReplacer(stages.ErrNoPath.Error()+": ", "", "no "+s.Link+": ", "").Replace(s.Error)
}

func peerFix(step StepResult, host string) string {
	has := func(text string) bool { return strings.Contains(step.Error, text) }
	switch {
	case step.Link == link.TCP:
		return "let each host open TCP connections to the other; give --listen an address that the other can reach, and a port that the firewall allows"
	case has("same kind"):
		return "leave out --gid-index on both hosts, and give both NICs addresses of the same IP version"
	case has("did not answer"):
		return "make each NIC's address reachable from the other (try ping), let UDP port 4791 through, and leave out --gid-index on both hosts"
	case has("MTU"):
		return "set the same MTU on both NICs, and on the switches between them"
	}
	return "make the changes that penstock doctor lists, here and on " + host
}

func decimalRate(bytesPerSecond float64) string {
	if bytesPerSecond >= 999.5e6 {
		return fmt.Sprintf("%.3g GB/s", bytesPerSecond/1e9)
	}
	return fmt.Sprintf("%.3g MB/s", bytesPerSecond/1e6)
}
