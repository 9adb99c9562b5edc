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
	"github.com/penstock-go/penstock/rdma"
)

// maxRoutes bounds the tries before tcp gets its turn. One that leads nowhere takes about two seconds.
const maxRoutes = 8

// localPorts returns the ports that the options allow, nearest to the memory first, emulated ones last.
func localPorts(memory gpu.Memory, o link.Options) ([]offeredPort, error) {
	if c := o.TrafficClass; c != nil && (*c < 0 || *c > 255) {
		return nil, fmt.Errorf("the traffic class %d is not from 0 to 255", *c)
	}
	all, err := rdma.Ports()
	if err != nil {
		return nil, err
	}
	var ports []offeredPort
	var names []string
	var failures failures
	for _, info := range all {
		names = append(names, info.Name())
		if o.Device != "" && o.Device != info.Device && o.Device != info.Name() {
			continue
		}
		p := offeredPort{Name: info.Name(), GIDs: info.GIDs[:min(len(info.GIDs), maxOfferedGIDs)], Emulated: info.Emulated}
		err := info.Usable()
		if err == nil && o.GIDIndex != nil {
			p.GIDs = make([]rdma.GID, 1)
			p.GIDs[0], err = info.GID(*o.GIDIndex)
		}
		if err != nil {
			failures = append(failures, err)
			continue
		}
		if d := memory.Device(); d != nil {
			p.Distance = pciDistance(d.Info().PCIAddress, info.PCIAddress)
		}
		ports = append(ports, p)
	}
	switch {
	case len(ports) > 0:
		slices.SortStableFunc(ports, func(a, b offeredPort) int { return cmp.Compare(a.cost(), b.cost()) })
		return ports[:min(len(ports), maxOfferedPorts)], nil
	case len(failures) > 0:
		return nil, failures
	}
	return nil, fmt.Errorf("there is no RDMA port %q; this machine has %s", o.Device, strings.Join(names, ", "))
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

// routes returns what to try, in order. Each local port, nearest first, uses its best kind of
// address that the producer has too: to the producer's nearest port, which a router may reach, then
// to the port likeliest to be on its subnet. The last resort is the next kind, usually link-local.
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
		return nil, fmt.Errorf("no RDMA address here (%s) is of the same kind as one of the producer's (%s)", addresses(local), addresses(remote))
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

// failures is several reasons on one line.
type failures []error

func (f failures) Error() string   { return strings.ReplaceAll(errors.Join(f...).Error(), "\n", "; ") }
func (f failures) Unwrap() []error { return f }
