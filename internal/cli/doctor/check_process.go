package doctor

import (
	"bytes"
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/penstock-go/penstock/internal/base/size"
	"github.com/penstock-go/penstock/internal/host/sysfs"
	"github.com/penstock-go/penstock/internal/link/gpudirect"
	"github.com/penstock-go/penstock/internal/link/rdmalink"
	"github.com/penstock-go/penstock/internal/packet"
	"github.com/penstock-go/penstock/internal/stream/status"
)

// The bits of the capabilities that matter.
const (
	capNetAdmin = 12
	capNetRaw   = 13
	capSysAdmin = 21
	capBPF      = 39
)

// A process describes this process's limits and capabilities, and the environment that it runs in.
type process struct {
	gpudirect.Limits
	container string
	virtual   bool
}

func readProcess(tree *sysfs.Tree) (p process) {
	p.Limits = gpudirect.ReadLimits(tree)
	for _, sign := range []struct{ path, name string }{
		{"/.dockerenv", "Docker"}, {"/run/.containerenv", "Podman"}, {"/.singularity.d", "Apptainer"}, {"/var/run/secrets/kubernetes.io", "Kubernetes"},
	} {
		if tree.Exists(sign.path) {
			p.container = sign.name
		}
	}
	// A pod may have no service account, but always has this variable. Nothing else in the environment is recorded.
	if tree.Digest("/proc/self/environ", "kubernetes", contains("KUBERNETES_SERVICE_HOST=")) == "true" {
		p.container = "Kubernetes"
	}
	p.virtual = tree.Digest("/proc/cpuinfo", "hypervisor", contains(" hypervisor")) == "true"
	return p
}

func contains(text string) func([]byte) string {
	return func(data []byte) string { return strconv.FormatBool(bytes.Contains(data, []byte(text))) }
}

// memlockTooLow reports whether even a trial would exceed the limit, and memlockLow whether a ring of large frames might.
func (p process) memlockTooLow() bool { return p.MemlockBelow(3 * rdmalink.TrialBytes) }
func (p process) memlockLow() bool    { return p.MemlockBelow(1 << 30) }

func (d *diagnosis) checkProcess() {
	p := d.process
	switch text := "locked memory is limited to " + size.String(p.Memlock); {
	case !p.MemlockKnown:
		d.add("process.memlock", Unknown, "the locked-memory limit cannot be read", "run ulimit -l")
	case p.Memlock < 0:
		d.ok("process.memlock", "locked memory has no limit")
	case p.Has(gpudirect.CapIPCLock):
		d.ok("process.memlock", "%s, but this process has CAP_IPC_LOCK, which lifts the limit; a process without that capability is limited", text)
	case p.memlockTooLow():
		d.add("process.memlock", Fail, text+", too little for RDMA", gpudirect.FixMemlock)
	case p.memlockLow():
		d.add("process.memlock", Warn, text+", which limits the rdma link's host rings, its staging buffers, and its GPU rings in the peermem mode", gpudirect.FixMemlock)
	default:
		d.ok("process.memlock", "%s", text)
	}

	where := "on the host"
	if p.virtual {
		where = "in a virtual machine"
	}
	if p.container != "" {
		where = "in a container (" + p.container + ") " + where
	}
	if p.Has(capSysAdmin) {
		d.ok("process.rights", "%s, with root privileges", where)
	} else {
		d.ok("process.rights", "%s, without root privileges; streams do not need them, but the ACS check, XDP capture and penstock audit do", where)
	}
	d.checkXDP()

	switch n := d.NATS; {
	case n.Error != "" && n.Default:
		d.add("nats", Warn, "no server answers at the default address; a producer would start an embedded server, which only this host can reach",
			"for streams between hosts, run `penstock serve --listen 0.0.0.0` on one host, and give its URL to every host as --nats")
	case n.Error != "":
		cut := max(strings.LastIndex(n.Error, ": "), 0) // the advice comes last
		d.add("nats", Fail, cmp.Or(n.Error[:cut], n.Error), strings.TrimPrefix(n.Error[cut:], ": "))
	case n.RoundTrip > 5*time.Millisecond:
		d.add("nats", Warn, fmt.Sprintf("server %s at %s, round trip %s; a freed slot takes that long to become available to the producer", n.Version, n.Server, shortDuration(n.RoundTrip)),
			"run a NATS server or leaf node near both ends, or give the ring more slots (--slots)")
	default:
		d.ok("nats", "server %s at %s, round trip %s", n.Version, n.Server, shortDuration(n.RoundTrip))
	}

	switch c := d.Clock; {
	case c == nil:
		d.add("clock", Unknown, "the kernel does not say whether the clock is synchronised", "run timedatectl or chronyc tracking")
	case c.Synchronized:
		d.ok("clock", "synchronised, with an error of at most %s according to the kernel", shortDuration(c.MaxError))
	default:
		d.add("clock", Warn, "not synchronised, so capture times from different hosts cannot be compared", "run NTP or PTP on each host (sudo apt-get install chrony)")
	}
}

// checkXDP never fails, because XDP only captures a sensor's packets, which an ordinary socket can do too.
func (d *diagnosis) checkXDP() {
	const id, without = "process.xdp", "; sensor packets can still be captured through an ordinary socket"
	var lacks []string
	for _, c := range []struct {
		name string
		has  bool
	}{
		{"NET_RAW", d.process.Has(capNetRaw)},
		{"NET_ADMIN", d.process.Has(capNetAdmin)},
		{"BPF", d.process.Has(capBPF) || d.process.Has(capSysAdmin)},
		{"IPC_LOCK", !d.process.MemlockBelow(packet.XDPBytes)},
	} {
		if !c.has {
			lacks = append(lacks, c.name)
		}
	}
	switch {
	case d.XDP != "ok" && d.XDP != "denied":
		d.add(id, Warn, "no AF_XDP socket: "+d.XDP+without, "for --xdp, boot a Linux kernel, 5.9 or later, built with CONFIG_XDP_SOCKETS")
	case gpudirect.VersionBefore(d.host.Kernel, 5, 9):
		d.add(id, Warn, "Linux "+d.host.Kernel+" is too old for --xdp"+without, "for --xdp, boot Linux 5.9 or later")
	case lacks != nil:
		docker := "--cap-add " + strings.Join(lacks, " --cap-add ")
		if slices.Contains(lacks, "BPF") {
			docker += "; Docker 20.10 takes SYS_ADMIN in place of BPF"
		}
		d.add(id, Warn, "--xdp needs the capabilities "+strings.Join(lacks, ", ")+without, "for --xdp, run the producer as root (docker: "+docker+")")
	case d.XDP == "denied":
		d.add(id, Warn, "a security policy refuses AF_XDP sockets"+without, "for --xdp, allow AF_XDP in the seccomp or AppArmor profile")
	default:
		d.ok(id, "AF_XDP sockets work, and this process has the capabilities that --xdp needs")
	}
}

func shortDuration(d time.Duration) string { return status.FormatTime(float64(d) / 1e3) }
