//go:build cgo

package verbs

import (
	"bytes"
	"net"
	"net/netip"
	"slices"
	"sync"
)

// markForeign sets Foreign in an Ethernet port's table. Linux keeps one table for all network namespaces, and an interface's
// name or index says nothing about its namespace: every container may have a "net1". So this goes by the addresses.
// If it cannot read them, it marks nothing.
func markForeign(gids []GID) {
	assigned, err := net.InterfaceAddrs()
	if err != nil {
		return
	}
	interfaces := sync.OnceValue(func() []net.Interface {
		all, _ := net.Interfaces()
		return all
	})
	for i, g := range gids {
		gids[i].Foreign = !isAssigned(g, assigned) && !isDefault(g, interfaces)
	}
}

func isAssigned(g GID, assigned []net.Addr) bool {
	return slices.ContainsFunc(assigned, func(a net.Addr) bool {
		prefix, ok := a.(*net.IPNet)
		return ok && prefix.IP.Equal(g.Raw[:])
	})
}

// isDefault reports whether g is the link-local GID that Linux makes from an interface's MAC address. It exists even if the
// interface has no such IP address.
func isDefault(g GID, interfaces func() []net.Interface) bool {
	return netip.AddrFrom16(g.Raw).IsLinkLocalUnicast() && slices.ContainsFunc(interfaces(), func(i net.Interface) bool {
		return i.Name == g.Netdev && bytes.HasSuffix(i.HardwareAddr, g.Raw[13:])
	})
}
