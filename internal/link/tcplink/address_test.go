package tcplink

import (
	"context"
	"crypto/ed25519"
	"crypto/tls"
	"encoding/json"
	"net"
	"slices"
	"strings"
	"testing"

	"github.com/penstock-go/penstock/internal/base/tlspin"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/linktest"
	"github.com/penstock-go/penstock/internal/link/sock"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

func TestTheDefaultAddressIsTheOneThatReachesNATS(t *testing.T) {
	for want, o := range map[string]link.Options{
		"127.0.0.1:0":     {},
		"[2001:db8::1]:0": {NATSAddress: "2001:db8::1"},
		"192.0.2.2:7":     {NATSAddress: "192.0.2.1", Listen: "192.0.2.2:7"},
	} {
		if got := listenAddress(o); got != want {
			t.Errorf("%+v listens on %s, not %s", o, got, want)
		}
	}
}

func TestAWildcardOffersTheAddressThatReachesNATSFirst(t *testing.T) {
	own := HostAddresses()
	last := own[len(own)-1]
	got := offerFor(&net.TCPAddr{IP: net.IPv6unspecified, Port: 7}, link.Options{NATSAddress: last})
	if got.Address != net.JoinHostPort(last, "7") || slices.Contains(got.Alternatives, got.Address) || 1+len(got.Alternatives) != min(len(own), maxAddresses) {
		t.Errorf("a host with %v offers %v", own, got)
	}
}

func TestAConsumerPassesOverAnotherProducerAndASilentAddress(t *testing.T) {
	silent, err := net.Listen("tcp", "127.0.0.1:0")
	testenv.NoError(t, err)
	defer silent.Close()
	other := listenWithAnotherKey(t)
	s := linktest.Setup{Kind: Kind, Consumer: link.Options{RequireEncrypted: true, Connections: 2}}
	p := linktest.NewPair(t, s, 2, 64)
	right := p.Listener.Offer().(offer).Address
	connect := func(o offer) error {
		s.Kind.Dial = func(ctx context.Context, _ json.RawMessage, join link.Join, ring link.Ring, options link.Options) (link.Receiver, link.Path, error) {
			text, _ := json.Marshal(o)
			return dial(ctx, text, join, ring, options)
		}
		return p.Connect(t, s)
	}
	if err := connect(offer{other, []string{other}}); err == nil || strings.Count(err.Error(), "not the producer that answered") != 2 {
		t.Errorf("with no right address: %v", err)
	}
	if err := connect(offer{other, []string{silent.Addr().String(), right}}); err != nil {
		t.Error(err)
	}
}

func listenWithAnotherKey(t *testing.T) (address string) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	testenv.NoError(t, err)
	config, err := tlspin.Server("another link", ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize)))
	testenv.NoError(t, err)
	listener := sock.NewListener(l, upgrade(toNobody, tls.Server, config), nil)
	t.Cleanup(func() { listener.Close() })
	return l.Addr().String()
}
