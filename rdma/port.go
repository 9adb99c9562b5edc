package rdma

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/penstock-go/penstock/internal/driver/verbs"
)

// PortInfo is a snapshot of one port of a NIC.
type PortInfo struct {
	Device     string // the NIC, such as "mlx5_0"
	Number     int    // from 1
	State      string // "active", "down", "initializing", "armed" or "unknown"
	LinkLayer  string // "InfiniBand" or "Ethernet"
	MTU        int    // the payload of one packet, in bytes
	MaxMessage int64  // the largest single request, in bytes; [Conn.Write] splits longer writes
	MaxDepth   int    // the limit on SendDepth plus RecvDepth in a [ConnConfig]
	PCIAddress string // such as "0000:3b:00.0"; empty if the NIC is not on PCI
	NUMANode   int    // -1 if unknown
	Netdev     string // the network interface of the best GID, on Ethernet
	Emulated   bool   // the NIC is Soft-RoCE, which the kernel emulates
	GIDs       []GID  // the addresses in use, best first
	// Foreign says that the port has no address in this network namespace, so that GIDs holds those of others, such as the
	// host's. Such a port is a last resort.
	Foreign bool
	PKey    PKey // the default for [ConnConfig.PKey]; 0 if the port is in no partition
}

// Name returns the port's name for [Open], such as "mlx5_0:1".
func (p PortInfo) Name() string { return p.Device + ":" + strconv.Itoa(p.Number) }

// Usable returns nil if connections can be made on the port, and otherwise the reason and its fix.
func (p PortInfo) Usable() error {
	switch {
	case p.State == "initializing" && p.LinkLayer == "InfiniBand":
		return fmt.Errorf("rdma: port %s is initializing: start a subnet manager (opensm) on its fabric", p.Name())
	case p.State != "active":
		return fmt.Errorf("rdma: port %s is %s: check its cable and switch, and that its interface is up", p.Name(), p.State)
	case len(p.GIDs) == 0:
		return fmt.Errorf("rdma: port %s has no GID: give its interface an IP address, in this network namespace", p.Name())
	}
	return nil
}

// hadPorts is the driver that last listed a port. A NIC that is being reset looks like no NIC at all, except to a process that
// has seen it.
var hadPorts atomic.Pointer[verbs.Driver]

// Ports lists the ports of every NIC that can be opened, including ports that are not usable. If there are none, it fails with
// [ErrUnavailable]. The error also wraps [ErrNoNIC] unless libibverbs is missing, and [ErrNICFailed] if an earlier call found some.
func Ports() ([]PortInfo, error) {
	driver, err := verbs.Current()
	if err != nil {
		return nil, err
	}
	ports, err := listPorts(driver)
	if err == nil {
		hadPorts.Store(&driver)
		return ports, nil
	}
	if had := hadPorts.Load(); had != nil && *had == driver {
		err = fmt.Errorf("rdma: %w; see the kernel's log: %w", ErrNICFailed, err)
	}
	return nil, noNICError{err}
}

func listPorts(driver verbs.Driver) ([]PortInfo, error) {
	names, err := driver.Devices()
	if err != nil {
		return nil, err
	}
	var ports []PortInfo
	var reasons []string
	for _, name := range names {
		found, err := portsOf(driver, name)
		if err != nil {
			reasons = append(reasons, err.Error())
		}
		ports = append(ports, found...)
	}
	if len(ports) > 0 {
		return ports, nil
	}
	if len(reasons) == 0 {
		reasons = []string{"no NIC was found (it needs its provider library; in a container, also /dev/infiniband)"}
	}
	return nil, fmt.Errorf("%w: %s", ErrUnavailable, strings.Join(reasons, "; "))
}

func portsOf(driver verbs.Driver, name string) (ports []PortInfo, err error) {
	nic, attr, err := openNIC(driver, name)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, nic.release()) }()
	for number := 1; number <= attr.Ports; number++ {
		info, _, err := describe(nic.device, attr, name, number)
		if err != nil {
			return ports, err
		}
		ports = append(ports, info)
	}
	return ports, nil
}

var portStates = map[verbs.PortState]string{
	verbs.PortDown: "down", verbs.PortInit: "initializing", verbs.PortArmed: "armed", verbs.PortActive: "active",
}

func describe(device verbs.Device, nic verbs.DeviceAttr, name string, number int) (PortInfo, verbs.PortAttr, error) {
	info := PortInfo{
		Device: name, Number: number, LinkLayer: "InfiniBand",
		MaxDepth: min(nic.MaxQPWR, nic.MaxCQE), PCIAddress: nic.PCIAddress, NUMANode: nic.NUMANode, Emulated: nic.Emulated,
	}
	attr, err := device.Port(number)
	if err != nil {
		return info, attr, fmt.Errorf("rdma: query port %s: %w", info.Name(), err)
	}
	table, err := device.GIDs(number)
	if err != nil {
		return info, attr, fmt.Errorf("rdma: read the GIDs of %s: %w", info.Name(), err)
	}
	info.State = cmp.Or(portStates[attr.State], "unknown")
	info.MTU, info.MaxMessage = attr.MTU, attr.MaxMessage
	info.GIDs, info.Foreign = usableGIDs(table)
	_, info.PKey = pkeyTable{device, number, attr}.find(0)
	if attr.Ethernet {
		info.LinkLayer = "Ethernet"
	}
	if len(info.GIDs) > 0 {
		info.Netdev = info.GIDs[0].Netdev
	}
	return info, attr, nil
}

// A Port is an open port of a NIC. A process's ports of one NIC share its context, and the goroutines that wait for its
// events, so opening many is cheap.
type Port struct {
	nic    *nic
	attr   verbs.DeviceAttr
	number int

	domains   childSet[*Domain]
	closeOnce func() error
}

// Open opens a port. The name is "NIC:NUMBER", such as "mlx5_0:1", or "NIC" for that NIC's first usable port. An empty name
// selects the first usable port of any NIC, and prefers a real NIC to an emulated one, and then a port that is not Foreign.
func Open(name string) (*Port, error) {
	driver, err := verbs.Current()
	if err != nil {
		return nil, err
	}
	// Opening every NIC is slow, so try the named one first.
	nicName, _, _ := strings.Cut(name, ":")
	ports, _ := portsOf(driver, nicName)
	info, err := findPort(ports, name)
	if err != nil {
		if ports, err = Ports(); err == nil {
			info, err = findPort(ports, name)
		}
	}
	if err != nil {
		return nil, err
	}
	nic, attr, err := openNIC(driver, info.Device)
	if err != nil {
		return nil, err
	}
	p := &Port{nic: nic, attr: attr, number: info.Number}
	p.closeOnce = sync.OnceValue(p.close)
	return nic.ports.add(func() (*Port, error) { return p, nil })
}

func findPort(ports []PortInfo, name string) (PortInfo, error) {
	var names []string
	var usable []PortInfo
	var reasons []error
	for _, p := range ports {
		names = append(names, p.Name())
		if name != "" && name != p.Device && name != p.Name() {
			continue
		}
		if err := p.Usable(); err != nil {
			reasons = append(reasons, err)
		} else {
			usable = append(usable, p)
		}
	}
	switch {
	case len(usable) > 0:
		return slices.MinFunc(usable, func(a, b PortInfo) int { return a.handicap() - b.handicap() }), nil
	case len(reasons) > 0:
		return PortInfo{}, errors.Join(reasons...)
	}
	return PortInfo{}, fmt.Errorf("rdma: there is no port %q; this machine has %s", name, strings.Join(names, ", "))
}

func (p PortInfo) handicap() (n int) {
	if p.Emulated {
		n += 2
	}
	if p.Foreign {
		n++
	}
	return n
}

// Name returns "NIC:NUMBER".
func (p *Port) Name() string { return PortInfo{Device: p.nic.name, Number: p.number}.Name() }

// Info returns the current state of the port.
func (p *Port) Info() (info PortInfo, err error) {
	err = p.domains.whileOpen(func() error {
		info, _, err = p.describe()
		return err
	})
	return info, err
}

// Err returns nil while the NIC works, whatever the state of its link. After that it returns an error that wraps
// [ErrNICFailed], and so do the port's connections.
func (p *Port) Err() error { return p.nic.err() }

// AfterFailure calls f in its own goroutine once [Port.Err] is not nil, unless stop is called first. Use it to close a port that
// has no connection to report the failure: some drivers cannot finish removing a NIC while a port is open.
func (p *Port) AfterFailure(f func()) (stop func() bool) { return context.AfterFunc(p.nic.alive, f) }

func (p *Port) describe() (PortInfo, verbs.PortAttr, error) {
	if err := p.Err(); err != nil {
		return PortInfo{}, verbs.PortAttr{}, err
	}
	return describe(p.nic.device, p.attr, p.nic.name, p.number)
}

// Close closes the port's domains, and then the port.
func (p *Port) Close() error { return p.closeOnce() }

func (p *Port) close() error {
	err := p.domains.closeAll()
	p.nic.ports.remove(p)
	return errors.Join(err, p.nic.release())
}
