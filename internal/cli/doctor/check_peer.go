package doctor

import (
	"fmt"
	"slices"
	"strings"

	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/stages"
)

// noLink is the link of a path to a peer that none reaches.
const noLink = "none"

// checkPeer reports a test across the wire, and puts what it measured in the place of what was foreseen.
func (e *exam) checkPeer() {
	p := e.Peer
	if p == nil {
		return
	}
	e.section = "Across the wire"
	if p.Error != "" {
		e.add("peer", Fail, p.Error, "on the other host, run penstock doctor --serve "+p.Name+" with the same --nats")
		return
	}
	if e.peer = p.Host; p.SameHost {
		e.add("peer", Warn, p.Host+" is this very host, so no wire was tested", "run --serve on another host")
	}
	// A link counts if it works both ways, and is only as good as its worse direction.
	paths := map[string][]stages.Path{}
	var failure, change string
	for _, leg := range p.Legs {
		id := "peer." + leg.Link + "." + leg.Step
		way := map[string]string{stepSend: "to ", stepReceive: "from "}[leg.Step] + p.Host
		switch {
		case leg.Error != "":
			detail := strings.NewReplacer(stages.ErrNoPath.Error()+": ", "", "no "+leg.Link+": ", "").Replace(leg.Error)
			fix := peerFix(leg, p.Host)
			if e.add(id, Fail, detail, fix); failure == "" {
				failure, change = "no "+leg.Link+": "+detail, fix
			}
		case leg.Step == stepEcho:
			e.ok(id, "one way, a frame of 4 KiB takes %s (p99 %s): half the round trip, over %d trips", brief(leg.P50), brief(leg.P99), leg.Frames)
		default:
			paths[leg.Link] = append(paths[leg.Link], leg.Path)
			rate := float64(leg.Bytes) * (1 - 1/float64(max(leg.Frames, 1))) / max(leg.Seconds, 1e-9) // the time starts at the first frame
			text := fmt.Sprintf("%s: %s over %d frames, every byte verified; %v", way, decimalRate(rate), leg.Frames, leg.Path)
			switch {
			case leg.Link == link.TCP || leg.Path.ZeroCopy:
				e.ok(id, "%s", text)
			case len(e.Plans) > 0:
				e.add(id, Warn, text, "make the changes at the top, and those that penstock doctor lists on "+p.Host)
			default:
				change = "make the changes that penstock doctor lists on " + p.Host + "; if it lists none, follow the reason at the top"
				e.add(id, Warn, text, change)
			}
		}
	}
	best := paths[link.RDMA]
	if len(best) < 2 {
		best = paths[link.TCP]
	}
	if len(best) < 2 {
		e.BestPath = stages.Path{Link: noLink, Why: failure}
	} else if e.BestPath = best[max(0, slices.IndexFunc(best, func(p stages.Path) bool { return !p.ZeroCopy }))]; e.BestPath.Link == link.TCP {
		e.BestPath.Why = failure
	}
	if len(e.Plans) == 0 && !e.BestPath.ZeroCopy && change != "" {
		e.Plans = []Plan{{Changes: []string{change}}}
	}
}

func peerFix(leg Leg, host string) string {
	has := func(text string) bool { return strings.Contains(leg.Error, text) }
	switch {
	case leg.Link == link.TCP:
		return "let each host open TCP connections to the other; give --listen an address that the other can reach, and a port that the firewall allows"
	case has("same kind"):
		return "leave out --gid-index on both hosts, and give both NICs addresses of one IP version"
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
