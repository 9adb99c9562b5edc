package rdmalink

import (
	"cmp"
	"errors"
	"slices"

	"github.com/penstock-go/penstock/internal/link"
)

// This file chooses among the routes that route.go has ranked: by their load, and by what the stream knows from its earlier
// connections.

var errNoBetterRoute = errors.New("no route is better than the one in use")

// choose returns the least loaded of the best routes that are left, and claims its local port. It returns false if a trial has
// come down to the route that the stream already has.
func (d *dialer) choose(left []route) (chosen route, ok bool) {
	open, weight := d.options.Rejoin.Open, d.offer.Load
	if !d.options.Rejoin.Trial && len(d.dead) == 0 {
		left = awayFrom(d.options.Rejoin.Broken, left)
	}
	best := left[0]
	equal := onOneNetwork(slices.DeleteFunc(slices.Clone(left), func(r route) bool {
		return r.local.rank() != best.local.rank() || r.remote.rank() != best.remote.rank() || !r.localGID.Matches(best.localGID)
	}))
	if !d.options.Rejoin.Trial {
		equal = d.skipDead(equal)
	}
	place := func(r route) int {
		return slices.IndexFunc(d.remote, func(p offeredPort) bool { return p.Name == r.remote.Name })
	}
	d.unclaim()
	d.unclaim = receiving.claim(weight, func(loads map[string]int64) string {
		// This end's loads count twice, because they are exact, and the producer's may be out of date. The stream's own load goes
		// with it, and so does not count.
		total := func(r route) int64 {
			return 2*(loads[r.local.Name]-weight*count(r.local.Name == open.ConsumerNIC)) + r.remote.Load - weight*count(r.remote.Name == open.ProducerNIC)
		}
		chosen = slices.MinFunc(equal, func(a, b route) int {
			return cmp.Or(
				cmp.Compare(total(a), total(b)),
				cmp.Compare(b.shares(open), a.shares(open)),
				cmp.Compare(loads[a.local.Name], loads[b.local.Name]),
				cmp.Compare(place(a), place(b)), // the producer expects the first: see listener.Reserve
				cmp.Compare(b.commonBits(), a.commonBits()),
			)
		})
		return chosen.local.Name
	})
	return chosen, !d.options.Rejoin.Trial || chosen.shares(open) < 2
}

// skipDead leaves out the routes that other streams have found dead, unless that is all of them. Such a route has no load, so
// every new stream would otherwise try it first. Trials still do, and so find out when it works again.
func (d *dialer) skipDead(routes []route) []route {
	alive := slices.DeleteFunc(slices.Clone(routes), func(r route) bool { return d.options.Rejoin.Dead.Has(r.id()) })
	if len(alive) == 0 {
		return routes
	}
	d.skipped = d.skipped || len(alive) < len(routes)
	return alive
}

// shareDead tells other streams what a dial has found. Only one that has succeeded knows that the producer was answering.
func (d *dialer) shareDead(working route) {
	for _, id := range d.dead {
		d.options.Rejoin.Dead.Set(id, true)
	}
	d.options.Rejoin.Dead.Set(working.id(), false)
}

// shares returns how many of its two ports a route has in common with a path.
func (r route) shares(p link.Path) int64 {
	return count(r.local.Name == p.ConsumerNIC) + count(r.remote.Name == p.ProducerNIC)
}

func count(b bool) int64 {
	if b {
		return 1
	}
	return 0
}

// awayFrom leaves out the routes that may have failed with a path that broke, unless no other is likely to work. Both of its
// ports can still be active, as when a switch between them has failed, and finding that out again would take seconds.
func awayFrom(broken link.Path, routes []route) []route {
	if !slices.ContainsFunc(routes, func(r route) bool { return r.shares(broken) == 2 }) {
		return routes
	}
	likely := onOneNetwork(slices.DeleteFunc(slices.Clone(routes), func(r route) bool { return !r.localGID.Matches(routes[0].localGID) }))
	least := slices.MinFunc(likely, func(a, b route) int { return cmp.Compare(a.shares(broken), b.shares(broken)) }).shares(broken)
	if least == 2 {
		return routes
	}
	return slices.DeleteFunc(likely, func(r route) bool { return r.shares(broken) > least })
}

// onOneNetwork returns the routes whose two addresses are as much alike as any that either of their ports has. Sites often give
// each NIC of a host a subnet of its own, with no router between those, and load is no reason to try crossing them.
func onOneNetwork(routes []route) []route {
	local, remote := map[string]int{}, map[string]int{}
	for _, r := range routes {
		local[r.local.Name], remote[r.remote.Name] = max(local[r.local.Name], r.commonNetwork()), max(remote[r.remote.Name], r.commonNetwork())
	}
	return slices.DeleteFunc(routes, func(r route) bool { return r.commonNetwork() < max(local[r.local.Name], remote[r.remote.Name]) })
}

// commonNetwork returns how many leading bytes the addresses share, within the usual prefix of a subnet: /24 or /64.
func (r route) commonNetwork() int {
	if r.localGID.Addr.Is4() {
		return min(r.commonBits(), 24) / 8
	}
	return min(r.commonBits(), 64) / 8
}

// skipFailedModes keeps a trial from taking the ports in use for better than they are. The modes that rank above those of the
// open connection failed when that was made.
func (d *dialer) skipFailedModes() {
	if open := d.options.Rejoin.Open; d.options.Rejoin.Trial && open.Link == link.RDMA {
		for _, mode := range modes[:slices.Index(modes, open.Consumer)] {
			d.local = ruleOut(d.local, open.ConsumerNIC, mode)
		}
		for _, mode := range modes[:slices.Index(modes, open.Producer)] {
			d.remote = ruleOut(d.remote, open.ProducerNIC, mode)
		}
	}
}

// modesInUse returns, in a trial, the best mode that is left on each of the open connection's ports.
func (d *dialer) modesInUse() [2]string {
	best := func(name string, ports []offeredPort) string {
		if i := slices.IndexFunc(ports, func(p offeredPort) bool { return p.Name == name }); i >= 0 && d.options.Rejoin.Trial {
			return ports[i].mode()
		}
		return ""
	}
	open := d.options.Rejoin.Open
	return [2]string{best(open.ProducerNIC, d.remote), best(open.ConsumerNIC, d.local)}
}

// lacksPorts reports whether a port is down at either end, or has gone since the stream used it. Call it before any is ruled out.
func (d *dialer) lacksPorts() bool {
	gone := func(name string, ports []offeredPort) bool {
		return name != "" && !slices.ContainsFunc(ports, func(p offeredPort) bool { return p.Name == name })
	}
	broken := d.options.Rejoin.Broken
	return d.selector.Unusable != nil || d.offer.Unusable != "" || gone(broken.ConsumerNIC, d.local) || gone(broken.ProducerNIC, d.remote)
}

// isDetour reports whether a better route than the one that has just worked may come back.
func (d *dialer) isDetour(r route) bool {
	rejoin := d.options.Rejoin
	return d.portsDown || d.skipped || len(d.dead) > 0 || !rejoin.Trial && rejoin.Broken.Link == link.RDMA && r.shares(rejoin.Broken) < 2
}

// failure marks the dial's error as an outage, if a port or a route may come back.
func (d *dialer) failure(err error) error {
	if d.portsDown || len(d.dead) > 0 {
		return link.Outage{Err: err}
	}
	return err
}
