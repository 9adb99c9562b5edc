package rdmalink

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/penstock-go/penstock/internal/host/pci"
	"github.com/penstock-go/penstock/internal/link/gpudirect"
	"github.com/penstock-go/penstock/rdma"
)

// portsOf groups choices by their ports, best first.
func portsOf(choices []gpudirect.Choice) (ports []offeredPort) {
	for _, c := range choices {
		p := c.Port
		i := slices.IndexFunc(ports, func(o offeredPort) bool { return o.Name == p.Name() })
		if i < 0 {
			i = len(ports)
			ports = append(ports, offeredPort{Name: p.Name(), GIDs: p.GIDs[:min(len(p.GIDs), maxOfferedGIDs)], Distance: p.Distance, Emulated: p.Emulated})
		}
		ports[i].Modes = append(ports[i].Modes, offeredMode{c.Mode, c.Rank})
	}
	return ports[:min(len(ports), maxOfferedPorts)]
}

// ruleOut removes a mode of a port, or all of its modes if mode is empty. The ports that still have a mode are returned best first.
func ruleOut(ports []offeredPort, port, mode string) []offeredPort {
	for i, p := range ports {
		if p.Name == port {
			ports[i].Modes = slices.DeleteFunc(slices.Clone(p.Modes), func(m offeredMode) bool { return mode == "" || m.Mode == mode })
		}
	}
	ports = slices.DeleteFunc(ports, func(p offeredPort) bool { return len(p.Modes) == 0 })
	slices.SortStableFunc(ports, func(a, b offeredPort) int { return cmp.Compare(a.rank(), b.rank()) })
	return ports
}

// mode is the mode to try next on the port.
func (p offeredPort) mode() string { return p.Modes[0].Mode }

// rank is that of the port's next mode. One end's ports of the same rank are equally good.
func (p offeredPort) rank() int { return p.Modes[0].Rank }

func (p offeredPort) String() string {
	switch {
	case p.Emulated:
		return p.Name + " (Soft-RoCE, emulated by the CPU)"
	case p.Distance != pci.Unknown:
		return fmt.Sprintf("%s (%v to the GPU)", p.Name, p.Distance)
	}
	return p.Name
}

// A route is a pair of addresses that might reach each other.
type route struct {
	local, remote       offeredPort
	localGID, remoteGID rdma.GID
}

func (r route) String() string {
	return fmt.Sprintf("%s at %s to %s at %s", r.remote.Name, r.remoteGID.Addr, r.local.Name, r.localGID.Addr)
}

// id is the same for a route in any mode.
func (r route) id() string { return r.String() + " by " + string(r.localGID.Type) }

func (r route) commonBits() int { return r.localGID.CommonBits(r.remoteGID) }

func (r route) handicap() int {
	return gpudirect.Handicap(r.local.Emulated, r.local.mode()) + gpudirect.Handicap(r.remote.Emulated, r.remote.mode())
}

// routes returns the routes to try, in order. Each local port, best first, uses its best kind of GID that the producer also
// has. It tries the producer's best port, which may be behind a router, and then the port most likely to be on its own subnet.
// The long shots come after all of those: the producer's other addresses, and the next kind of GID, usually link-local.
// Within each of the two groups, the routes that copy least come first.
func routes(local, remote []offeredPort) []route {
	var likely, longShots, nextKind []route
	for _, l := range local {
		var best []route
		for _, lg := range l.GIDs {
			for _, r := range remote {
				for _, rg := range r.GIDs {
					switch {
					case !lg.Matches(rg):
					case len(best) == 0 || lg.Matches(best[0].localGID):
						best = append(best, route{l, r, lg, rg})
					case nextKind == nil:
						nextKind = []route{{l, r, lg, rg}}
					}
				}
			}
		}
		slices.SortStableFunc(best, func(a, b route) int {
			return cmp.Or(cmp.Compare(a.remote.rank(), b.remote.rank()), cmp.Compare(b.commonBits(), a.commonBits()))
		})
		mostBits := -1
		for _, r := range best {
			mostBits = max(mostBits, r.commonBits())
		}
		likeliest := slices.IndexFunc(best, func(r route) bool { return r.commonBits() == mostBits })
		for i, r := range best {
			if i == 0 || i == likeliest {
				likely = append(likely, r)
			} else if len(longShots) < maxRoutes*maxOfferedPorts {
				longShots = append(longShots, r)
			}
		}
	}
	byHandicap := func(a, b route) int { return cmp.Compare(a.handicap(), b.handicap()) }
	slices.SortStableFunc(likely, byHandicap)
	slices.SortStableFunc(longShots, byHandicap)
	return slices.Concat(likely, longShots, nextKind)
}

// addresses lists the best address of each port.
func addresses(ports []offeredPort) string {
	var texts []string
	for _, p := range ports {
		if len(p.GIDs) > 0 {
			texts = append(texts, fmt.Sprintf("%s: %s, %s", p.Name, p.GIDs[0].Type, p.GIDs[0].Addr))
		}
	}
	return strings.Join(texts, "; ")
}
