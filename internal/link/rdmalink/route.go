package rdmalink

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/host/pci"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/gpudirect"
	"github.com/penstock-go/penstock/rdma"
)

// maxRoutes limits how many routes are tried before falling back to tcp. An unreachable route takes about two seconds to fail.
const maxRoutes = 8

// localPorts returns the usable ports that the options allow, best first.
func localPorts(memory gpu.Memory, o link.Options) (ports []offeredPort, err error) {
	all, err := rdma.Ports()
	if err != nil {
		return nil, err
	}
	var info *gpu.Info
	if device := memory.Device(); device != nil { // a pinned ring has a GPU too, and prefers a NIC near it
		info = new(device.Info())
	}
	ranked, err := gpudirect.RankPorts(system(), info, all, o.Device, o.GIDIndex)
	if err != nil {
		return nil, err
	}
	var unusable errorList
	for _, p := range ranked {
		if p.Unusable != nil {
			unusable = append(unusable, p.Unusable)
		} else {
			ports = append(ports, offeredPort{p.Name(), p.GIDs[:min(len(p.GIDs), maxOfferedGIDs)], p.Distance, p.Emulated})
		}
	}
	if ports == nil {
		return nil, unusable
	}
	return ports[:min(len(ports), maxOfferedPorts)], nil
}

func (p offeredPort) cost() int { return p.Distance.Cost(p.Emulated) }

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

func (r route) commonBits() int { return r.localGID.CommonBits(r.remoteGID) }

// routes returns the routes to try, in order. Each local port, best first, uses its best kind of GID that the producer also
// has. It tries the port nearest to the producer's GPU, which may be behind a router, and then the port most likely to be on
// its own subnet. The last resort is the next kind of GID, usually link-local.
func routes(local, remote []offeredPort) ([]route, error) {
	var found, lastResort []route
	for _, l := range local {
		var best, other []route
		for _, lg := range l.GIDs {
			for _, r := range remote {
				for _, rg := range r.GIDs {
					switch {
					case !lg.Matches(rg):
					case len(best) == 0 || lg.Matches(best[0].localGID):
						best = append(best, route{l, r, lg, rg})
					default:
						other = append(other, route{l, r, lg, rg})
					}
				}
			}
		}
		if len(best) == 0 {
			continue
		}
		nearest := slices.MinFunc(best, func(a, b route) int {
			return cmp.Or(cmp.Compare(a.remote.cost(), b.remote.cost()), cmp.Compare(b.commonBits(), a.commonBits()))
		})
		found = append(found, nearest)
		likeliest := slices.MaxFunc(best, func(a, b route) int { return cmp.Compare(a.commonBits(), b.commonBits()) })
		if likeliest.commonBits() > nearest.commonBits() {
			found = append(found, likeliest)
		}
		if len(lastResort) == 0 && len(other) > 0 {
			lastResort = other[:1]
		}
	}
	if len(found) == 0 {
		return nil, fmt.Errorf("this host's RDMA addresses (%s) and the producer's (%s) include no two of the same kind", addresses(local), addresses(remote))
	}
	found = append(found, lastResort...)
	return found[:min(len(found), maxRoutes)], nil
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

// An errorList is like errors.Join, but prints on one line.
type errorList []error

func (f errorList) Error() string   { return strings.ReplaceAll(errors.Join(f...).Error(), "\n", "; ") }
func (f errorList) Unwrap() []error { return f }
