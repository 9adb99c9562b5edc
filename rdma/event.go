package rdma

import (
	"errors"
	"fmt"

	"github.com/penstock-go/penstock/internal/driver/verbs"
)

// connEvents lists the asynchronous events that end one connection.
var connEvents = map[verbs.EventType]error{
	verbs.EventCQError:   errors.New("rdma: the completion queue overran or failed"),
	verbs.EventQPFatal:   errors.New("rdma: the NIC aborted the connection; see the kernel's log"),
	verbs.EventQPRequest: errors.New("rdma: the peer sent an invalid request: the MTUs differ, or a message was too long"),
	verbs.EventQPAccess:  errors.New("rdma: the peer wrote with a wrong key, or outside a target region"),
}

// readEvents fails the connections that an asynchronous event affects. It is the only reader of the device's events.
func (p *Port) readEvents() {
	defer close(p.stopped)
	for {
		event, err := p.device.NextEvent()
		if err != nil {
			return
		}
		cause, fatal := connEvents[event.Type], event.Type == verbs.EventDeviceFatal
		if fatal {
			cause = fmt.Errorf("rdma: NIC %s failed; see the kernel's log", p.nicName)
		}
		p.mu.Lock()
		for c := range p.conns {
			if cause != nil && (fatal || event.QP == c.local.QPN || event.CQ == c.cq.ID()) {
				c.fail(cause)
			}
		}
		p.mu.Unlock()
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
