package rdma

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"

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

// Ports lists the ports of every NIC that can be opened, including ports that are not usable. If there are none, it fails with
// [ErrUnavailable].
func Ports() ([]PortInfo, error) {
	driver, err := verbs.Current()
	if err != nil {
		return nil, err
	}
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
	device, attr, err := openDevice(driver, name)
	if err != nil {
		return nil, err
	}
	defer device.Close()
	for number := 1; number <= attr.Ports; number++ {
		info, _, err := describe(device, attr, name, number)
		if err != nil {
			return ports, err
		}
		ports = append(ports, info)
	}
	return ports, nil
}

func openDevice(driver verbs.Driver, name string) (verbs.Device, verbs.DeviceAttr, error) {
	device, err := driver.Open(name)
	if err != nil {
		return nil, verbs.DeviceAttr{}, fmt.Errorf("rdma: open %s: %w (it needs access to /dev/infiniband/uverbs*)", name, err)
	}
	attr, err := device.Attr()
	if err == nil && attr.IWarp {
		err = fmt.Errorf("iWARP: %w; switch the NIC to RoCE", errors.ErrUnsupported)
	}
	if err != nil {
		device.Close()
		return nil, attr, fmt.Errorf("rdma: open %s: %w", name, err)
	}
	return device, attr, nil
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
	info.MTU, info.MaxMessage, info.GIDs = attr.MTU, attr.MaxMessage, rankGIDs(table)
	if attr.Ethernet {
		info.LinkLayer = "Ethernet"
	}
	if len(info.GIDs) > 0 {
		info.Netdev = info.GIDs[0].Netdev
	}
	return info, attr, nil
}

// A Port is an open port of a NIC. It runs one goroutine, which waits for the NIC's asynchronous events.
type Port struct {
	device  verbs.Device
	nic     verbs.DeviceAttr
	nicName string
	number  int

	domains   childSet[*Domain]
	closeOnce func() error
	stopped   chan struct{} // closed when readEvents has returned
}

// Open opens a port. The name is "NIC:NUMBER", such as "mlx5_0:1", or "NIC" for that NIC's first usable port. An empty name
// selects the first usable port of any NIC, and prefers a real NIC to an emulated one.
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
	device, nic, err := openDevice(driver, info.Device)
	if err != nil {
		return nil, err
	}
	p := &Port{device: device, nic: nic, nicName: info.Device, number: info.Number, stopped: make(chan struct{})}
	p.closeOnce = sync.OnceValue(p.close)
	go p.readEvents()
	return p, nil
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
		return usable[max(0, slices.IndexFunc(usable, func(p PortInfo) bool { return !p.Emulated }))], nil
	case len(reasons) > 0:
		return PortInfo{}, errors.Join(reasons...)
	}
	return PortInfo{}, fmt.Errorf("rdma: there is no port %q; this machine has %s", name, strings.Join(names, ", "))
}

// Name returns "NIC:NUMBER".
func (p *Port) Name() string { return PortInfo{Device: p.nicName, Number: p.number}.Name() }

// Info returns the current state of the port.
func (p *Port) Info() (info PortInfo, err error) {
	err = p.domains.whileOpen(func() error {
		info, _, err = describe(p.device, p.nic, p.nicName, p.number)
		return err
	})
	return info, err
}

// Close closes the port's domains, and then the port.
func (p *Port) Close() error { return p.closeOnce() }

func (p *Port) close() error {
	err := p.domains.closeAll()
	// Stop readEvents only now, because a queue cannot be destroyed while it has unread events.
	p.device.StopEvents()
	<-p.stopped
	return errors.Join(err, wrap("close "+p.Name(), p.device.Close()))
}

// connEvents lists the asynchronous events that end one connection.
var connEvents = map[verbs.EventType]error{
	verbs.EventCQError:   errors.New("rdma: the completion queue overran or failed"),
	verbs.EventQPFatal:   errors.New("rdma: the NIC aborted the connection; see the kernel's log"),
	verbs.EventQPRequest: errors.New("rdma: the peer sent an invalid request: the MTUs differ, or a message was too long"),
	verbs.EventQPAccess:  errors.New("rdma: the peer wrote with a wrong key, or outside a target region"),
}

// readEvents fails the connections that an asynchronous event affects. It is the only reader of the device's events.
func (p *Port) readEvents() {
	defer close(p.stopped)
	for {
		event, err := p.device.NextEvent()
		if err != nil {
			return
		}
		cause, fatal := connEvents[event.Type], event.Type == verbs.EventDeviceFatal
		if fatal {
			cause = fmt.Errorf("rdma: NIC %s failed; see the kernel's log", p.nicName)
		}
		for _, d := range p.domains.list() {
			for _, c := range d.conns.list() {
				id := uintptr(c.local.QPN)
				if event.Type == verbs.EventCQError {
					id = c.cq.ID()
				}
				if fatal || cause != nil && event.About == id {
					c.fail(cause)
				}
			}
		}
	}
}
