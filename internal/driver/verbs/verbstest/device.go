package verbstest

import (
	"cmp"
	"os"
	"slices"
	"sync"
	"syscall"

	"github.com/penstock-go/penstock/internal/base/fifo"
	"github.com/penstock-go/penstock/internal/driver/verbs"
)

type device struct {
	object
	nic        *NIC
	events     fifo.Queue[verbs.Event]
	eventAdded sync.Cond
	readers    int
	stopped    bool
	removed    bool          // calls that enter the kernel fail
	destroyed  chan struct{} // closed once the kernel has destroyed a removed NIC's objects
}

func (d *device) gone() error {
	if d.removed {
		return syscall.EIO
	}
	return nil
}

func (d *device) isDestroyed() bool {
	select {
	case <-d.destroyed:
		return true
	default:
		return false
	}
}

func (d *device) Attr() (verbs.DeviceAttr, error) {
	d.f.mu.Lock()
	defer d.f.mu.Unlock()
	attr := d.nic.Attr
	attr.Ports = len(d.nic.Ports)
	return attr, d.checkKernel()
}

func (d *device) port(number int) (*Port, error) {
	if number < 1 || number > len(d.nic.Ports) {
		return &Port{}, syscall.EINVAL
	}
	return d.nic.Ports[number-1], d.checkKernel()
}

func (d *device) Port(number int) (verbs.PortAttr, error) {
	d.f.mu.Lock()
	defer d.f.mu.Unlock()
	p, err := d.port(number)
	attr := p.Attr
	attr.PKeys = max(len(p.PKeys), 128)
	return attr, err
}

func (d *device) PKey(number, index int) (uint16, error) {
	d.f.mu.Lock()
	defer d.f.mu.Unlock()
	d.f.counts.PKeyReads++
	p, err := d.port(number)
	return p.pkey(index), err
}

func (p *Port) pkey(index int) uint16 {
	switch {
	case p.PKeys == nil && index == 0:
		return 0xffff
	case index < len(p.PKeys):
		return p.PKeys[index]
	}
	return 0
}

func (d *device) GIDs(number int) ([]verbs.GID, error) {
	d.f.mu.Lock()
	defer d.f.mu.Unlock()
	p, err := d.port(number)
	gids := slices.Clone(p.GIDs)
	for i := range gids {
		if gids[i].Foreign && d.nic.OFED {
			gids[i].Netdev = ""
		}
	}
	return gids, err
}

func (d *device) raise(event verbs.Event) {
	d.events.Push(event)
	d.eventAdded.Signal()
}

func (d *device) NextEvent() (verbs.Event, error) {
	d.f.mu.Lock()
	defer d.f.mu.Unlock()
	if d.readers > 0 {
		return verbs.Event{}, d.f.misused(syscall.EBUSY, "a context has two readers of events")
	}
	d.readers++
	for d.events.Len() == 0 && !d.stopped {
		d.eventAdded.Wait()
	}
	d.readers--
	if d.stopped {
		return verbs.Event{}, os.ErrDeadlineExceeded
	}
	return d.events.Pop(), nil
}

func (d *device) StopEvents() {
	d.f.mu.Lock()
	defer d.f.mu.Unlock()
	d.stopped = true
	d.eventAdded.Signal()
}

func (d *device) Close() error {
	d.f.mu.Lock()
	defer d.f.mu.Unlock()
	if d.readers > 0 {
		return d.f.misused(syscall.EBUSY, "a device was closed while NextEvent was waiting")
	}
	err := d.close()
	d.f.contexts = slices.DeleteFunc(d.f.contexts, func(d *device) bool { return d.closed })
	return err
}

type completionQueue struct {
	object
	device   *device
	id       uintptr
	size     int
	entries  fifo.Queue[completion]
	overrun  bool
	armed    bool
	sleeping bool
	notified chan struct{}
}

// A completion from a send queue frees that queue's entries up to its own, but only once it is polled.
type completion struct {
	verbs.WC
	qp      *queuePair
	receive bool
	retires uint64
}

func (d *device) CreateCQ(entries int) (verbs.CQ, error) {
	d.f.mu.Lock()
	defer d.f.mu.Unlock()
	if err := d.checkKernel(); err != nil {
		return nil, err
	}
	if entries < 1 || entries > d.nic.Attr.MaxCQE {
		return nil, syscall.EINVAL
	}
	cq := &completionQueue{device: d, id: uintptr(d.f.newID()), size: entries, notified: make(chan struct{}, 1)}
	cq.open(d.f, "completion queue", &d.f.counts.CQs, &d.object)
	return cq, nil
}

func (cq *completionQueue) ID() uintptr { return cq.id }

func (cq *completionQueue) add(c completion) {
	switch {
	case cq.overrun, cq.device.isDestroyed():
	case cq.entries.Len() == cq.size:
		cq.overrun = true
		_ = cq.f.misused(0, "a completion queue of %d entries overran", cq.size)
		cq.device.raise(verbs.Event{Type: verbs.EventCQError, About: cq.id})
	default:
		cq.entries.Push(c)
		if cq.armed {
			cq.armed = false
			cq.Wake()
		}
	}
}

func (cq *completionQueue) Poll(into []verbs.WC) (n int, err error) {
	cq.f.mu.Lock()
	defer cq.f.mu.Unlock()
	if cq.check() != nil || cq.overrun {
		return 0, syscall.EIO
	}
	for ; n < len(into) && cq.entries.Len() > 0; n++ {
		c := cq.entries.Pop()
		into[n] = c.WC
		if c.receive {
			c.qp.receivesHeld--
		} else {
			c.qp.retired = c.retires
		}
	}
	return n, nil
}

// Arm, as on a NIC, does not notify of completions that are there already.
func (cq *completionQueue) Arm() error {
	cq.f.mu.Lock()
	defer cq.f.mu.Unlock()
	cq.armed = true
	return cq.check()
}

func (cq *completionQueue) Sleep() error {
	cq.f.mu.Lock()
	defer cq.f.mu.Unlock()
	if err := cq.check(); err != nil {
		return err
	}
	cq.sleeping = true
	cq.f.mu.Unlock()
	var err error
	select {
	case <-cq.notified:
	case <-cq.device.destroyed:
		err = syscall.EIO
	}
	cq.f.mu.Lock()
	cq.sleeping = false
	return err
}

func (cq *completionQueue) Wake() {
	select {
	case cq.notified <- struct{}{}:
	default:
	}
}

func (cq *completionQueue) Close() error {
	cq.f.mu.Lock()
	defer cq.f.mu.Unlock()
	if cq.sleeping {
		return cq.f.misused(syscall.EBUSY, "a completion queue was closed while Sleep was waiting")
	}
	return cmp.Or(cq.close(), cq.device.gone())
}
