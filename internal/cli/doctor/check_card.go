package doctor

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/penstock-go/penstock/internal/host/pci"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/gpudirect"
)

const (
	cards        = "/sys/class/infiniband"
	fixLibraries = "install rdma-core (Debian and Ubuntu: sudo apt-get install libibverbs1 ibverbs-providers; RHEL: sudo dnf install libibverbs)"
)

// rdmaCore finds the release in a name such as libibverbs.so.1.14.44.0.
var rdmaCore = regexp.MustCompile(`^libibverbs\.so\.1\.\d+\.(\d+)\.\d+$`)

func (e *exam) checkCards() {
	library := e.checkLibrary()
	var devices gpudirect.Obstacles
	known := e.tree.List(cards)
	unopened := slices.DeleteFunc(slices.Clone(known), func(card string) bool {
		return slices.ContainsFunc(e.Verbs.Ports, func(p Port) bool { return p.Device == card })
	})
	var names []string
	for _, p := range e.Verbs.Ports {
		names = append(names, p.Name())
	}
	switch {
	case len(names) == 0:
		devices = e.whyNoPort(known, library != nil)
	case len(e.ports) == 0:
		devices = gpudirect.Obstacles{{Found: fmt.Sprintf("there is no RDMA port %q", e.Choice.Device), Fix: "give --device one of " + strings.Join(names, ", ")}}
	case len(unopened) > 0:
		e.add("card.devices", Warn, "ports "+strings.Join(names, ", ")+"; the kernel also has "+strings.Join(unopened, ", ")+", which cannot be used from here",
			"to use those, give this process their /dev/infiniband/uverbs* and their provider; iWARP and EFA NICs are not supported")
	default:
		e.ok("card.devices", "ports %s", strings.Join(names, ", "))
	}
	if devices != nil {
		e.blocked("card.devices", Fail, devices)
	}
	e.noPort = slices.Concat(devices, library)
	e.checkPeerMem()
	for i := range e.ports {
		e.checkPort(&e.ports[i])
	}
}

func (e *exam) checkLibrary() (o gpudirect.Obstacles) {
	reason, _, _ := strings.Cut(strings.TrimPrefix(e.Verbs.LibraryError, "RDMA is unavailable: "), "; ")
	switch {
	case e.Verbs.Crash != "" && len(e.Verbs.Ports) == 0:
		o = gpudirect.Obstacles{{Found: "libibverbs.so.1 was asked for its NICs, and " + e.Verbs.Crash, Fix: "reinstall rdma-core or OFED, and keep only one of the two (check LD_LIBRARY_PATH)"}}
	case reason != "" && (e.OS != "linux" || strings.Contains(reason, "cgo")):
		o = gpudirect.Obstacles{{Found: "no RDMA: " + reason, Fix: fixCgo}}
	case reason != "":
		o = gpudirect.Obstacles{{Found: reason, Fix: fixLibraries}}
	}
	if o != nil {
		e.blocked("card.library", Fail, o)
		return o
	}
	text := "libibverbs is loaded"
	for _, name := range e.Verbs.Libraries {
		if match := rdmaCore.FindStringSubmatch(name); match != nil {
			text += ", from rdma-core " + match[1]
		}
	}
	if e.host.OFED != "" {
		text += "; the kernel's drivers are OFED " + e.host.OFED
	}
	e.ok("card.library", "%s", text)
	return nil
}

// whyNoPort follows a NIC from the bus to this process, and stops where it is lost.
func (e *exam) whyNoPort(known []string, noLibrary bool) gpudirect.Obstacles {
	one := func(found, fix string) gpudirect.Obstacles { return gpudirect.Obstacles{{Found: found, Fix: fix}} }
	kernelHas := "the kernel has " + strings.Join(known, ", ")
	hasUverbs := func(dir string) bool {
		return slices.ContainsFunc(e.tree.List(dir), func(name string) bool { return strings.HasPrefix(name, "uverbs") })
	}
	if len(known) == 0 {
		onBus := pci.Find(e.tree, "0x15b3", "0x02")
		if len(onBus) == 0 {
			return gpudirect.Obstacles{{Found: "there is no RDMA NIC", Fix: gpudirect.FixRealCard, Hardware: true}}
		}
		fix := "load its drivers (sudo modprobe -a mlx5_ib ib_uverbs)"
		if e.process.container != "" {
			fix += " on the host, and let containers see it (sudo rdma system set netns shared)"
		}
		return one("a ConnectX NIC is at "+onBus[0].Address+", but the kernel shows no RDMA device for it", fix)
	}
	switch lower := strings.ToLower(e.Verbs.Error); {
	case !hasUverbs("/sys/class/infiniband_verbs"):
		return one(kernelHas+", but offers programs no way to it", "run sudo modprobe ib_uverbs on the host")
	case !hasUverbs("/dev/infiniband") && e.process.container != "":
		return one(kernelHas+", but this container has no /dev/infiniband",
			"give the container the NIC (docker: --device /dev/infiniband --network host; Kubernetes: the resource of an RDMA device plugin, such as rdma/hca_shared_devices_a: 1)")
	case !hasUverbs("/dev/infiniband"):
		return one(kernelHas+", but /dev/infiniband/uverbs* is missing", "have udev make it (sudo udevadm trigger --subsystem-match=infiniband_verbs)")
	case noLibrary:
		return nil
	case strings.Contains(lower, "permission denied") || strings.Contains(lower, "not permitted"):
		return one(kernelHas+", but this process may not open /dev/infiniband/uverbs*",
			"allow it (sudo chmod a+rw /dev/infiniband/uverbs*; a container needs --device, as a mounted folder is not enough)")
	case strings.Contains(lower, "no NIC was found"):
		return one(kernelHas+", but libibverbs has no provider for it, or may not open it", fixLibraries)
	}
	return one(e.Verbs.Error, "check the NIC with ibv_devinfo, and its driver's messages with sudo dmesg")
}

// checkPeerMem matters only to a GPU that could use it.
func (e *exam) checkPeerMem() {
	const id = "card.peermem"
	r := e.best
	if r.gpu == nil || gpudirect.GPUObstacles(r.gpu.Info) != nil {
		return
	}
	fault, tried := e.trial(r.gpu, r.port, link.PeerMem)
	switch o := e.host.PeerMemObstacles(); {
	case o == nil:
		e.ok(id, "the peer-memory module %s is loaded", e.host.PeerMem)
	case tried && (fault == nil || fault.Cause == gpudirect.Probe):
		e.ok(id, "no peer-memory module can be seen from here, but one took the GPU's memory")
	case e.obstacles(r, link.DMABuf) == nil:
		e.ok(id, "no peer-memory module is loaded; with dmabuf none is needed")
	default:
		e.blocked(id, Fail, o)
	}
}

// portSeverity is the status of a port that does not work: only a warning if another does.
func (e *exam) portSeverity() Status { return severity(e.best.mode != "") }

func (e *exam) checkPort(p *Port) {
	id, info := p.Name()+".", p.info()
	dir := fmt.Sprintf("%s/%s/ports/%d/", cards, p.Device, p.Number)
	netdev := cmp.Or(p.Netdev, e.tree.Read(cards+"/"+p.Device+"/parent"))
	if netdevs := e.tree.List(cards + "/" + p.Device + "/device/net"); netdev == "" && len(netdevs) > 0 {
		netdev = netdevs[min(max(p.Number, 1), len(netdevs))-1]
	}
	netdev = cmp.Or(netdev, "INTERFACE")
	fail := func(check, found, fix string) {
		e.broken[p.Name()] = append(e.broken[p.Name()], gpudirect.Obstacle{Found: found, Fix: fix})
		e.add(id+check, e.portSeverity(), found, fix)
	}
	ethernet, kind := p.LinkLayer == "Ethernet", p.LinkLayer
	if ethernet {
		kind = "RoCE on " + netdev
	}
	driver := e.device(p.PCIAddress).Driver()
	switch state := "port " + p.Name() + " is " + p.State; {
	case p.State == "active" && p.Emulated:
		e.add(id+"state", Warn, "active, Soft-RoCE on "+netdev+": the CPU does the NIC's work, which serves for tests only", gpudirect.FixRealCard)
	case p.State == "active":
		e.ok(id+"state", "active, %s, %s, driver %s, at %s", kind, cmp.Or(e.tree.Read(dir+"rate"), "rate unknown"), cmp.Or(driver, "unknown"), p.PCIAddress)
	case ethernet:
		fail("state", state, "bring "+netdev+" up (sudo ip link set "+netdev+" up), and check its cable and its switch port")
		return
	case p.State == "down":
		fail("state", state, "check the cable and the switch port of "+p.Name())
		return
	default:
		fail("state", state+": no subnet manager has set it up", "start a subnet manager on one host or switch of the fabric (sudo apt-get install opensm)")
		return
	}

	giveAddress := "give " + netdev + " an IP address in this network namespace (sudo ip addr add ADDRESS/PREFIX dev " + netdev + ")"
	if e.process.container != "" {
		giveAddress += "; a container needs --network host, or an interface of its own on the NIC (macvlan or SR-IOV)"
	}
	if len(info.GIDs) == 0 {
		fail("gid", "port "+p.Name()+" has no GID, and RoCE cannot be addressed without one", giveAddress)
	} else if g, err := info.GID(*cmp.Or(e.Choice.GIDIndex, &info.GIDs[0].Index)); err != nil {
		fail("gid", strings.TrimPrefix(err.Error(), "rdma: "), fmt.Sprintf("leave out --gid-index, or give --gid-index %d", info.GIDs[0].Index))
	} else {
		text := fmt.Sprintf("GID %d, %s: %s", g.Index, g.Addr, g.Why())
		if ethernet {
			text += "; RoCE is addressed by GID, never by LID"
		}
		switch {
		case g.Why() != info.GIDs[0].Why():
			e.add(id+"gid", Warn, text, "leave out --gid-index, which gives "+info.GIDs[0].String())
		case ethernet && g.Addr.IsLinkLocalUnicast():
			e.add(id+"gid", Warn, text, giveAddress)
		default:
			e.ok(id+"gid", "%s", text)
		}
	}

	if ethernet && p.MTU < 4096 {
		e.add(id+"mtu", Warn, fmt.Sprintf("packets carry %d bytes; 4096 would be faster", p.MTU), "on both hosts: sudo ip link set "+netdev+" mtu 9000, after the switches between them allow it")
	} else {
		e.ok(id+"mtu", "packets carry %d bytes", p.MTU)
	}
	switch g := e.best.gpu; {
	case p.DMABuf == "yes":
		e.ok(id+"dmabuf", "its driver takes a dma-buf")
	case p.DMABuf != "no":
		e.add(id+"dmabuf", Unknown, "asked whether it takes a dma-buf, the driver said: "+p.DMABuf, "a trial with a GPU that exports one will tell")
	case g != nil && gpudirect.GPUObstacles(g.Info) == nil && !e.exportObstacles(g).Hardware():
		e.blocked(id+"dmabuf", severity(e.best.direct()), e.host.ImportObstacles(p.Name()))
	default:
		e.ok(id+"dmabuf", "its driver takes no dma-buf, which matters only with a GPU that can export one")
	}
	if p.PCIAddress != "" {
		now, device, _ := e.device(p.PCIAddress).Links()
		e.checkLink(id+"link", now, device)
	}
	e.checkCounters(id+"errors", dir)
}

const (
	fixCable = "reseat or replace the cable"
	fixLoss  = "make the network lossless for RDMA (PFC and ECN on the switches, and the matching --traffic-class), or lessen its load"
	fixPeer  = "if they rise while streams run, look for a peer that died, and for MTUs that differ"
)

// troubles lists the counters that mean trouble, with their fixes. Each driver has only some.
var troubles = []struct{ file, fix string }{
	{"counters/symbol_error", fixCable}, {"counters/port_rcv_errors", fixCable}, {"counters/link_error_recovery", fixCable},
	{"counters/local_link_integrity_errors", fixCable}, {"counters/port_xmit_discards", fixLoss},
	{"hw_counters/packet_seq_err", fixLoss}, {"hw_counters/out_of_sequence", fixLoss}, {"hw_counters/implied_nak_seq_err", fixLoss},
	{"hw_counters/local_ack_timeout_err", fixPeer}, {"hw_counters/rnr_nak_retry_err", fixPeer}, {"hw_counters/out_of_buffer", fixPeer},
	// Soft-RoCE's.
	{"hw_counters/rcvd_seq_err", fixLoss}, {"hw_counters/out_of_seq_request", fixLoss},
	{"hw_counters/retry_exceeded_err", fixPeer}, {"hw_counters/retry_rnr_exceeded_err", fixPeer},
}

func (e *exam) checkCounters(id, dir string) {
	var risen gpudirect.Obstacles
	read := 0
	for _, t := range troubles {
		n, err := strconv.ParseUint(e.tree.Read(dir+t.file), 10, 64)
		if err == nil {
			read++
		}
		if _, name, _ := strings.Cut(t.file, "/"); n > 0 {
			risen = append(risen, gpudirect.Obstacle{Found: fmt.Sprintf("%s is %d", name, n), Fix: t.fix})
		}
	}
	switch {
	case read == 0:
		e.add(id, Unknown, "the port shows no error counters", "see rdma statistic show on the host")
	case risen != nil:
		e.add(id, Warn, "since the driver was loaded: "+risen.Found(), strings.Join(risen.Fixes(), "; "))
	default:
		e.ok(id, "its %d error counters are zero", read)
	}
}
