// Package gpudirect decides which RDMA port and which registration mode a ring uses, and explains why a mode does not work.
// The rdma link, stages.CheckDirect and `penstock doctor` all use it, so they make the same choice and give the same reasons.
//
//   - choose.go ranks the ports, GIDs and modes. Change those rules there, and nowhere else.
//   - select.go goes through a ranking, and reports each fallback.
//   - obstacles.go turns what is missing, or an error from a driver, into a reason and a fix.
//   - host.go reads the ports' rates and places, and the versions of the kernel and its drivers.
//   - memlock.go reads the locked-memory limit.
//   - register.go registers memory in a mode.
package gpudirect

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/host/pci"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/rdma"
)

// A Port is a candidate port for a ring.
type Port struct {
	rdma.PortInfo
	Rate     int          // in Mb/s; 0 if unknown
	Distance pci.Distance // from the ring's GPU
	PKeys    []rdma.PKey  // the partition keys of an InfiniBand port. They are slow to read, so only if the options name one
	Unusable error        // why the port cannot be used, or nil. Rank sets it
}

// A Choice is one way for a NIC to reach a ring.
type Choice struct {
	// Port.GIDs holds the addresses that may be used, best first.
	Port Port
	Mode string
	// Rank counts from 0, which is best. Choices of the same Rank are equally good.
	Rank int
}

// A Ranking is the result of Rank.
type Ranking struct {
	Ports   []Port   // those that the options allow, best first, including any that are unusable
	Choices []Choice // best first. A ring takes the first that works
}

// Rank orders the ways for a NIC to reach a ring. info is nil for a ring in host memory. Of the options, it reads Device,
// GIDIndex, PKey, ServiceLevel and RDMAMode. It does no I/O, and fails only if no port matches Device.
//
// Each of these rules breaks the ties of the one before: a real NIC before Soft-RoCE, a direct mode before staging, an address in
// this network namespace, the higher rate, the shorter PCI distance, an address that can be routed, and dmabuf before peermem.
func Rank(info *gpu.Info, ports []Port, o link.Options) (r Ranking, err error) {
	var names []string
	for _, p := range ports {
		names = append(names, p.Name())
		if o.Device != "" && o.Device != p.Device && o.Device != p.Name() {
			continue
		}
		if p.Unusable = cmp.Or(p.Usable(), p.Supports(o)); p.Unusable == nil && o.GIDIndex != nil {
			var gid rdma.GID
			gid, p.Unusable = p.GID(*o.GIDIndex)
			p.GIDs = []rdma.GID{gid}
		}
		r.Ports = append(r.Ports, p)
	}
	if r.Ports == nil {
		return r, fmt.Errorf("there is no RDMA port %q; this machine has %s", o.Device, strings.Join(names, ", "))
	}
	slices.SortStableFunc(r.Ports, comparePorts)

	modes := Modes(info, o.RDMAMode)
	for _, p := range r.Ports {
		for _, mode := range modes {
			if p.Unusable == nil {
				r.Choices = append(r.Choices, Choice{Port: p, Mode: mode})
			}
		}
	}
	compare := func(a, b Choice) int {
		return cmp.Or(
			cmp.Compare(Handicap(a.Port.Emulated, a.Mode), Handicap(b.Port.Emulated, b.Mode)),
			comparePorts(a.Port, b.Port),
			cmp.Compare(slices.Index(modes, a.Mode), slices.Index(modes, b.Mode)),
		)
	}
	slices.SortStableFunc(r.Choices, compare)
	for i := 1; i < len(r.Choices); i++ {
		r.Choices[i].Rank = r.Choices[i-1].Rank + compare(r.Choices[i], r.Choices[i-1])
	}
	return r, nil
}

// Supports returns nil if the port has the partition and the service level that the options name.
func (p Port) Supports(o link.Options) error {
	const partition = 0x7fff // the bits that name one; alone, they name the default partition
	want, ethernet := rdma.PKey(o.PKey), p.LinkLayer == "Ethernet"
	switch {
	case ethernet && o.ServiceLevel > 7:
		return fmt.Errorf("port %s is on Ethernet, which has no service level %d: give --service-level from 0 to 7", p.Name(), o.ServiceLevel)
	case want == 0 || ethernet && want&partition == partition:
	case ethernet:
		return fmt.Errorf("port %s is on Ethernet, which has no partitions: leave out --pkey", p.Name())
	case !slices.ContainsFunc(p.PKeys, func(k rdma.PKey) bool { return k&partition == want&partition }):
		return fmt.Errorf("port %s is not in partition %v: give --pkey one of %v, or add the port to that partition in the subnet manager", p.Name(), want, p.PKeys)
	}
	return nil
}

func comparePorts(a, b Port) int {
	return cmp.Or(
		cmp.Compare(count(a.Emulated), count(b.Emulated)),
		cmp.Compare(count(a.Foreign), count(b.Foreign)),
		cmp.Compare(b.Rate, a.Rate),
		cmp.Compare(a.Distance.Cost(), b.Distance.Cost()),
		cmp.Compare(count(a.linkLocal()), count(b.linkLocal())),
	)
}

// linkLocal reports whether a RoCE port has only the address that Linux gives to an interface that nobody has configured.
func (p Port) linkLocal() bool {
	return len(p.GIDs) > 0 && p.GIDs[0].Type != rdma.InfiniBand && p.GIDs[0].Addr.IsLinkLocalUnicast()
}

// Handicap is 0 unless the CPU or the GPU must copy the frames, and is highest for Soft-RoCE. Unlike a Rank, it means the same
// on every host, so those of a connection's two ends can be added.
func Handicap(emulated bool, mode string) int { return 3*count(emulated) + count(mode == link.Staged) }

func count(b bool) int {
	if b {
		return 1
	}
	return 0
}

// DirectModes lists the modes in which a NIC reaches GPU memory without staging, best first.
var DirectModes = []string{link.DMABuf, link.PeerMem}

// IsDirect reports whether mode is one of DirectModes.
func IsDirect(mode string) bool { return slices.Contains(DirectModes, mode) }

// Modes returns the modes that are worth trying for a ring, best first. info is nil for a ring in host memory, which has only
// one. wanted is the value of link.Options.RDMAMode.
func Modes(info *gpu.Info, wanted string) []string {
	if info == nil {
		return []string{link.Host}
	}
	return slices.DeleteFunc([]string{link.DMABuf, link.PeerMem, link.Staged}, func(mode string) bool {
		return !Allows(wanted, mode) || IsDirect(mode) && GPUObstacles(*info) != nil || mode == link.DMABuf && !info.DMABuf
	})
}

// Allows reports whether a value of link.Options.RDMAMode allows a mode.
func Allows(wanted, mode string) bool {
	return wanted == "" || wanted == mode || wanted == link.Direct && IsDirect(mode)
}
