package rdmalink

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/penstock-go/penstock/internal/link/gpudirect"
	"github.com/penstock-go/penstock/rdma"
)

// joinExpectedFor is how long a reservation counts as load, unless a connection takes its place.
const joinExpectedFor = 2 * time.Second

// A stateCache spares most offers a reading of the ports. That opens every NIC, which takes seconds on a host with many virtual
// functions, and a consumer on any link waits only one for its offer. So the slower a reading is, the longer it is reused.
type stateCache struct {
	mu       sync.Mutex
	text     string
	readings int
	read     time.Time
	reuseFor time.Duration
}

var portStates stateCache

// get returns the newest reading, and its number.
func (c *stateCache) get(read func() string) (text string, reading int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if start := time.Now(); start.Sub(c.read).Abs() >= c.reuseFor {
		c.text, c.readings = read(), c.readings+1
		c.read = time.Now()
		c.reuseFor = min(max(4*c.read.Sub(start), 200*time.Millisecond), 10*time.Second)
	}
	return c.text, c.readings
}

// readPortStates returns a text that changes when a port or one of its addresses comes or goes.
func readPortStates() string {
	ports, _ := rdma.Ports() // the error is found again, and reported, when they are ranked
	return fmt.Sprint(ports)
}

// Offer implements link.Listener. It lists the ports that are usable now, with their loads.
func (l *listener) Offer() any { return l.offer() }

func (l *listener) offer() offer {
	states, reading := portStates.get(readPortStates)
	l.mu.Lock()
	defer l.mu.Unlock()
	if states != l.portStates && reading != l.rankedAt { // ranking reads the ports too, so it is as rare as a reading
		l.rankedAt = reading
		l.rankPorts()
	}
	o := offer{Ports: slices.Clone(l.ports), Load: l.load(), Unusable: l.unusable, ZeroCopy: l.options.RequireZeroCopy}
	for i, p := range o.Ports {
		o.Ports[i].Load = sending.of(p.Name)
	}
	return o
}

func (l *listener) load() int64 { return min(max(l.options.Load, 1), maxLoad) }

// An expectedJoin is the load that Reserve has claimed.
type expectedJoin struct {
	port    string
	release func()
}

// Reserve implements link.Reserver. Consumers in different processes cannot see each other, so all that asked at once would
// choose the same port. Each therefore counts as load, for a while, on the port that it should choose: the first of the best
// that has least.
func (l *listener) Reserve() any {
	o, e := l.offer(), new(expectedJoin)
	if len(o.Ports) == 0 {
		return o
	}
	e.release = expected.claim(o.Load, func(loads map[string]int64) string {
		for i, p := range o.Ports {
			o.Ports[i].Load = sending.of(p.Name) + loads[p.Name]
		}
		e.port = slices.MinFunc(o.Ports, func(a, b offeredPort) int {
			return cmp.Or(cmp.Compare(a.rank(), b.rank()), cmp.Compare(a.Load, b.Load))
		}).Name
		return e.port
	})
	l.mu.Lock()
	defer l.mu.Unlock()
	l.expected = append(l.expected, e)
	time.AfterFunc(joinExpectedFor, func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.stopExpecting(slices.Index(l.expected, e))
	})
	return o
}

// stopExpecting releases one of the expected joins, if it exists. The caller holds the lock.
func (l *listener) stopExpecting(i int) {
	if i >= 0 && i < len(l.expected) {
		l.expected[i].release()
		l.expected = slices.Delete(l.expected, i, i+1)
	}
}

// claim counts a connection as load on its port, in place of a join that was expected there or else anywhere.
func (l *listener) claim(port string) (release func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	release = sending.claim(l.load(), func(map[string]int64) string { return port })
	l.stopExpecting(max(slices.IndexFunc(l.expected, func(e *expectedJoin) bool { return e.port == port }), 0))
	return release
}

// rankPorts replaces the ports to offer. The caller holds the lock.
func (l *listener) rankPorts() {
	selector, err := gpudirect.NewSelector(system(), l.source.Buffer.Memory(), l.options)
	if err != nil {
		l.ports, l.unusable, l.portStates = nil, err.Error(), ""
		return
	}
	l.useSelector(selector)
}

// useSelector leaves out the choices that failed at start-up.
func (l *listener) useSelector(selector *gpudirect.Selector) {
	l.selector, l.ports, l.unusable = selector, portsOf(selector.Choices), selector.Unusable.Error()
	l.portStates = fmt.Sprint(selector.Seen)
	for _, c := range l.failed {
		l.ports = ruleOut(l.ports, c.Port.Name(), c.Mode)
	}
}

// CheckPorts implements link.PortChecker.
func (r *receiver) CheckPorts(text json.RawMessage) error {
	if err := portFault(r.port); err != nil {
		return err
	}
	o, err := parseOffer(text)
	if err == nil && o.Unusable != "" && !slices.ContainsFunc(o.Ports, func(p offeredPort) bool { return p.Name == r.peerPort }) {
		return fmt.Errorf("at the producer: %s", o.Unusable)
	}
	return nil
}
