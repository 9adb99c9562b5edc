package rdmalink

import (
	"testing"

	"github.com/penstock-go/penstock/internal/driver/verbs"
	"github.com/penstock-go/penstock/internal/driver/verbs/verbstest"
	"github.com/penstock-go/penstock/internal/host/pci"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/linktest"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

func TestLinkLocalGIDIsNotChosenAcrossARouter(t *testing.T) {
	const v1, v2 = verbs.GIDRoCEv1, verbs.GIDRoCEv2
	gid := verbstest.GID
	table := func(addrs ...string) []verbs.GID { return verbstest.NewNIC(addrs[0], addrs...).Ports[0].GIDs }
	for name, c := range map[string]struct {
		producer, consumer []verbs.GID
		why                string
	}{
		"IPv4":                   {table("192.0.2.1"), table("198.51.100.2"), "GID 3: RoCE v2 over IPv4"},
		"IPv6 only":              {table("2001:db8:1::1"), table("2001:db8:2::2"), "GID 3: RoCE v2 over IPv6"},
		"only one end with IPv4": {table("2001:db8:1::1"), table("198.51.100.2", "2001:db8:2::2"), "GID 5: RoCE v2 over IPv6"},
		"holes": {
			[]verbs.GID{gid(1, v2, "fe80::1"), gid(9, v2, "192.0.2.1")},
			[]verbs.GID{gid(1, v2, "fe80::2"), gid(4, v1, "198.51.100.2"), gid(7, v2, "198.51.100.2")}, "GID 7: RoCE v2 over IPv4",
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.producer.Ports[0].GIDs, r.consumer.Ports[0].GIDs, r.consumer.Ports[0].Segment = c.producer, c.consumer, 1
			wantWords(t, r.stream(t, 2, 64).Path.Why, c.why)
			r.consumerLog.want(t) // at the first try
		})
	}
}

func TestBadChoicesFailAtOnce(t *testing.T) {
	for words, o := range map[string]link.Options{
		"no GID with index 9; its GIDs, best first, are GID 3": {GIDIndex: new(9)},
		`no RDMA port "mlx5_9"; this machine has producer0:1`:  {Device: "mlx5_9"},
	} {
		t.Run(words, func(t *testing.T) {
			r := newRig(t)
			p := linktest.NewPair(t, r.Setup, 2, 64)
			r.Producer, r.Consumer = o, o
			_, atProducer := r.listen(t)
			for _, err := range []error{atProducer, p.Connect(t, r.Setup)} {
				if err == nil {
					t.Fatal("it was accepted")
				}
				wantWords(t, err.Error(), words)
			}
			if n := r.Counts().Requests; n > 0 {
				t.Errorf("%d requests went out", n)
			}
		})
	}
}

func TestForcedChoicesAreUsed(t *testing.T) {
	r := newRig(t)
	r.Consumer.GIDIndex, r.Consumer.TrafficClass, r.Producer.TrafficClass = new(2), new(106), new(106)
	wantWords(t, r.stream(t, 2, 64).Path.Why, "GID 2: RoCE v1")
	for _, p := range r.Paths() {
		if p.GIDIndex != 2 || p.TrafficClass != 106 {
			t.Errorf("path %+v", p)
		}
	}
	r.Producer.GIDIndex = new(3)
	if err := linktest.NewPair(t, r.Setup, 2, 64).Connect(t, r.Setup); err == nil {
		t.Error("RoCE v1 connected to v2")
	} else {
		wantWords(t, err.Error(), "consumer0:1: RoCE v1", "producer0:1: RoCE v2")
	}
}

// twoSockets is a server whose GPU is the mock, with a NIC at each distance from it.
func twoSockets(t *testing.T) map[pci.Distance]string {
	node := func(n string) [2]string { return [2]string{"numa_node", n} }
	const outer = "pci0000:00/0000:00:01.0/0000:01:00.0/"
	const inner = outer + "0000:02:00.0/0000:03:00.0/"
	mockPCI(t, map[string][2]string{
		inner + "0000:04:00.0/ffff:00:00.0":    node("0"),
		inner + "0000:04:01.0/0000:06:00.1":    node("0"),
		outer + "0000:02:01.0/0000:07:00.0":    node("0"),
		"pci0000:00/0000:00:02.0/0000:08:00.0": node("0"),
		"pci0000:40/0000:40:01.0/0000:41:00.0": node("0"),
		"pci0000:80/0000:80:01.0/0000:81:00.0": node("1"),
	})
	return map[pci.Distance]string{
		pci.PIX: "0000:06:00.1", pci.PXB: "0000:07:00.0", pci.PHB: "0000:08:00.0",
		pci.NODE: "0000:41:00.0", pci.SYS: "0000:81:00.0", pci.Unknown: "",
	}
}

func TestPCIDistance(t *testing.T) {
	for want, nic := range twoSockets(t) {
		if got := pci.Between(pci.Device{Tree: system(), Address: "ffff:00:00.0"}, pci.Device{Tree: system(), Address: nic}); got != want {
			t.Errorf("to %q: %v, want %v", nic, got, want)
		}
	}
}

func TestNearestReachableNICIsUsed(t *testing.T) {
	at := twoSockets(t)
	soft, near, nearest := verbstest.NewNIC("soft", "192.0.2.3"), verbstest.NewNIC("near", "192.0.2.4"), verbstest.NewNIC("nearest", "192.0.2.5")
	r, _ := newGPURig(t, soft, near, nearest)
	soft.Attr.Emulated = true
	r.consumer.Attr.PCIAddress, near.Attr.PCIAddress, nearest.Attr.PCIAddress = at[pci.SYS], at[pci.PHB], at[pci.PIX]

	r.Producer.Device, r.Consumer.Device = "", ""
	wantWords(t, r.stream(t, 2, 64).Path.Why, "nearest:1 (PIX to the GPU) to nearest:1 (PIX")
	r.Producer.Device = "producer0"
	r.Do(func() { nearest.Ports[0].Cut = true })
	wantWords(t, r.stream(t, 2, 64).Path.Why, "producer0:1 to near:1 (PHB")
	r.consumerLog.want(t, "to nearest:1 at 192.0.2.5|did not answer")
}

// Each of the producer's ports is cabled to one peer, and its first is not ours.
func TestProducersPortMatchesTheSubnet(t *testing.T) {
	at := twoSockets(t)
	other := verbstest.NewNIC("other", "198.51.100.1")
	r, _ := newGPURig(t, other)
	other.Attr.PCIAddress, other.Ports[0].Network = at[pci.PIX], 1
	r.Do(func() { r.NICs = []*verbstest.NIC{other, r.producer} })
	r.Producer.Device = ""
	p := linktest.NewPair(t, r.Setup, 2, 64)
	r.Do(func() { r.NICs = append(r.NICs, r.consumer) })
	testenv.NoError(t, p.Connect(t, r.Setup))
	wantWords(t, p.Path.Why, "producer0:1 to consumer0:1")
	round(t, p, 0)
}

func TestUnreachablePeerGivesUpAndLeavesNothingExposed(t *testing.T) {
	r := newRig(t)
	r.consumer.Ports[0].Network = 1
	err := linktest.NewPair(t, r.Setup, 2, 64).Connect(t, r.Setup)
	if err == nil {
		t.Fatal("it connected")
	}
	wantWords(t, err.Error(), "from producer0:1 at 192.0.2.1 to consumer0:1 at 192.0.2.2", "did not answer", "at fe80::")
	r.consumerLog.want(t) // the error says it all
	if c := r.Counts(); c.Exposed != 0 || c.QueuePairs != 0 {
		t.Errorf("counts %+v", c)
	}
}
