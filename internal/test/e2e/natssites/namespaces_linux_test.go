package natssites

import (
	"errors"
	"net"
	"os"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"

	pt "github.com/penstock-go/penstock/internal/packet/packettest"
	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

// These tests use default ports, so every process runs in a network namespace of the test's own.

func startIn(t *testing.T, host *pt.End, name string, args ...string) *proctest.Process {
	p := proctest.Command(t, name, args...)
	host.Do(func() { p.Start() })
	return p
}

func serveIn(t *testing.T, host *pt.End, config string) {
	self, err := os.Executable()
	testenv.NoError(t, err)
	p := proctest.Command(t, self).Env(serverConfig + "=" + tempFile(t, "nats.conf", config))
	host.Do(func() { p.Start() })
	p.AwaitLog("the server is ready")
}

func TestASurvivorTakesTheEmbeddedServerOver(t *testing.T) {
	t.Parallel()
	host := pt.NewWire(t, 1500, 1).Host
	producers := map[string]*proctest.Process{}
	for _, name := range []string{"a", "b", "c"} {
		producers[name] = startIn(t, host, "producer", append([]string{name}, pattern()[1:]...)...).AwaitLog("waiting for consumers")
	}
	// One server's producer ends in good order, and the next one's is killed.
	for _, signal := range []os.Signal{os.Interrupt, os.Kill} {
		proctest.Eventually(t, "a producer that embeds the server", func() bool {
			for name, p := range producers {
				if strings.Contains(p.Log(), "embeds one") {
					p.Signal(signal)
					p.Wait()
					delete(producers, name)
					return true
				}
			}
			return false
		})
		for name, p := range producers {
			startIn(t, host, "consumer", name, "--verify", "--frames", "3").Exits(0, "3 frames")
			neverSaid(t, p, "NATS is unreachable")
		}
	}
}

func TestACleanRunOnTheEmbeddedServerRaisesNoAlarm(t *testing.T) {
	t.Parallel()
	host := pt.NewWire(t, 1500, 1).Host
	once, follower := startIn(t, host, "consumer", "cam"), startIn(t, host, "consumer", "cam", "--follow")
	producer := startIn(t, host, "producer", pattern("--frames", "5", "--wait", "2")...).Exits(0, "embeds one")
	once.Exits(0, "5 frames")
	follower.AwaitLog("the next one will start another")
	for _, p := range []*proctest.Process{producer, once, follower} {
		neverSaid(t, p, "NATS is unreachable")
		neverSaid(t, p, "NATS reported an error")
	}
	startIn(t, host, "producer", pattern("--frames", "5")...).Exits(0, "embeds one")
}

func TestAProducerLeavesThePortOfARestartingServerAlone(t *testing.T) {
	t.Parallel()
	host := pt.NewWire(t, 1500, 1).Host
	server := startIn(t, host, "penstock", "serve").AwaitLog("NATS is running")
	producer := startIn(t, host, "producer", pattern()...).AwaitLog("waiting for consumers")
	server.Kill()
	producer.AwaitLog("NATS is unreachable")
	startIn(t, host, "penstock", "serve").AwaitLog("NATS is running")
	startIn(t, host, "consumer", "cam", "--frames", "3").Exits(0, "3 frames")
	neverSaid(t, producer, "embeds one")
}

func TestAProducerBehindALeafNode(t *testing.T) {
	t.Parallel()
	wire := pt.NewWire(t, 1500, 1)
	edge, core := wire.Sensor, wire.Host
	// Before the address that works, the edge has one that the core has too, one to which the core has no route,
	// and one whose packets vanish.
	for host, addresses := range map[*pt.End][]string{edge: {"172.17.0.1", "203.0.113.1", "198.51.100.1"}, core: {"172.17.0.1"}} {
		lo, err := host.Netlink.LinkByName("lo")
		testenv.NoError(t, err)
		for _, address := range addresses {
			testenv.NoError(t, host.Netlink.AddrAdd(lo, &netlink.Addr{IPNet: netlink.NewIPNet(net.ParseIP(address))}))
		}
	}
	nic, vanishing := core.Link.Attrs().Index, net.ParseIP("198.51.100.1")
	testenv.NoError(t, errors.Join(
		core.Netlink.RouteAdd(&netlink.Route{LinkIndex: nic, Dst: netlink.NewIPNet(vanishing)}),
		core.Netlink.NeighAdd(&netlink.Neigh{LinkIndex: nic, State: netlink.NUD_PERMANENT, IP: vanishing, HardwareAddr: net.HardwareAddr{2, 0, 0, 0, 0, 99}}),
	))
	serveIn(t, core, `listen: "127.0.0.1:4222", leafnodes {listen: "0.0.0.0:7422"}`)
	serveIn(t, edge, `listen: "127.0.0.1:4222", leafnodes {remotes: [{url: "nats://`+pt.Host.String()+`:7422"}]}`)
	consumer := func() *proctest.Process {
		return startIn(t, core, "consumer", "cam", "--link", "tcp", "--verify", "--frames", "3")
	}

	producer := startIn(t, edge, "producer", pattern()...)
	consumer().Exits(3, "leaf node", "--listen 0.0.0.0")
	for _, wildcard := range []string{"0.0.0.0", ":7000"} {
		producer.Signal(os.Interrupt)
		producer.Exits(0)
		producer = startIn(t, edge, "producer", pattern("--listen", wildcard)...)
		consumer().Exits(0, "3 frames")
	}
}
