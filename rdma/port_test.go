package rdma_test

import (
	"testing"

	"github.com/penstock-go/penstock/internal/driver/verbs"
	"github.com/penstock-go/penstock/internal/driver/verbs/verbstest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/rdma"
)

func TestPortDescribesItself(t *testing.T) {
	everywhere(t, func(t *testing.T, port *rdma.Port) {
		info := testenv.Must(port.Info())
		testenv.NoError(t, info.Usable())
		if info.Name() != port.Name() || info.MTU < 256 || info.MaxMessage < 1<<20 || info.MaxDepth < 1024 ||
			(info.LinkLayer == "Ethernet") != (info.Netdev != "") || info.Emulated && info.PCIAddress != "" {
			t.Errorf("%+v", info)
		}
		if info.Device == "rxe0" && (!info.Emulated || !info.GIDs[0].Addr.Is4() || info.GIDs[0].Type != rdma.RoCEv2) {
			t.Errorf("Soft-RoCE: %+v", info)
		}
	})
}

func TestOpenChoosesAndExplains(t *testing.T) {
	down, soft, dual := verbstest.NewNIC("down"), verbstest.NewNIC("soft"), verbstest.NewNIC("dual")
	bare, unmanaged, iwarp := verbstest.NewNIC("bare"), verbstest.NewInfiniBandNIC("unmanaged", 0), verbstest.NewNIC("iwarp")
	down.Ports[0].Attr.State, unmanaged.Ports[0].Attr.State = verbs.PortDown, verbs.PortInit
	soft.Attr.Emulated, iwarp.Attr.IWarp, bare.Ports[0].GIDs = true, true, nil
	dual.Ports = append(down.Ports, dual.Ports...)
	fabric := verbstest.Install(t, iwarp, down, soft, dual, bare, unmanaged)

	for name, want := range map[string]string{"": "dual:2", "dual": "dual:2", "soft:1": "soft:1"} {
		if got := open(t, name).Name(); got != want {
			t.Errorf("Open(%q) chose %s, want %s", name, got, want)
		}
	}
	for name, words := range map[string]string{
		"dual:1": "is down: check its cable", "bare": "IP address", "unmanaged": "subnet manager", "dual:3": "has down:1, soft:1, dual:1",
	} {
		_, err := rdma.Open(name)
		wantError(t, err, nil, words)
	}
	fabric.Do(func() { fabric.NICs = fabric.NICs[:1] })
	_, err := rdma.Ports()
	wantError(t, err, rdma.ErrUnavailable, "iWARP")
	wantError(t, err, rdma.ErrNoNIC)
}

func withGIDs(t *testing.T, table ...verbs.GID) rdma.PortInfo {
	nic := verbstest.NewNIC("mock0")
	nic.Ports[0].GIDs = table
	verbstest.Install(t, nic)
	return testenv.Must(rdma.Ports())[0]
}

func TestRoutableGIDIsChosenOverLinkLocal(t *testing.T) {
	const v1, v2 = verbs.GIDRoCEv1, verbs.GIDRoCEv2
	gid := verbstest.GID
	for name, c := range map[string]struct {
		table []verbs.GID
		want  int
		why   string
	}{
		"usual":           {verbstest.NewNIC("x", "2001:db8::1", "192.0.2.1").Ports[0].GIDs, 5, "RoCE v2 over IPv4, which can be routed"},
		"IPv6 only":       {verbstest.NewNIC("x", "fd00::1").Ports[0].GIDs, 3, "RoCE v2 over IPv6, which can be routed"},
		"holes":           {[]verbs.GID{gid(1, v2, "fe80::1"), gid(2, v2, "::"), gid(6, v1, "192.0.2.1"), gid(11, v2, "192.0.2.1")}, 11, ""},
		"IPv4 link-local": {verbstest.NewNIC("x", "169.254.0.1", "2001:db8::1").Ports[0].GIDs, 5, ""},
		"no address":      {verbstest.NewNIC("x").Ports[0].GIDs, 1, "RoCE v2 with a link-local address, which no router forwards"},
		"v1 only":         {[]verbs.GID{gid(0, v1, "fe80::1"), gid(1, v1, "192.0.2.1")}, 1, "RoCE v1, which stays on its Ethernet segment"},
	} {
		t.Run(name, func(t *testing.T) {
			if got := withGIDs(t, c.table...).GIDs[0]; got.Index != c.want || c.why != "" && got.Why() != c.why {
				t.Errorf("chose %v: %s", got, got.Why())
			}
		})
	}
}

func TestGIDByIndex(t *testing.T) {
	info := withGIDs(t, verbstest.NewNIC("x", "192.0.2.1", "198.51.100.1", "2001:db8::1").Ports[0].GIDs...)
	if got := testenv.Must(info.GID(2)); got.Type != rdma.RoCEv1 {
		t.Errorf("index 2 is %v", got)
	}
	_, err := info.GID(8)
	wantError(t, err, nil, "index 8", "GID 3 (RoCE v2, 192.0.2.1)")
}
