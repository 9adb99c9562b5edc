package packettest

import (
	"cmp"
	"errors"
	"net"
	"net/netip"
	"runtime"
	"testing"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"github.com/penstock-go/penstock/internal/test/testenv"
)

// Device is the name of the veth device at each end of a Wire.
const Device = "wire0"

// A Wire is a veth pair between two network namespaces, which last as long as the test.
type Wire struct{ Host, Sensor *End }

// An End is one namespace.
type End struct {
	Link    netlink.Link
	Netlink *netlink.Handle

	t  testing.TB
	ns netns.NsHandle
}

// NewWire makes a wire with that MTU and that many queues.
func NewWire(t testing.TB, mtu, queues int) Wire {
	t.Helper()
	w := Wire{newEnd(t), newEnd(t)}
	veth := netlink.NewVeth(netlink.NewLinkAttrs())
	veth.Name, veth.HardwareAddr, veth.MTU, veth.NumRxQueues, veth.NumTxQueues = Device, hostMAC, mtu, queues, queues
	veth.PeerName, veth.PeerHardwareAddr, veth.PeerNamespace = Device, sensorMAC, netlink.NsFd(w.Sensor.ns)
	if err := w.Host.Netlink.LinkAdd(veth); err != nil {
		testenv.Missing(t, testenv.Root, "a veth pair: "+err.Error())
	}
	w.Host.configure(Host, Host6)
	w.Sensor.configure(Sensor, Sensor6)
	for _, e := range []*End{w.Host, w.Sensor} {
		// Asking for a link makes the kernel finish bringing it up, which it would otherwise do a moment later.
		_, err := e.Netlink.LinkByName(Device)
		e.check(err)
	}
	groups := &net.IPNet{IP: net.IPv4(224, 0, 0, 0), Mask: net.CIDRMask(4, 32)}
	w.Sensor.check(w.Sensor.Netlink.RouteAdd(&netlink.Route{LinkIndex: w.Sensor.Link.Attrs().Index, Dst: groups}))
	// With no neighbour to be found first, no packet waits or is overtaken.
	for _, ip := range []netip.Addr{Host, Host6} {
		w.Sensor.check(w.Sensor.Netlink.NeighAdd(&netlink.Neigh{
			LinkIndex: w.Sensor.Link.Attrs().Index, State: netlink.NUD_PERMANENT, IP: ip.AsSlice(), HardwareAddr: hostMAC,
		}))
	}
	return w
}

func newEnd(t testing.TB) *End {
	t.Helper()
	e, made := &End{t: t}, make(chan error)
	go func() {
		runtime.LockOSThread() // for good, so that the thread ends with the goroutine
		var err error
		if e.ns, err = netns.New(); err == nil {
			e.Netlink, err = netlink.NewHandle(unix.NETLINK_ROUTE)
		}
		made <- err
	}()
	if err := <-made; err != nil {
		testenv.Missing(t, testenv.Root, "a network namespace: "+err.Error())
	}
	t.Cleanup(func() {
		e.Netlink.Close()
		e.ns.Close()
	})
	return e
}

func (e *End) check(err error) {
	if e.t.Helper(); err != nil {
		e.t.Fatal(err)
	}
}

func (e *End) configure(addresses ...netip.Addr) {
	lo, err := e.Netlink.LinkByName("lo")
	e.check(err)
	e.Link, err = e.Netlink.LinkByName(Device)
	e.check(err)
	for _, a := range addresses {
		subnet := &net.IPNet{IP: a.AsSlice(), Mask: net.CIDRMask(a.BitLen()-8, a.BitLen())}
		e.check(e.Netlink.AddrAdd(e.Link, &netlink.Addr{IPNet: subnet, Flags: unix.IFA_F_NODAD}))
	}
	e.check(errors.Join(e.Netlink.LinkSetUp(lo), e.Netlink.LinkSetUp(e.Link)))
}

// Do calls f in the namespace. The sockets that it opens and the processes that it starts stay there.
func (e *End) Do(f func()) {
	runtime.LockOSThread()
	home, err := netns.Get()
	if err == nil {
		defer home.Close()
		err = netns.Set(e.ns)
	}
	if err != nil {
		panic(err) // to go on would be to use the host's own network
	}
	defer func() {
		if netns.Set(home) == nil {
			runtime.UnlockOSThread()
		}
	}()
	f()
}

// Dial returns a UDP socket that sends from this end.
func (e *End) Dial(to netip.Addr, port uint16) (conn *net.UDPConn) {
	e.t.Helper()
	var err error
	e.Do(func() { conn, err = net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(to, port))) })
	e.check(err)
	e.t.Cleanup(func() { conn.Close() })
	return conn
}

// Send sends datagrams from one socket.
func (e *End) Send(to netip.Addr, port uint16, payloads ...[]byte) {
	e.t.Helper()
	conn := e.Dial(to, port)
	for _, p := range payloads {
		_, err := conn.Write(p)
		e.check(err)
	}
}

// Inject puts Ethernet frames on the wire as they are.
func (e *End) Inject(frames ...[]byte) {
	e.t.Helper()
	var fd int
	var err error
	e.Do(func() { fd, err = unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0) })
	e.check(err)
	defer unix.Close(fd)
	for _, frame := range frames {
		err = cmp.Or(err, unix.Sendto(fd, frame, 0, &unix.SockaddrLinklayer{Ifindex: e.Link.Attrs().Index}))
	}
	e.check(err)
}

// HasXDP reports whether a program is attached to the end's device.
func (e *End) HasXDP() bool {
	e.t.Helper()
	link, err := e.Netlink.LinkByName(Device)
	e.check(err)
	return link.Attrs().Xdp != nil && link.Attrs().Xdp.Attached
}
