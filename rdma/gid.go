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

// A GIDType says how packets from a GID are carried. Both ends of a connection need the same.
type GIDType string

// The types of a GID.
const (
	InfiniBand GIDType = "InfiniBand"
	RoCEv1     GIDType = "RoCE v1" // Ethernet frames
	RoCEv2     GIDType = "RoCE v2" // UDP
)

// A GID is one address of a port. Its index can change when an interface does, so never store it.
type GID struct {
	Addr   netip.Addr `json:"addr"` // IPv4, where the table has it mapped into IPv6
	Type   GIDType    `json:"type"`
	Index  int        `json:"-"`
	Netdev string     `json:"-"`
}

// String returns, for example, "GID 3 (RoCE v2, 10.0.0.5)".
func (g GID) String() string { return fmt.Sprintf("GID %d (%s, %s)", g.Index, g.Type, g.Addr) }

// Why says what an address of this kind can reach, which decides its place in [PortInfo.GIDs].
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

// Matches reports whether a connection can join the two: the same type, and the same IP version and scope.
// Whether the network lets it, only trying tells.
func (g GID) Matches(peer GID) bool {
	return g.Type == peer.Type && g.Addr.IsValid() && peer.Addr.IsValid() && (g.Type != RoCEv2 ||
		g.Addr.Is4() == peer.Addr.Is4() && g.Addr.IsLinkLocalUnicast() == peer.Addr.IsLinkLocalUnicast())
}

var gidTypes = map[verbs.GIDType]GIDType{verbs.GIDInfiniBand: InfiniBand, verbs.GIDRoCEv1: RoCEv1, verbs.GIDRoCEv2: RoCEv2}

func rankGIDs(table []verbs.GID) []GID {
	var gids []GID
	for _, entry := range table {
		g := GID{Addr: netip.AddrFrom16(entry.Raw).Unmap(), Type: gidTypes[entry.Type], Index: entry.Index, Netdev: entry.Netdev}
		// A path holds the index in one byte.
		if g.Type != "" && !g.Addr.IsUnspecified() && g.Index <= 255 {
			gids = append(gids, g)
		}
	}
	slices.SortStableFunc(gids, func(a, b GID) int {
		x, _ := a.rank()
		y, _ := b.rank()
		return cmp.Compare(x, y)
	})
	return gids
}

// GID returns the entry with the given index, or an error that lists those there are.
func (p PortInfo) GID(index int) (GID, error) {
	for _, g := range p.GIDs {
		if g.Index == index {
			return g, nil
		}
	}
	return GID{}, fmt.Errorf("rdma: port %s has no GID with index %d; %s", p.Name(), index, p.listGIDs())
}

// GIDFor returns the port's best address for reaching peer: of those that match it, the one with
// the longest prefix in common.
func (p PortInfo) GIDFor(peer GID) (GID, error) {
	best, longest := GID{}, -1
	for _, g := range p.GIDs {
		if n := g.CommonBits(peer); n > longest {
			best, longest = g, n
		}
	}
	if longest < 0 {
		return GID{}, fmt.Errorf("rdma: port %s has no GID that matches the peer's (%s, %s); %s",
			p.Name(), peer.Type, peer.Addr, p.listGIDs())
	}
	return best, nil
}

// CommonBits returns the length of the prefix that the two addresses share, or -1 if they do not match.
// The longer it is, the likelier that they are on one subnet.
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
		return "its table is empty"
	}
	names := make([]string, len(p.GIDs))
	for i, g := range p.GIDs {
		names[i] = g.String()
	}
	return "best first, it has " + strings.Join(names, ", ")
}
