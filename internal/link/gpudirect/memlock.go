package gpudirect

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/penstock-go/penstock/internal/base/size"
	"github.com/penstock-go/penstock/internal/host/sysfs"
)

// CapIPCLock is the bit of the capability that lifts the locked-memory limit.
const CapIPCLock = 14

// Limits holds what decides how much memory this process may register. Host memory counts against the limit, and so does
// GPU memory in the peermem mode, because Linux checks the limit before it asks whose memory it is. A dma-buf does not count.
type Limits struct {
	Memlock      int // -1 for no limit
	MemlockKnown bool
	Capabilities uint64 // those that apply to the whole machine, so none inside a user namespace
}

var (
	memlockLine      = regexp.MustCompile(`Max locked memory +(\w+)`)
	capabilitiesLine = regexp.MustCompile(`CapEff:\s*(\w+)`)
	pinnedLine       = regexp.MustCompile(`VmPin:\s*(\d+) kB`)
)

func find(tree *sysfs.Tree, path, what string, line *regexp.Regexp) string {
	return tree.Digest(path, what, func(data []byte) string {
		if match := line.FindSubmatch(data); match != nil {
			return string(match[1])
		}
		return ""
	})
}

// ReadLimits reads this process's Limits from /proc.
func ReadLimits(tree *sysfs.Tree) (l Limits) {
	limit := find(tree, "/proc/self/limits", "memlock", memlockLine)
	n, err := strconv.Atoi(limit)
	l.Memlock, l.MemlockKnown = n, err == nil
	if limit == "unlimited" {
		l.Memlock, l.MemlockKnown = -1, true
	}
	l.Capabilities, _ = strconv.ParseUint(find(tree, "/proc/self/status", "CapEff", capabilitiesLine), 16, 64)
	if users := strings.Fields(tree.Read("/proc/self/uid_map")); len(users) > 2 && users[2] != "4294967295" {
		l.Capabilities = 0
	}
	return l
}

// Has reports whether the process has a capability.
func (l Limits) Has(capability int) bool { return l.Capabilities&(1<<capability) != 0 }

// MemlockBelow reports whether the process may not lock n bytes in all.
func (l Limits) MemlockBelow(n int) bool {
	return l.MemlockKnown && l.Memlock >= 0 && l.Memlock < n && !l.Has(CapIPCLock)
}

// A MemlockError says that a GPU's ring is over the locked-memory limit.
type MemlockError string

func (e MemlockError) Error() string { return string(e) }

// CheckMemlock returns a MemlockError if there is no room within the limit for a GPU's ring in the peermem mode.
func CheckMemlock(tree *sysfs.Tree, ringBytes int) error {
	kibibytes, _ := strconv.Atoi(find(tree, "/proc/self/status", "VmPin", pinnedLine))
	limits, pinned := ReadLimits(tree), kibibytes<<10
	if !limits.MemlockBelow(pinned + size.RoundUp(ringBytes, 4096)) {
		return nil
	}
	return MemlockError(fmt.Sprintf("peermem counts the GPU's ring of %s against the locked-memory limit of %s, of which %s is in use",
		size.String(ringBytes), size.String(limits.Memlock), size.String(pinned)))
}
