package rdma_test

import (
	"errors"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/penstock-go/penstock/internal/host/hostmem"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/rdma"
)

// in calls f in a network namespace, or in this one if namespace is "".
func in[T any](namespace string, f func() (T, error)) T {
	result := make(chan T)
	go func() {
		if namespace != "" {
			runtime.LockOSThread() // and never unlocked, so that no other goroutine gets this thread
			file := must(os.Open("/run/netns/" + namespace))
			defer file.Close()
			check(unix.Setns(int(file.Fd()), unix.CLONE_NEWNET))
		}
		result <- must(f())
	}()
	return <-result
}

func hasAddress(info rdma.PortInfo, addr string) bool {
	return slices.ContainsFunc(info.GIDs, func(g rdma.GID) bool { return g.Addr.String() == addr })
}

// Soft-RoCE sends only from the first namespace, so this shows the choice of GID, but no traffic from a container.
func TestMacvlanContainersOnSoftRoCE(t *testing.T) {
	guest := testenv.InGuest(t)
	guest.AddNIC("shared", "198.18.0.1/24")
	guest.Run(`ip netns add bridged; for n in 2 3; do
		ip netns add pod$n; ip link add net1 netns pod$n link shared type macvlan
		ip -n pod$n addr add 198.18.0.$n/24 dev net1; ip -n pod$n link set net1 up; done
		until [ $(grep -l ffff:c612: /sys/class/infiniband/shared/ports/1/gids/? | wc -l) = 3 ]; do sleep 0.1; done`)
	defer guest.Run("for n in 2 3; do ip -n pod$n link delete net1; ip netns delete pod$n; done; ip netns delete bridged")
	port := open(t, "shared")

	addresses := map[string]string{"": "198.18.0.1", "pod2": "198.18.0.2", "pod3": "198.18.0.3"}
	for namespace, own := range addresses {
		info := in(namespace, port.Info)
		if info.Foreign || info.GIDs[0].Addr.String() != own {
			t.Errorf("namespace %q has %+v, want %s first", namespace, info, own)
		}
		for _, other := range addresses {
			if other != own && hasAddress(info, other) {
				t.Errorf("namespace %q has the address %s", namespace, other)
			}
		}
	}
	if info := in("bridged", port.Info); !info.Foreign || !hasAddress(info, "198.18.0.1") {
		t.Errorf("a namespace with no interface on the NIC has %+v", info)
	}
	guest.AddNIC("other", "198.18.3.1/24") // whatever the order of the list, the container's NIC is now neither first nor last
	chosen := in("pod2", func() (*rdma.Port, error) { return rdma.Open("") })
	testenv.NoError(t, chosen.Close())
	if chosen.Name() != "shared:1" {
		t.Errorf("of three ports, a container chose %s, on which it has no address", chosen.Name())
	}

	guest.Run("ip addr flush dev shared") // which leaves the GID that comes from its MAC address
	if info := in("", port.Info); info.Foreign || !info.GIDs[0].Addr.IsLinkLocalUnicast() {
		t.Errorf("without an address, the host has %+v", info)
	}
}

func TestLostARPReplyOnSoftRoCE(t *testing.T) {
	guest := testenv.InGuest(t)
	guest.AddNIC("lossy", "198.18.1.1/24")
	// The far end loses its first packet and no other. The second request is sent well after the kernel's first try has ended.
	guest.Run(`ip -n lossy addr add 198.18.1.2/24 dev far; tc -n lossy qdisc add dev far root netem loss gemodel 100% 0% 0% 100%
		echo 1400 >/proc/sys/net/ipv4/neigh/lossy/retrans_time_ms`)
	e := newEnd(open(t, "lossy"), rdma.ConnConfig{}, 1, rdma.Source)
	peer := e.Endpoint()
	peer.GID.Addr = netip.MustParseAddr("198.18.1.2")
	testenv.NoError(t, e.Connect(peer))
	if queue := guest.Run("tc -n lossy -s qdisc show dev far"); !strings.Contains(queue, "dropped 1,") {
		t.Errorf("no reply was lost:\n%s", queue)
	}

	peer.GID.Addr = netip.MustParseAddr("198.18.1.3")
	wantError(t, testenv.Must(e.domain.NewConn(rdma.ConnConfig{})).Connect(peer), syscall.ETIMEDOUT, "ARP on lossy")
}

// Soft-RoCE raises no event for its removal, which lasts until the port is closed.
func TestRemovedNICIsOpenedAgainOnSoftRoCE(t *testing.T) {
	guest := testenv.InGuest(t)
	guest.AddNIC("plugged", "198.18.2.1/24")
	old := open(t, "plugged")
	from, to := pair(t, old, rdma.ConnConfig{}, 64)
	ping(t, from, to)
	closed := make(chan error, 1)
	go func() {
		_, failure := to.next()
		closed <- errors.Join(failure, from.Close(), old.Close())
	}()
	guest.Run("rdma link delete plugged; rdma link add plugged type rxe netdev plugged")
	wantError(t, <-closed, rdma.ErrNICFailed, "plugged")

	from, to = pair(t, open(t, "plugged"), rdma.ConnConfig{}, 64)
	ping(t, from, to)
}

// A kernel before 5.12 corrupts registered memory that a fork shares. The guest's kernel is newer, so this hides that from
// libibverbs, and shows that a child then has no share in the memory.
func TestForkLeavesRegisteredMemoryOnSoftRoCE(t *testing.T) {
	testenv.InGuest(t)
	if !testenv.Rerun(t, func() []string { return nil }) {
		return
	}
	withoutRDMANetlink(t)
	from, to := pair(t, open(t, ""), rdma.ConnConfig{}, 4096)
	unregistered := testenv.Must(hostmem.Map(4096))
	if forkHas(from.region.Bytes()) || !forkHas(unregistered) {
		t.Error("a child must have all memory but the registered")
	}
	copy(from.region.Bytes(), "after the fork")
	testenv.NoError(t, from.Write(1, rdma.Write{From: from.region, Len: 14, To: to.region.Remote()}))
	if from.want(t, rdma.Written, 1, 0); string(to.region.Bytes()[:14]) != "after the fork" {
		t.Error("the NIC sent old bytes")
	}
}

// withoutRDMANetlink takes from this process the socket on which libibverbs asks whether the kernel copies pinned pages.
func withoutRDMANetlink(t *testing.T) {
	const load, unless, result = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, unix.BPF_RET | unix.BPF_K
	const number, thirdArgument = 0, 32 // in struct seccomp_data
	filter := []unix.SockFilter{
		{Code: load, K: number},
		{Code: unless, K: unix.SYS_SOCKET, Jf: 3},
		{Code: load, K: thirdArgument},
		{Code: unless, K: unix.NETLINK_RDMA, Jf: 1},
		{Code: result, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EPROTONOSUPPORT)},
		{Code: result, K: unix.SECCOMP_RET_ALLOW},
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_TSYNC, uintptr(unsafe.Pointer(&program))); errno != 0 {
		t.Fatal(errno)
	}
}

// forkHas forks as Python does, and reports whether the child has the memory.
func forkHas(memory []byte) bool {
	var status syscall.WaitStatus
	must(syscall.Wait4(forkAndCheck(hostmem.Addr(memory), uintptr(len(memory))), &status, 0, nil))
	return status == 0
}

// The child has no Go runtime, so it makes only raw system calls.
//
//go:nosplit
//go:norace
func forkAndCheck(addr, size uintptr) (pid int) {
	child, _, _ := syscall.RawSyscall(syscall.SYS_CLONE, uintptr(syscall.SIGCHLD), 0, 0)
	if child == 0 {
		_, _, errno := syscall.RawSyscall(syscall.SYS_MSYNC, addr, size, syscall.MS_ASYNC)
		_, _, _ = syscall.RawSyscall(syscall.SYS_EXIT_GROUP, uintptr(errno), 0, 0)
	}
	return int(child)
}
