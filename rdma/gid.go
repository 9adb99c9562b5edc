package rdma

import (
	"cmp"
	"fmt"
	"math/bits"
	"net/netip"
	"slices"
	"strings"

	"github.com/penstock-go/penstock/internal/driver/verbs"
)

// A GIDType is the protocol that a GID uses. Both ends of a connection must use the same type.
type GIDType string

// The types of a GID.
const (
	InfiniBand GIDType = "InfiniBand"
	RoCEv1     GIDType = "RoCE v1" // carried in plain Ethernet frames
	RoCEv2     GIDType = "RoCE v2" // carried in UDP, port 4791
)

// A GID is one address of a port. Its Index can change when the network interface does, so do not store the index.
type GID struct {
	Addr   netip.Addr `json:"addr"` // an IPv4 address if the GID is IPv4-mapped
	Type   GIDType    `json:"type"`
	Index  int        `json:"-"` // in the port's GID table
	Netdev string     `json:"-"` // the network interface, on Ethernet
}

// String returns, for example, "GID 3 (RoCE v2, 10.0.0.5)".
func (g GID) String() string { return fmt.Sprintf("GID %d (%s, %s)", g.Index, g.Type, g.Addr) }

// Why describes how far this kind of address can reach, which decides its rank in [PortInfo.GIDs].
func (g GID) Why() string {
	_, why := g.rank()
	return why
}

func (g GID) rank() (int, string) {
	switch {
	case g.Type == InfiniBand:
		return 0, "InfiniBand, addressed by LID within its subnet"
	case g.Type != RoCEv2 && g.Addr.IsLinkLocalUnicast():
		return 5, "RoCE v1 with a link-local address, which stays on its Ethernet segment"
	case g.Type != RoCEv2:
		return 4, "RoCE v1, which stays on its Ethernet segment"
	case g.Addr.IsLinkLocalUnicast():
		return 3, "RoCE v2 with a link-local address, which no router forwards"
	case g.Addr.Is4():
		return 1, "RoCE v2 over IPv4, which can be routed"
	}
	return 2, "RoCE v2 over IPv6, which can be routed"
}

// Matches reports whether the two GIDs can be connected: they have the same type, IP version and scope. It does not test
// whether the network carries packets between them.
func (g GID) Matches(peer GID) bool {
	return g.Type == peer.Type && g.Addr.IsValid() && peer.Addr.IsValid() && (g.Type != RoCEv2 ||
		g.Addr.Is4() == peer.Addr.Is4() && g.Addr.IsLinkLocalUnicast() == peer.Addr.IsLinkLocalUnicast())
}

var gidTypes = map[verbs.GIDType]GIDType{verbs.GIDInfiniBand: InfiniBand, verbs.GIDRoCEv1: RoCEv1, verbs.GIDRoCEv2: RoCEv2}

// usableGIDs returns the entries that this process should use, best first. Containers that share a port through macvlan or
// ipvlan share its table too. Their addresses come and go, so they are returned only if this namespace has none.
func usableGIDs(table []verbs.GID) (gids []GID, foreign bool) {
	var others []GID
	for _, entry := range table {
		g := GID{Addr: netip.AddrFrom16(entry.Raw).Unmap(), Type: gidTypes[entry.Type], Index: entry.Index, Netdev: entry.Netdev}
		switch {
		case g.Type == "", g.Addr.IsUnspecified():
		case g.Index > 255: // a queue pair's address has only one byte for the index
		case g.Type != InfiniBand && g.Netdev == "": // the kernel hides it from this namespace, and would refuse it
		case entry.Foreign:
			others = append(others, g)
		default:
			gids = append(gids, g)
		}
	}
	if foreign = gids == nil && others != nil; foreign {
		gids = others
	}
	slices.SortStableFunc(gids, func(a, b GID) int {
		x, _ := a.rank()
		y, _ := b.rank()
		return cmp.Compare(x, y)
	})
	return gids, foreign
}

// GID returns the entry with the given index. If there is none, the error lists the port's GIDs.
func (p PortInfo) GID(index int) (GID, error) {
	for _, g := range p.GIDs {
		if g.Index == index {
			return g, nil
		}
	}
	return GID{}, fmt.Errorf("rdma: port %s has no GID with index %d; %s", p.Name(), index, p.listGIDs())
}

// CommonBits returns the length of the prefix that the two addresses share, or -1 if the GIDs do not match. A longer prefix
// makes it more likely that they are on the same subnet.
func (g GID) CommonBits(peer GID) int {
	if !g.Matches(peer) {
		return -1
	}
	a, b := g.Addr.AsSlice(), peer.Addr.AsSlice()
	for i := range min(len(a), len(b)) {
		if a[i] != b[i] {
			return 8*i + bits.LeadingZeros8(a[i]^b[i])
		}
	}
	return 8 * len(a)
}

func (p PortInfo) listGIDs() string {
	if len(p.GIDs) == 0 {
		return "its GID table is empty"
	}
	names := make([]string, len(p.GIDs))
	for i, g := range p.GIDs {
		names[i] = g.String()
	}
	return "its GIDs, best first, are " + strings.Join(names, ", ")
}
