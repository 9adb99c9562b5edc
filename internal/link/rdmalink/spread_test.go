package rdmalink

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/penstock-go/penstock/internal/driver/verbs"
	"github.com/penstock-go/penstock/internal/driver/verbs/verbstest"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/linktest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/rdma"
)

// portsAt returns a port for each address, named by its prefix and its place. A "!" marks one of a lower rank.
func portsAt(prefix, addresses string) (ports []offeredPort) {
	for i, text := range strings.Fields(addresses) {
		gid := rdma.GID{Addr: netip.MustParseAddr(strings.TrimSuffix(text, "!")), Type: rdma.RoCEv2}
		ports = append(ports, offeredPort{Name: fmt.Sprint(prefix, i), GIDs: []rdma.GID{gid}, Modes: []offeredMode{{link.Host, strings.Count(text, "!")}}})
	}
	return ports
}

// chooseRoute makes one stream's first choice, whose load stays until the test ends.
func chooseRoute(t *testing.T, local, remote []offeredPort, rejoin link.Rejoin) (route, bool) {
	d := &dialer{local: local, remote: remote, offer: offer{Load: 1}, options: link.Options{Rejoin: rejoin}, unclaim: func() {}}
	t.Cleanup(func() { d.unclaim() })
	return d.next()
}

func TestFourStreamsSpreadOverTheRoutesThatShouldWork(t *testing.T) {
	for name, c := range map[string]struct {
		consumer, producer, want string
		broken                   link.Path
	}{
		"a subnet for each NIC":       {consumer: "10.1.0.2 10.2.0.2", producer: "10.1.0.1 10.2.0.1", want: "c0-p0 c1-p1 c0-p0 c1-p1"},
		"in another order":            {consumer: "10.2.0.2 10.1.0.2", producer: "10.1.0.1 10.2.0.1", want: "c1-p0 c0-p1 c1-p0 c0-p1"},
		"one subnet":                  {consumer: "10.0.0.3", producer: "10.0.0.1 10.0.0.2", want: "c0-p0 c0-p1 c0-p0 c0-p1"},
		"one NIC at the producer":     {consumer: "10.0.0.2 10.0.0.3", producer: "10.0.0.1", want: "c0-p0 c1-p0 c0-p0 c1-p0"},
		"a subnet that one end lacks": {consumer: "10.2.0.2", producer: "10.1.0.1 10.2.0.1", want: "c0-p1 c0-p1 c0-p1 c0-p1"},
		"a slower NIC":                {consumer: "10.1.0.2 10.2.0.2!", producer: "10.1.0.1 10.2.0.1!", want: "c0-p0 c0-p0 c0-p0 c0-p0"},
		"a slower NIC after a break": {
			"10.1.0.2 10.2.0.2!", "10.1.0.1 10.2.0.1!", "c1-p1 c1-p1 c1-p1 c1-p1", link.Path{Link: link.RDMA, ConsumerNIC: "c0", ProducerNIC: "p0"},
		},
		"no other route after a break": {
			"10.2.0.2", "10.1.0.1 10.2.0.1", "c0-p1 c0-p1 c0-p1 c0-p1", link.Path{Link: link.RDMA, ConsumerNIC: "c0", ProducerNIC: "p1"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			var got []string
			remote := portsAt("p", c.producer)
			for range 4 {
				r, _ := chooseRoute(t, portsAt("c", c.consumer), remote, link.Rejoin{Broken: c.broken})
				remote[r.remote.Name[1]-'0'].Load++
				got = append(got, r.local.Name+"-"+r.remote.Name)
			}
			if strings.Join(got, " ") != c.want {
				t.Errorf("got %v, want %s", got, c.want)
			}
		})
	}
}

func TestATrialMovesOnlyToEvenTheLoad(t *testing.T) {
	local, remote := portsAt("c", "10.1.0.2 10.2.0.2"), portsAt("p", "10.1.0.1 10.2.0.1")
	rejoin := link.Rejoin{Trial: true, Open: link.Path{Link: link.RDMA, ConsumerNIC: "c1", ProducerNIC: "p1"}}
	for streams, want := range []bool{1: false, 2: true} {
		t.Run(fmt.Sprint(streams), func(t *testing.T) {
			t.Cleanup(receiving.claim(int64(streams), func(map[string]int64) string { return "c1" }))
			remote[1].Load = int64(streams)
			if r, moves := chooseRoute(t, local, remote, rejoin); moves != want {
				t.Errorf("with %d streams on one NIC, and none on the other, it chose %v", streams, r)
			}
		})
	}
}

// Each consumer is a process of its own, and all have their offers before any joins.
func TestConsumersThatAskAtOnceSpreadOverTheMockNICs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		verbstest.Install(t, verbstest.NewNIC("p0", "10.1.0.1"), verbstest.NewNIC("p1", "10.2.0.1"))
		l := linktest.NewPair(t, linktest.Setup{Kind: Kind}, 2, 64).Listener
		counts := map[string]int{}
		for range 8 {
			d := &dialer{local: portsAt("c", "10.1.0.2 10.2.0.2"), offer: l.(link.Reserver).Reserve().(offer), unclaim: func() {}}
			d.remote = d.offer.Ports
			r, _ := d.next()
			d.unclaim()
			counts[r.remote.Name]++
		}
		if counts["p0:1"] != 4 || counts["p1:1"] != 4 {
			t.Errorf("the consumers chose %v", counts)
		}
		time.Sleep(2 * joinExpectedFor)
		if o := l.(link.Reserver).Reserve().(offer); o.Ports[0].Load+o.Ports[1].Load != 0 {
			t.Errorf("consumers that never joined still count: %+v", o)
		}
	})
}

func TestOnlyFaultsThatMayPassAreOutagesOnMockNICs(t *testing.T) {
	for name, c := range map[string]struct {
		fault  func(r *rig)
		outage bool
	}{
		"port down":          {func(r *rig) { r.consumer.Ports[0].Attr.State = verbs.PortDown }, true},
		"cable cut":          {func(r *rig) { r.consumer.Ports[0].Cut = true }, true},
		"NIC removed":        {func(r *rig) { r.NICs = r.NICs[:1] }, true},
		"no locked memory":   {func(r *rig) { r.consumer.HostLimit = 1 }, false},
		"other kind of port": {func(r *rig) { *r.consumer = *verbstest.NewInfiniBandNIC("consumer0", 1) }, false},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			p := linktest.NewPair(t, r.Setup, 2, 64)
			r.Do(func() { c.fault(r) })
			if err := p.Connect(t, r.Setup); err == nil || errors.As(err, new(link.Outage)) != c.outage {
				t.Errorf("got %v", err)
			}
		})
	}
}

func TestAConsumerLearnsThatTheProducersMockPortIsDown(t *testing.T) {
	r := newRig(t)
	p := r.stream(t, 2, 64)
	check := func() error {
		return p.Receiver.(link.PortChecker).CheckPorts(testenv.Must(json.Marshal(p.Listener.Offer())))
	}
	testenv.NoError(t, check())
	r.Do(func() { r.producer.Ports[0].Attr.State = verbs.PortDown })
	eventually(t, func() bool { return check() != nil })
	wantWords(t, check().Error(), "at the producer", "producer0:1 is down")
}

// A consumer asks for an offer, and joins a second later.
func TestAHostWithSlowNICsAnswersFromItsLastReading(t *testing.T) {
	for took, want := range map[time.Duration]int{time.Millisecond: 2, 2 * time.Second: 1} {
		synctest.Test(t, func(t *testing.T) {
			var cache stateCache
			readings := 0
			for range 2 {
				cache.get(func() string { readings++; time.Sleep(took); return "" })
				time.Sleep(time.Second)
			}
			if readings != want {
				t.Errorf("the ports take %v to read, and were read %d times", took, readings)
			}
		})
	}
}

// The trial would even the producer's load, but the consumer's only NIC cannot register the ring a second time.
func TestATrialDoesNotFallBackToAWorseModeOnMock(t *testing.T) {
	const slots, slotSize = 4, 1 << 20
	second := verbstest.NewNIC("producer1", "192.0.2.3")
	r, _ := newGPURig(t, second)
	r.consumer.BAR1 = 3 * slots * slotSize / 2
	r.Producer.Device = ""
	p := r.stream(t, slots, slotSize)
	t.Cleanup(sending.claim(10, func(map[string]int64) string { return p.Path.ProducerNIC }))

	r.Consumer.Rejoin = link.Rejoin{Trial: true, Open: p.Path}
	if err := p.Connect(t, r.Setup); err == nil {
		t.Errorf("it moved from %v to %v", r.Consumer.Rejoin.Open, p.Path)
	}
	r.Do(func() { r.consumer.BAR1 = 0 })
	testenv.NoError(t, p.Connect(t, r.Setup))
	if open := r.Consumer.Rejoin.Open; p.Path.ProducerNIC == open.ProducerNIC || p.Path.Consumer != link.DMABuf {
		t.Errorf("with room in BAR1, it moved from %v to %v", open, p.Path)
	}
}

type countingDriver struct {
	verbs.Driver
	opens int
}

func (d *countingDriver) Open(name string) (verbs.Device, error) {
	d.opens++
	return d.Driver.Open(name)
}

func TestOffersDuringAnOutageDoNotEachOpenTheMockNIC(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		nic := verbstest.NewNIC("p0", "10.1.0.1")
		nic.Ports[0].Attr.State = verbs.PortDown
		driver := &countingDriver{Driver: verbstest.Install(t, nic)}
		t.Cleanup(verbs.Install(driver))
		l := linktest.NewPair(t, linktest.Setup{Kind: Kind, Producer: link.Options{AwaitPort: true}}, 2, 64).Listener
		l.Offer()
		before := driver.opens
		for range 10 {
			l.Offer()
		}
		if driver.opens != before {
			t.Errorf("ten offers at once opened it %d times", driver.opens-before)
		}
		nic.Ports[0].Attr.State = verbs.PortActive
		time.Sleep(time.Minute)
		if o := l.Offer().(offer); len(o.Ports) != 1 {
			t.Errorf("the port is up, but the offer is %+v", o)
		}
	})
}
