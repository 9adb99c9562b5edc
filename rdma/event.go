package rdma

import (
	"errors"
	"fmt"

	"github.com/penstock-go/penstock/internal/driver/verbs"
)

// An Event is news about a whole port. What concerns one connection comes as the error of [Conn.Wait].
type Event int

// The events of a port.
const (
	PortUp Event = iota + 1
	PortDown
	AddressChanged
	CardFailed // every connection has failed too; close the port
)

var eventWords = map[Event]string{
	PortUp: "the port became active", PortDown: "the port went down",
	AddressChanged: "the port's addresses changed", CardFailed: "the NIC failed",
}

func (e Event) String() string { return eventWords[e] }

// OnEvent sets the function that hears of the port's events. It is called on the port's goroutine,
// and must neither block nor close anything of this port.
func (p *Port) OnEvent(f func(Event)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.onEvent = f
}

var connEvents = map[verbs.EventType]error{
	verbs.EventCQError:   errors.New("rdma: the completion queue overran or failed"),
	verbs.EventQPFatal:   errors.New("rdma: the NIC gave up the connection; see the kernel's log"),
	verbs.EventQPRequest: errors.New("rdma: the peer sent an invalid request: the MTUs differ, or a message was too long"),
	verbs.EventQPAccess:  errors.New("rdma: the peer wrote with a wrong key, or outside a region that is open to it"),
}

var portEvents = map[verbs.EventType]Event{
	verbs.EventPortActive: PortUp, verbs.EventPortError: PortDown, verbs.EventDeviceFatal: CardFailed,
	verbs.EventGIDChange: AddressChanged, verbs.EventLIDChange: AddressChanged,
}

// readEvents is the context's only reader.
func (p *Port) readEvents() {
	defer close(p.stopped)
	for {
		event, err := p.device.NextEvent()
		if err != nil {
			return
		}
		news, cardWide := portEvents[event.Type], event.Type == verbs.EventDeviceFatal
		cause := connEvents[event.Type]
		if cardWide {
			cause = fmt.Errorf("rdma: NIC %s failed; see the kernel's log", p.name)
		}

		p.mu.Lock()
		for c := range p.conns {
			if cause != nil && (cardWide || event.QP == c.local.QPN || event.CQ == c.cq.ID()) {
				c.fail(cause)
			}
		}
		notify := p.onEvent
		p.mu.Unlock()

		if notify != nil && news != 0 && (cardWide || event.Port == p.number) {
			notify(news)
		}
	}
}

// watch starts or stops the delivery of events to c.
func (p *Port) watch(c *Conn, on bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if on {
		p.conns[c] = struct{}{}
	} else {
		delete(p.conns, c)
	}
}
