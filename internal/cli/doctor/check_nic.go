package doctor

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/gpudirect"
	"github.com/penstock-go/penstock/rdma"
)

const (
	nicDir       = "/sys/class/infiniband"
	fixLibraries = "install rdma-core (Debian and Ubuntu: sudo apt-get install libibverbs1 ibverbs-providers; RHEL: sudo dnf install libibverbs)"
)

// rdmaCore extracts rdma-core's release from a file name such as libibverbs.so.1.14.44.0.
var rdmaCore = regexp.MustCompile(`^libibverbs\.so\.1\.\d+\.(\d+)\.\d+$`)

func (d *diagnosis) checkNICs() {
	library := d.checkLibrary()
	var devices gpudirect.Obstacles
	known := d.tree.List(nicDir)
	unopened := slices.DeleteFunc(slices.Clone(known), func(nic string) bool {
		return slices.ContainsFunc(d.Verbs.Ports, func(p Port) bool { return p.Device == nic })
	})
	var names []string
	for _, p := range d.Verbs.Ports {
		names = append(names, p.Name())
	}
	switch {
	case len(names) == 0:
		devices = d.whyNoPort(known, library != nil)
	case len(d.ports) == 0:
		devices = gpudirect.Obstacles{{Found: fmt.Sprintf("there is no RDMA port %q", d.Choice.Device), Fix: "give --device one of " + strings.Join(names, ", ")}}
	case len(unopened) > 0:
		d.add("card.devices", Warn, "ports "+strings.Join(names, ", ")+"; the kernel also has "+strings.Join(unopened, ", ")+", which cannot be used from here",
			"to use those NICs, give this process access to their /dev/infiniband/uverbs*, and install their provider library; iWARP and EFA NICs are not supported")
	default:
		d.ok("card.devices", "ports %s", strings.Join(names, ", "))
	}
	if devices != nil {
		d.addObstacles("card.devices", Fail, devices)
	}
	d.noPort = slices.Concat(devices, library)
	d.checkPeerMem()
	for _, p := range d.ports {
		d.checkPort(p)
	}
}

func (d *diagnosis) checkLibrary() (o gpudirect.Obstacles) {
	reason, _, _ := strings.Cut(strings.TrimPrefix(d.Verbs.LibraryError, "RDMA is unavailable: "), "; ")
	reason, _, _ = strings.Cut(reason, ": install ") // the fixes below give that advice
	switch {
	case d.Verbs.Crash != "" && len(d.Verbs.Ports) == 0:
		o = gpudirect.Obstacles{{Found: "listing the NICs with libibverbs.so.1 failed: " + d.Verbs.Crash, Fix: "reinstall rdma-core or OFED, and keep only one of the two (check LD_LIBRARY_PATH)"}}
	case reason != "" && (d.OS != "linux" || strings.Contains(reason, "cgo")):
		o = gpudirect.Obstacles{{Found: "no RDMA: " + reason, Fix: fixCgo}}
	case reason != "":
		o = gpudirect.Obstacles{{Found: reason, Fix: fixLibraries}}
	}
	if o != nil {
		d.addObstacles("card.library", Fail, o)
		return o
	}
	text := "libibverbs is loaded"
	for _, name := range d.Verbs.Libraries {
		if match := rdmaCore.FindStringSubmatch(name); match != nil {
			text += ", from rdma-core " + match[1]
		}
	}
	if d.host.OFED != "" {
		text += "; the kernel's drivers are OFED " + d.host.OFED
	}
	d.ok("card.library", "%s", text)
	return nil
}

// whyNoPort finds the first layer at which the NIC is missing: the PCI bus, the kernel, /dev or libibverbs.
func (d *diagnosis) whyNoPort(known []string, noLibrary bool) gpudirect.Obstacles {
	one := func(found, fix string) gpudirect.Obstacles { return gpudirect.Obstacles{{Found: found, Fix: fix}} }
	kernelHas := "the kernel has " + strings.Join(known, ", ")
	hasUverbs := func(dir string) bool {
		return slices.ContainsFunc(d.tree.List(dir), func(name string) bool { return strings.HasPrefix(name, "uverbs") })
	}
	if len(known) == 0 {
		onBus := gpudirect.FindConnectX(d.tree)
		if len(onBus) == 0 {
			return gpudirect.Obstacles{{Found: "there is no RDMA NIC", Fix: gpudirect.FixRealNIC, Hardware: true}}
		}
		fix := "load its drivers (sudo modprobe -a mlx5_ib ib_uverbs)"
		if d.process.container != "" {
			fix += " on the host, and let containers see it (sudo rdma system set netns shared)"
		}
		return one("a ConnectX NIC is at "+onBus[0].Address+", but the kernel shows no RDMA device for it", fix)
	}
	switch lower := strings.ToLower(d.Verbs.Error); {
	case !hasUverbs("/sys/class/infiniband_verbs"):
		return one(kernelHas+", but no uverbs device through which a program can use it", "run sudo modprobe ib_uverbs on the host")
	case !hasUverbs("/dev/infiniband") && d.process.container != "":
		return one(kernelHas+", but this container has no /dev/infiniband",
			"give the container the NIC (docker: --device /dev/infiniband --network host; Kubernetes: the resource of an RDMA device plugin, such as rdma/hca_shared_devices_a: 1)")
	case !hasUverbs("/dev/infiniband"):
		return one(kernelHas+", but /dev/infiniband/uverbs* is missing", "let udev create it (sudo udevadm trigger --subsystem-match=infiniband_verbs)")
	case noLibrary:
		return nil
	case strings.Contains(lower, "permission denied") || strings.Contains(lower, "not permitted"):
		return one(kernelHas+", but this process may not open /dev/infiniband/uverbs*",
			"grant access (sudo chmod a+rw /dev/infiniband/uverbs*; a container needs --device, because mounting the folder is not enough)")
	case strings.Contains(lower, "was found (it needs its provider library"): // from rdma.Ports, possibly in saved facts
		return one(kernelHas+", but libibverbs has no provider library for it, or may not open it", fixLibraries)
	}
	return one(d.Verbs.Error, "check the NIC with ibv_devinfo, and its driver's messages with sudo dmesg")
}

// checkPeerMem checks the peer-memory module, if the GPU could use one.
func (d *diagnosis) checkPeerMem() {
	const id = "card.peermem"
	r := d.best
	if r.gpu == nil || gpudirect.GPUObstacles(r.gpu.Info) != nil {
		return
	}
	fault, tried := d.trial(r.gpu, r.port, link.PeerMem)
	switch o := d.host.PeerMemObstacles(); {
	case o == nil:
		d.ok(id, "the peer-memory module %s is loaded", d.host.PeerMem)
	case tried && (fault == nil || fault.Cause == gpudirect.Probe):
		d.ok(id, "no peer-memory module is visible from here, but the GPU's memory registered, so one must be loaded")
	case d.obstacles(r, link.DMABuf) == nil:
		d.ok(id, "no peer-memory module is loaded; dmabuf does not need one")
	default:
		d.addObstacles(id, Fail, o)
	}
}

// portSeverity is the status of a port that does not work. It is only a warning if another port works.
func (d *diagnosis) portSeverity() Status { return severity(d.best.mode != "") }

func (d *diagnosis) checkPort(p *Port) {
	id, info := p.Name()+".", p.info()
	dir := fmt.Sprintf("%s/%s/ports/%d/", nicDir, p.Device, p.Number)
	netdev := cmp.Or(p.Netdev, d.tree.Read(nicDir+"/"+p.Device+"/parent"))
	if netdevs := d.tree.List(nicDir + "/" + p.Device + "/device/net"); netdev == "" && len(netdevs) > 0 {
		netdev = netdevs[min(max(p.Number, 1), len(netdevs))-1]
	}
	netdev = cmp.Or(netdev, "INTERFACE")
	fail := func(check, found, fix string) {
		d.portObstacles[p.Name()] = append(d.portObstacles[p.Name()], gpudirect.Obstacle{Found: found, Fix: fix})
		d.add(id+check, d.portSeverity(), found, fix)
	}
	ethernet, kind := p.LinkLayer == "Ethernet", p.LinkLayer
	if ethernet {
		kind = "RoCE on " + netdev
	}
	driver := d.device(p.PCIAddress).Driver()
	switch state := "port " + p.Name() + " is " + p.State; {
	case p.State == "active" && p.Emulated:
		d.add(id+"state", Warn, "active, Soft-RoCE on "+netdev+": the CPU emulates the NIC, which is suitable only for tests", gpudirect.FixRealNIC)
	case p.State == "active":
		d.ok(id+"state", "active, %s, %s, driver %s, at %s", kind, cmp.Or(d.tree.Read(dir+"rate"), "rate unknown"), cmp.Or(driver, "unknown"), p.PCIAddress)
	case ethernet:
		fail("state", state, "bring "+netdev+" up (sudo ip link set "+netdev+" up), and check its cable and its switch port")
		return
	case p.State == "down":
		fail("state", state, "check the cable and the switch port of "+p.Name())
		return
	default:
		fail("state", state+": no subnet manager has configured it", "start a subnet manager on one host or switch of the fabric (sudo apt-get install opensm)")
		return
	}

	giveAddress := "give " + netdev + " an IP address in this network namespace (sudo ip addr add ADDRESS/PREFIX dev " + netdev + ")"
	if d.process.container != "" {
		giveAddress += "; a container needs --network host, or an interface of its own on the NIC (macvlan or SR-IOV)"
	}
	if len(info.GIDs) == 0 {
		fail("gid", "port "+p.Name()+" has no GID in this network namespace, and RoCE needs one as its address", giveAddress)
	} else if g, err := info.GID(*cmp.Or(d.Choice.GIDIndex, &info.GIDs[0].Index)); err != nil {
		fail("gid", strings.TrimPrefix(err.Error(), "rdma: "), fmt.Sprintf("leave out --gid-index, or give --gid-index %d", info.GIDs[0].Index))
	} else {
		text := fmt.Sprintf("GID %d, %s: %s", g.Index, g.Addr, g.Why())
		if ethernet {
			text += "; RoCE is addressed by GID, never by LID"
		}
		switch {
		case g.Why() != info.GIDs[0].Why():
			d.add(id+"gid", Warn, text, "leave out --gid-index, to use "+info.GIDs[0].String())
		case p.Foreign:
			d.add(id+"gid", Warn, text+"; the address belongs to another network namespace, which NVIDIA's OFED does not allow", giveAddress)
		case ethernet && g.Addr.IsLinkLocalUnicast():
			d.add(id+"gid", Warn, text, giveAddress)
		default:
			d.ok(id+"gid", "%s", text)
		}
	}

	if err := (gpudirect.Port{PortInfo: info, PKeys: p.PKeys}).Supports(d.Choice.options()); err != nil {
		found, fix, _ := strings.Cut(err.Error(), ": ")
		fail("options", found, fix)
	} else if p.PKeys != nil {
		d.checkPKey(id+"pkey", p)
	}

	if ethernet && p.MTU < 4096 {
		d.add(id+"mtu", Warn, fmt.Sprintf("the RDMA MTU is %d bytes; 4096 would be faster", p.MTU), "on both hosts: sudo ip link set "+netdev+" mtu 9000, after the switches between them allow it")
	} else {
		d.ok(id+"mtu", "the RDMA MTU is %d bytes", p.MTU)
	}
	switch g := d.best.gpu; {
	case p.DMABuf == "yes":
		d.ok(id+"dmabuf", "the NIC's driver supports dma-buf")
	case p.DMABuf != "no":
		d.add(id+"dmabuf", Unknown, "the test for dma-buf support in the NIC's driver failed: "+p.DMABuf, "run penstock doctor with a GPU that can export a dma-buf; its trial gives the answer")
	case g != nil && gpudirect.GPUObstacles(g.Info) == nil && !d.exportObstacles(g).Hardware():
		d.addObstacles(id+"dmabuf", severity(d.best.zeroCopy()), d.host.ImportObstacles(p.Name()))
	default:
		d.ok(id+"dmabuf", "the NIC's driver does not support dma-buf, which matters only with a GPU that can export one")
	}
	if p.PCIAddress != "" {
		now, device, _ := d.device(p.PCIAddress).Links()
		d.checkLink(id+"link", now, device)
	}
	d.checkCounters(id+"errors", dir)
}

// checkPKey names the partition that streams will use on an InfiniBand port.
func (d *diagnosis) checkPKey(id string, p *Port) {
	const fullMember = 0x8000
	key := cmp.Or(rdma.PKey(d.Choice.PKey), p.PKey) | fullMember
	if slices.Contains(p.PKeys, key) {
		d.ok(id, "a full member of partition %v; the port's keys are %v", key, p.PKeys)
		return
	}
	d.add(id, Warn, fmt.Sprintf("a limited member of partition %v, so it reaches only full members, and not itself; the port's keys are %v", key&^fullMember, p.PKeys),
		"make the port a full member in the subnet manager, or name another partition with --pkey")
}

const (
	fixCable = "reseat or replace the cable"
	fixLoss  = "make the network lossless for RDMA (PFC and ECN on the switches, and the matching --traffic-class), or reduce its load"
	fixPeer  = "if these counters rise while streams run, look for a peer that died, and for MTUs that differ"
)

// errorCounters lists the counters that indicate a problem, with their fixes. Each driver has only some of them.
var errorCounters = []struct{ file, fix string }{
	{"counters/symbol_error", fixCable}, {"counters/port_rcv_errors", fixCable}, {"counters/link_error_recovery", fixCable},
	{"counters/local_link_integrity_errors", fixCable}, {"counters/port_xmit_discards", fixLoss},
	{"hw_counters/packet_seq_err", fixLoss}, {"hw_counters/out_of_sequence", fixLoss}, {"hw_counters/implied_nak_seq_err", fixLoss},
	{"hw_counters/local_ack_timeout_err", fixPeer}, {"hw_counters/rnr_nak_retry_err", fixPeer}, {"hw_counters/out_of_buffer", fixPeer},
	// Soft-RoCE has its own names.
	{"hw_counters/rcvd_seq_err", fixLoss}, {"hw_counters/out_of_seq_request", fixLoss},
	{"hw_counters/retry_exceeded_err", fixPeer}, {"hw_counters/retry_rnr_exceeded_err", fixPeer},
}

func (d *diagnosis) checkCounters(id, dir string) {
	var nonzero gpudirect.Obstacles
	read := 0
	for _, t := range errorCounters {
		n, err := strconv.ParseUint(d.tree.Read(dir+t.file), 10, 64)
		if err == nil {
			read++
		}
		if _, name, _ := strings.Cut(t.file, "/"); n > 0 {
			nonzero = append(nonzero, gpudirect.Obstacle{Found: fmt.Sprintf("%s is %d", name, n), Fix: t.fix})
		}
	}
	switch {
	case read == 0:
		d.add(id, Unknown, "the port shows no error counters", "run rdma statistic show on the host")
	case nonzero != nil:
		d.add(id, Warn, "since the driver was loaded: "+nonzero.Found(), strings.Join(nonzero.Fixes(), "; "))
	default:
		d.ok(id, "all %d error counters are zero", read)
	}
}
