package packettest

import (
	"errors"
	"net"
	"net/netip"
	"runtime"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"github.com/penstock-go/penstock/internal/test/testenv"
)

// Device is the name of the veth device at each end of a Wire.
const Device = "wire0"

// A Wire is a veth pair between two network namespaces, which last as long as the test.
type Wire struct{ Host, Sensor *End }

// An End is one end of a Wire, with its network namespace.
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
		// Querying a link makes the kernel finish bringing it up now, instead of a moment later.
		_, err := e.Netlink.LinkByName(Device)
		testenv.NoError(e.t, err)
	}
	w.Host.awaitLocal(Host6)
	w.Sensor.awaitLocal(Sensor6)
	groups := &net.IPNet{IP: net.IPv4(224, 0, 0, 0), Mask: net.CIDRMask(4, 32)}
	testenv.NoError(w.Sensor.t, w.Sensor.Netlink.RouteAdd(&netlink.Route{LinkIndex: w.Sensor.Link.Attrs().Index, Dst: groups}))
	// Static neighbour entries avoid address resolution, which would delay and reorder the first packets.
	for _, ip := range []netip.Addr{Host, Host6} {
		testenv.NoError(w.Sensor.t, w.Sensor.Netlink.NeighAdd(&netlink.Neigh{
			LinkIndex: w.Sensor.Link.Attrs().Index, State: netlink.NUD_PERMANENT, IP: ip.AsSlice(), HardwareAddr: hostMAC,
		}))
	}
	return w
}

func newEnd(t testing.TB) *End {
	t.Helper()
	e, made := &End{t: t}, make(chan error)
	go func() {
		runtime.LockOSThread() // never unlocked, so that the thread exits with the goroutine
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

func (e *End) configure(addresses ...netip.Addr) {
	lo, err := e.Netlink.LinkByName("lo")
	testenv.NoError(e.t, err)
	e.Link, err = e.Netlink.LinkByName(Device)
	testenv.NoError(e.t, err)
	for _, a := range addresses {
		subnet := &net.IPNet{IP: a.AsSlice(), Mask: net.CIDRMask(a.BitLen()-8, a.BitLen())}
		testenv.NoError(e.t, e.Netlink.AddrAdd(e.Link, &netlink.Addr{IPNet: subnet, Flags: unix.IFA_F_NODAD}))
	}
	testenv.NoError(e.t, errors.Join(e.Netlink.LinkSetUp(lo), e.Netlink.LinkSetUp(e.Link)))
}

// awaitLocal waits until packets to an IPv6 address are delivered. Even without duplicate address detection, the kernel
// adds an address's local route later, from a work queue, and drops such packets until then.
func (e *End) awaitLocal(address netip.Addr) {
	e.t.Helper()
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(time.Millisecond) {
		routes, err := e.Netlink.RouteGet(address.AsSlice())
		if err == nil && len(routes) > 0 && routes[0].Type == unix.RTN_LOCAL {
			return
		}
		if time.Now().After(deadline) {
			e.t.Fatalf("%v did not become a local address: its routes are %v, %v", address, routes, err)
		}
	}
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
		panic(err) // f must never run on the real network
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
	testenv.NoError(e.t, err)
	e.t.Cleanup(func() { conn.Close() })
	return conn
}

// Send sends datagrams from one socket.
func (e *End) Send(to netip.Addr, port uint16, payloads ...[]byte) {
	e.t.Helper()
	conn := e.Dial(to, port)
	for _, p := range payloads {
		_, err := conn.Write(p)
		testenv.NoError(e.t, err)
	}
}

// Inject sends raw Ethernet frames.
func (e *End) Inject(frames ...[]byte) {
	e.t.Helper()
	var fd int
	var err error
	e.Do(func() { fd, err = unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0) })
	testenv.NoError(e.t, err)
	defer unix.Close(fd)
	for _, frame := range frames {
		testenv.NoError(e.t, unix.Sendto(fd, frame, 0, &unix.SockaddrLinklayer{Ifindex: e.Link.Attrs().Index}))
	}
}

// HasXDP reports whether a program is attached to the end's device.
func (e *End) HasXDP() bool {
	e.t.Helper()
	link, err := e.Netlink.LinkByName(Device)
	testenv.NoError(e.t, err)
	return link.Attrs().Xdp != nil && link.Attrs().Xdp.Attached
}
