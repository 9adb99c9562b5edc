package rdmalink

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/penstock-go/penstock/internal/driver/verbs/verbstest"
	"github.com/penstock-go/penstock/internal/host/pci"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/linktest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/rdma"
)

// These tests are situations of real sites. docs/internals/testing.md lists them by symptom.

// mockFile adds a file to the tree of the last mockPCI.
func mockFile(t *testing.T, name, text string) {
	path := filepath.Join(mockRoot, name)
	testenv.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
	testenv.NoError(t, os.WriteFile(path, []byte(text+"\n"), 0o644))
}

func mockRate(t *testing.T, nic, rate string) {
	mockFile(t, "sys/class/infiniband/"+nic+"/ports/1/rate", rate)
}

func wantPath(t *testing.T, p link.Path, want string) {
	t.Helper()
	if got := fmt.Sprintf("%s %s to %s %s", p.ProducerNIC, p.Producer, p.ConsumerNIC, p.Consumer); got != want {
		t.Errorf("the path is %s, want %s: %s", got, want, p.Why)
	}
}

func TestFastNICComesBeforeANearManagementNICOnMock(t *testing.T) {
	at := twoSockets(t)
	r, _ := newGPURig(t)
	management, fast := r.producer, r.consumer
	management.Attr.PCIAddress, fast.Attr.PCIAddress = at[pci.PIX], at[pci.NODE]
	mockRate(t, management.Name, "25 Gb/sec (1X EDR)")
	mockRate(t, fast.Name, "200 Gb/sec (4X HDR)")
	r.Producer.Device, r.Consumer.Device = "", ""
	wantPath(t, r.stream(t, 2, 64).Path, "consumer0:1 dmabuf to consumer0:1 dmabuf")
}

func TestEveryPortIsTriedBeforeStagingOnMock(t *testing.T) {
	for name, onlyStages := range map[string]func(*verbstest.NIC){
		"it cannot register": func(nic *verbstest.NIC) { nic.NoDMABuf, nic.NoPeerMem = true, true },
		"it fails the probe": func(nic *verbstest.NIC) {
			nic.Faults = map[verbstest.Method]verbstest.Fault{verbstest.DMABuf: verbstest.Silent, verbstest.PeerMem: verbstest.Loud}
		},
	} {
		t.Run(name, func(t *testing.T) {
			at := twoSockets(t)
			r, _ := newGPURig(t)
			near, far := r.producer, r.consumer
			near.Attr.PCIAddress, far.Attr.PCIAddress = at[pci.PIX], at[pci.SYS]
			onlyStages(near)
			r.Producer.Device, r.Consumer.Device = "", ""
			wantPath(t, r.stream(t, 2, 64).Path, "consumer0:1 dmabuf to consumer0:1 dmabuf")
		})
	}
}

func TestPeerMemRingOverTheMemlockLimitOnMock(t *testing.T) {
	mockPCI(t, nil)
	mockFile(t, "proc/self/limits", "Max locked memory         4194304              4194304              bytes")
	mockFile(t, "proc/self/status", "VmPin:\t    2048 kB\nCapEff:\t0000000000000000")
	r, _ := newGPURig(t)
	r.withModes(r.From.Device(), link.Host, link.PeerMem).consumer.HostLimit = 2 << 20 // what is left
	if err := linktest.NewPair(t, r.Setup, 3, 1<<20).Connect(t, r.Setup); err == nil {
		t.Fatal("it connected, although not even a staging buffer fits")
	}
	r.consumerLog.want(t, "no dmabuf", "no peermem|ring of 3 MiB|locked-memory limit of 4 MiB|2 MiB is in use|ulimit -l")

	r.Do(func() { r.consumer.NoDMABuf = false }) // a dma-buf does not count
	wantPath(t, linktest.Connected(t, r.Setup, 3, 1<<20).Path, "producer0:1 host to consumer0:1 dmabuf")

	// With CAP_IPC_LOCK there is no limit, so the same errno means BAR1.
	mockFile(t, "proc/self/status", "CapEff:\t0000000000004000")
	r.Do(func() { r.consumer.HostLimit, r.consumer.BAR1 = 0, 4<<20 })
	if why := linktest.Connected(t, r.Setup, 3, 1<<20).Path.Why; strings.Contains(why, "locked") || !strings.Contains(why, "BAR1") {
		t.Errorf("the reason is %q", why)
	}
}

func TestRDMAModePicksTheModeOnMock(t *testing.T) {
	r, _ := newGPURig(t)
	for _, c := range [][3]string{
		{link.Staged, "", "staged to consumer0:1 dmabuf"},
		{link.PeerMem, link.Staged, "peermem to consumer0:1 staged"},
		{link.Direct, link.PeerMem, "dmabuf to consumer0:1 peermem"},
	} {
		r.Producer.RDMAMode, r.Consumer.RDMAMode = c[0], c[1]
		p := linktest.Connected(t, r.Setup, 2, 5000)
		wantPath(t, p.Path, "producer0:1 "+c[2])
		round(t, p, 0)
	}
	r.producerLog.want(t) // a choice is no fallback
	r.consumerLog.want(t)

	r.Do(func() { r.consumer.NoDMABuf, r.consumer.NoPeerMem = true, true })
	r.Consumer.RDMAMode = link.Direct
	wantWords(t, fmt.Sprint(linktest.NewPair(t, r.Setup, 2, 64).Connect(t, r.Setup)), "no dmabuf", "no peermem")
}

func TestPartitionAndServiceLevelReachEveryQueuePairOnMock(t *testing.T) {
	outside := verbstest.NewInfiniBandNIC("outside", 3)
	r := newRig(t, outside)
	r.NICs = []*verbstest.NIC{outside, r.producer, r.consumer}
	for i, nic := range r.NICs[1:] {
		nic.Ports = verbstest.NewInfiniBandNIC("", uint16(1+i)).Ports
		nic.Ports[0].PKeys = []uint16{0xffff, 0x8001, 0x8002}
	}
	r.Producer.Device = "" // so that only the partition rules a port out
	r.Producer.PKey, r.Consumer.PKey, r.Producer.ServiceLevel, r.Consumer.ServiceLevel = 0x8002, 0x0002, 9, 9
	r.stream(t, 2, 64)
	r.producerLog.want(t)
	r.consumerLog.want(t)
	for _, p := range r.Paths() {
		if p.PKeyIndex != 2 || p.ServiceLevel != 9 {
			t.Errorf("path %+v", p)
		}
	}
	r.Producer.PKey = 0x8003
	_, err := r.listen(t)
	wantWords(t, fmt.Sprint(err), "producer0:1 is not in partition 0x8003", "[0xffff 0x8001 0x8002]")
}

func TestEthernetHasNoPartitionsAndEightLevelsOnMock(t *testing.T) {
	r := newRig(t)
	for words, o := range map[string]link.Options{"leave out --pkey": {PKey: 1}, "--service-level from 0 to 7": {ServiceLevel: 8}} {
		r.Producer = o
		_, err := r.listen(t)
		wantWords(t, fmt.Sprint(err), words)
	}
}

func TestOnlyRegistrationsInUseTakeBAR1OnMock(t *testing.T) {
	const slots, slotSize = 4, 1 << 20
	t.Run("modes", func(t *testing.T) {
		r, _ := newGPURig(t)
		r.producer.BAR1 = 3 * slots * slotSize / 2 // room for the ring once
		r.producer.Faults, r.Want.Producer = map[verbstest.Method]verbstest.Fault{verbstest.DMABuf: verbstest.Silent}, link.PeerMem
		r.stream(t, slots, slotSize)
	})
	t.Run("ports", func(t *testing.T) {
		at := twoSockets(t)
		dead := verbstest.NewNIC("dead", "198.51.100.1")
		r, _ := newGPURig(t, dead)
		dead.Attr.PCIAddress, dead.Ports[0].Cut = at[pci.PIX], true
		alone := r.stream(t, slots, slotSize)
		testenv.NoError(t, errors.Join(alone.Sender.Close(), alone.Receiver.Close()))
		idle := r.Counts().MRs
		testenv.NoError(t, alone.Connect(t, r.Setup))
		one := r.Counts().MRs // of a producer and a consumer that have tried only one port
		if idle == 0 {
			t.Error("the next consumer would have to wait for a registration")
		}

		r.Producer.Device = ""
		r.stream(t, slots, slotSize)
		r.consumerLog.want(t, "from dead:1|did not answer")
		if n := r.Counts().MRs - one; n != one {
			t.Errorf("%d registrations after a dead port was tried, and %d without", n, one)
		}
	})
}

// pinnedBytes is what the kernel counts against the locked-memory limit.
func pinnedBytes() int {
	status := testenv.Must(os.ReadFile("/proc/self/status"))
	return testenv.Must(strconv.Atoi(string(regexp.MustCompile(`VmPin:\s*(\d+)`).FindSubmatch(status)[1]))) << 10
}

func TestOnlyThePortInUsePinsTheRingOnSoftRoCE(t *testing.T) {
	guest := testenv.InGuest(t)
	guest.AddNIC("one", "198.18.0.1/24")
	guest.AddNIC("two", "198.19.0.1/24")
	const slots, slotSize = 8, 1 << 20
	before, s := pinnedBytes(), linktest.Setup{Kind: Kind}
	p := linktest.NewPair(t, s, slots, slotSize)
	for _, nic := range []string{"two", "one", "rxe0"} {
		s.Consumer.Device = nic
		testenv.NoError(t, p.Connect(t, s))
		wantPath(t, p.Path, fmt.Sprintf("%s:1 host to %[1]s:1 host", nic))
		round(t, p, 0)
		if rings := (pinnedBytes() - before) / (slots * slotSize); rings != 2 {
			t.Errorf("on %s, %d rings are pinned, want the producer's and the consumer's", nic, rings)
		}
		testenv.NoError(t, errors.Join(p.Sender.Close(), p.Receiver.Close()))
	}
}

var errDialTimeout = errors.New("the caller's time-out, after which it dials again")

// dialDeadRoutes dials a producer that has eight ports, at the addresses after first. It answers joins, but no packet.
func dialDeadRoutes(ctx context.Context, t *testing.T, s linktest.Setup, first string, onJoin func()) {
	var o offer
	for addr := netip.MustParseAddr(first).Next(); len(o.Ports) < 8; addr = addr.Next() {
		o.Ports = append(o.Ports, offeredPort{
			Name: fmt.Sprintf("far%d:1", len(o.Ports)), GIDs: []rdma.GID{{Addr: addr, Type: rdma.RoCEv2}}, Modes: []offeredMode{{Mode: link.Host}},
		})
	}
	join := func(_ context.Context, q, into any) error {
		onJoin()
		far := rdma.Endpoint{GID: q.(request).GID, QPN: 17, MTU: 1024, MaxMessage: 1 << 20}
		*into.(*reply) = reply{endpoints: endpoints{far, far}, Mode: link.Host, Nonce: make([]byte, nonceSize)}
		return nil
	}
	s.Consumer.OnFallback = func(string) {}
	_, _, err := dial(ctx, testenv.Must(json.Marshal(o)), join, linktest.NewPair(t, s, 2, 64).Ring, s.Consumer)
	if !errors.Is(err, rdma.RetryExceeded) || errors.Is(err, errDialTimeout) || !errors.Is(err, errNoTime) || !errors.As(err, new(link.Outage)) {
		t.Errorf("the error is %v", err)
	}
}

func TestEightDeadRoutesFallBackWithinOneTimeoutOnMock(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		r.RetryTimeout = 7 * 537 * time.Millisecond // a ConnectX waits no less for each of its seven tries
		r.consumer.Attr.Emulated = true             // so that no wait spins, which would stop the test's clock
		ctx, cancel := context.WithTimeoutCause(t.Context(), 30*time.Second, errDialTimeout)
		defer cancel()
		joins := 0
		dialDeadRoutes(ctx, t, r.Setup, "192.0.2.10", func() { joins++ })
		if ctx.Err() != nil || joins != 7 {
			t.Errorf("%d routes were tried, and seven fit: %v", joins, ctx.Err())
		}
	})
}

// Here the time runs out in the middle of a route.
func TestDeadRoutesFallBackOnSoftRoCE(t *testing.T) {
	guest := testenv.InGuest(t)
	guest.AddNIC("lonely", "198.18.0.1/24")
	guest.Run("for i in 2 3 4 5 6 7 8 9; do ip neigh add 198.18.0.$i lladdr 02:00:00:00:00:0$i dev lonely; done")
	ctx, cancel := context.WithCancelCause(t.Context())
	defer cancel(nil)
	joins := 0
	dialDeadRoutes(ctx, t, linktest.Setup{Kind: Kind, Consumer: link.Options{Device: "lonely"}}, "198.18.0.1", func() {
		if joins++; joins == 2 {
			cancel(errDialTimeout)
		}
	})
}
