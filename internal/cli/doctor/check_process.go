package doctor

import (
	"bytes"
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/penstock-go/penstock/internal/base/size"
	"github.com/penstock-go/penstock/internal/host/sysfs"
	"github.com/penstock-go/penstock/internal/link/gpudirect"
	"github.com/penstock-go/penstock/internal/packet"
)

// The bits of the capabilities that matter.
const (
	capNetAdmin = 12
	capNetRaw   = 13
	capIPCLock  = 14
	capSysAdmin = 21
	capBPF      = 39
)

// A process is what this one is allowed, and where it runs.
type process struct {
	memlock      int // -1 for no limit
	memlockKnown bool
	capabilities uint64 // over the whole machine: none within a user namespace
	container    string
	virtual      bool
}

var (
	memlockLine      = regexp.MustCompile(`Max locked memory +(\w+)`)
	capabilitiesLine = regexp.MustCompile(`CapEff:\s*(\w+)`)
)

func readProcess(tree *sysfs.Tree) (p process) {
	find := func(path, what string, line *regexp.Regexp) string {
		return tree.Digest(path, what, func(data []byte) string {
			if match := line.FindSubmatch(data); match != nil {
				return string(match[1])
			}
			return ""
		})
	}
	limit := find("/proc/self/limits", "memlock", memlockLine)
	n, err := strconv.Atoi(limit)
	if p.memlock, p.memlockKnown = n, err == nil; limit == "unlimited" {
		p.memlock, p.memlockKnown = -1, true
	}
	p.capabilities, _ = strconv.ParseUint(find("/proc/self/status", "CapEff", capabilitiesLine), 16, 64)
	if users := strings.Fields(tree.Read("/proc/self/uid_map")); len(users) > 2 && users[2] != "4294967295" {
		p.capabilities = 0
	}
	for _, sign := range []struct{ path, name string }{
		{"/.dockerenv", "Docker"}, {"/run/.containerenv", "Podman"}, {"/.singularity.d", "Apptainer"}, {"/var/run/secrets/kubernetes.io", "Kubernetes"},
	} {
		if tree.Exists(sign.path) {
			p.container = sign.name
		}
	}
	// A pod may have no service account, but it has this variable. Nothing else of the environment is kept.
	if tree.Digest("/proc/self/environ", "kubernetes", contains("KUBERNETES_SERVICE_HOST=")) == "true" {
		p.container = "Kubernetes"
	}
	p.virtual = tree.Digest("/proc/cpuinfo", "hypervisor", contains(" hypervisor")) == "true"
	return p
}

func contains(text string) func([]byte) string {
	return func(data []byte) string { return strconv.FormatBool(bytes.Contains(data, []byte(text))) }
}

func (p process) has(capability int) bool { return p.capabilities&(1<<capability) != 0 }

func (p process) locksLessThan(n int) bool {
	return p.memlockKnown && p.memlock >= 0 && p.memlock < n && !p.has(capIPCLock)
}

// starved says that not even a trial would fit, and cramped that a ring of large frames might not.
func (p process) starved() bool { return p.locksLessThan(3 * gpudirect.TrialBytes) }
func (p process) cramped() bool { return p.locksLessThan(1 << 30) }

func (e *exam) checkProcess() {
	p := e.process
	switch text := "locked memory is limited to " + size.String(p.memlock); {
	case !p.memlockKnown:
		e.add("process.memlock", Unknown, "the locked-memory limit cannot be read", "see ulimit -l")
	case p.memlock < 0:
		e.ok("process.memlock", "locked memory has no limit")
	case p.has(capIPCLock):
		e.ok("process.memlock", "%s, but CAP_IPC_LOCK lifts that; a process without it has the limit", text)
	case p.starved():
		e.add("process.memlock", Fail, text+", too little for RDMA", gpudirect.FixMemlock)
	case p.cramped():
		e.add("process.memlock", Warn, text+", which bounds the host rings and staging buffers of the rdma link", gpudirect.FixMemlock)
	default:
		e.ok("process.memlock", "%s", text)
	}

	where := "on the host"
	if p.virtual {
		where = "in a virtual machine"
	}
	if p.container != "" {
		where = "in a container (" + p.container + ") " + where
	}
	if p.has(capSysAdmin) {
		e.ok("process.rights", "%s, with root's rights", where)
	} else {
		e.ok("process.rights", "%s, without root's rights, which streams do not need; root would add the check of ACS, XDP capture and penstock audit", where)
	}
	e.checkXDP()

	switch n := e.NATS; {
	case n.Error != "" && n.Default:
		e.add("nats", Warn, "no server answers at the default address; a producer would embed one, which serves this host only",
			"for streams between hosts, run `penstock serve --listen 0.0.0.0` on one, and give all its URL as --nats")
	case n.Error != "":
		cut := max(strings.LastIndex(n.Error, ": "), 0) // the advice comes last
		e.add("nats", Fail, cmp.Or(n.Error[:cut], n.Error), strings.TrimPrefix(n.Error[cut:], ": "))
	case n.RoundTrip > 5*time.Millisecond:
		e.add("nats", Warn, fmt.Sprintf("server %s at %s, round trip %s; each freed slot waits that long", n.Version, n.Server, brief(n.RoundTrip)),
			"run a NATS server or leaf node near both ends, or deepen the ring (--slots)")
	default:
		e.ok("nats", "server %s at %s, round trip %s", n.Version, n.Server, brief(n.RoundTrip))
	}

	switch c := e.Clock; {
	case c == nil:
		e.add("clock", Unknown, "the kernel does not say whether the clock is synchronised", "see timedatectl or chronyc tracking")
	case c.Synchronized:
		e.ok("clock", "synchronised, to within %s by the kernel's bound", brief(c.MaxError))
	default:
		e.add("clock", Warn, "not synchronised, so capture times from different hosts cannot be compared", "run NTP or PTP on each host (sudo apt-get install chrony)")
	}
}

// checkXDP only warns: XDP is for capturing a sensor's packets, which an ordinary socket can do too.
func (e *exam) checkXDP() {
	const id, without = "process.xdp", "; sensors' packets can still come through a socket"
	var lacks []string
	for _, c := range []struct {
		name string
		has  bool
	}{
		{"NET_RAW", e.process.has(capNetRaw)},
		{"NET_ADMIN", e.process.has(capNetAdmin)},
		{"BPF", e.process.has(capBPF) || e.process.has(capSysAdmin)},
		{"IPC_LOCK", !e.process.locksLessThan(packet.XDPBytes)},
	} {
		if !c.has {
			lacks = append(lacks, c.name)
		}
	}
	switch {
	case e.XDP != "ok" && e.XDP != "denied":
		e.add(id, Warn, "no AF_XDP socket: "+e.XDP+without, "for --xdp, boot a Linux kernel, 5.9 or later, built with CONFIG_XDP_SOCKETS")
	case gpudirect.Older(e.host.Kernel, 5, 9):
		e.add(id, Warn, "Linux "+e.host.Kernel+" is too old for --xdp"+without, "for --xdp, boot Linux 5.9 or later")
	case lacks != nil:
		docker := "--cap-add " + strings.Join(lacks, " --cap-add ")
		if slices.Contains(lacks, "BPF") {
			docker += "; Docker 20.10 takes SYS_ADMIN in place of BPF"
		}
		e.add(id, Warn, "--xdp needs the capabilities "+strings.Join(lacks, ", ")+without, "for --xdp, run the producer as root (docker: "+docker+")")
	case e.XDP == "denied":
		e.add(id, Warn, "a security policy refuses AF_XDP sockets"+without, "for --xdp, allow AF_XDP in the seccomp or AppArmor profile")
	default:
		e.ok(id, "AF_XDP sockets open, and the capabilities for --xdp are there")
	}
}

// brief gives a time in three digits.
func brief(d time.Duration) string {
	switch us := float64(d) / 1e3; {
	case us < 999.5:
		return fmt.Sprintf("%.3g µs", us)
	case us < 999.5e3:
		return fmt.Sprintf("%.3g ms", us/1e3)
	}
	return fmt.Sprintf("%.1f s", d.Seconds())
}
