package rdma

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/penstock-go/penstock/internal/driver/verbs"
)

// A nic is an open context on a NIC, which all the process's ports of that NIC share. A context takes several files and
// some of the NIC's doorbell pages, of which there are few. It runs one goroutine, which waits for asynchronous events.
type nic struct {
	nicKey
	device  verbs.Device
	users   int // under openNICs.mu
	ports   childSet[*Port]
	stopped chan struct{} // closed when readEvents has returned

	// alive ends when the NIC fails. Later users then get a new context.
	alive context.Context
	end   context.CancelCauseFunc
	// halted is closed when the kernel says that the NIC has stopped, and so no longer uses any memory.
	halted chan struct{}
}

// haltTimeout is how long the kernel may take to destroy the objects of a NIC that it is removing.
const haltTimeout = 10 * time.Second

type nicKey struct {
	driver verbs.Driver
	name   string
}

var openNICs = struct {
	mu  sync.Mutex
	all map[nicKey]*nic
}{all: map[nicKey]*nic{}}

// openNIC returns the NIC, which the caller must release, and its present attributes.
func openNIC(driver verbs.Driver, name string) (*nic, verbs.DeviceAttr, error) {
	n, attr, err := tryOpenNIC(driver, name)
	if errors.Is(err, syscall.EIO) { // the shared context was from before a reset, whose event had not been read
		return tryOpenNIC(driver, name)
	}
	return n, attr, err
}

func tryOpenNIC(driver verbs.Driver, name string) (*nic, verbs.DeviceAttr, error) {
	n, err := retainNIC(nicKey{driver, name})
	if err != nil {
		return nil, verbs.DeviceAttr{}, fmt.Errorf("rdma: open %s: %w (it needs access to /dev/infiniband/uverbs*)", name, err)
	}
	attr, err := n.device.Attr()
	if errors.Is(err, syscall.EIO) {
		n.fail()
	} else if err == nil && attr.IWarp {
		err = fmt.Errorf("iWARP: %w; switch the NIC to RoCE", errors.ErrUnsupported)
	}
	if err != nil {
		return nil, attr, errors.Join(fmt.Errorf("rdma: open %s: %w", name, err), n.release())
	}
	return n, attr, nil
}

func retainNIC(key nicKey) (*nic, error) {
	openNICs.mu.Lock()
	defer openNICs.mu.Unlock()
	n := openNICs.all[key]
	if n == nil || n.alive.Err() != nil {
		device, err := key.driver.Open(key.name)
		if err != nil {
			return nil, err
		}
		n = &nic{nicKey: key, device: device, stopped: make(chan struct{}), halted: make(chan struct{})}
		n.alive, n.end = context.WithCancelCause(context.Background())
		openNICs.all[key] = n
		go n.readEvents()
	}
	n.users++
	return n, nil
}

// release is called after the user's queues are gone, because a queue cannot be destroyed while it has unread events.
func (n *nic) release() error {
	openNICs.mu.Lock()
	defer openNICs.mu.Unlock()
	if n.users--; n.users > 0 {
		return nil
	}
	if openNICs.all[n.nicKey] == n {
		delete(openNICs.all, n.nicKey)
	}
	n.device.StopEvents()
	<-n.stopped
	return wrap("close "+n.name, n.device.Close())
}

// err returns nil until the NIC has failed.
func (n *nic) err() error { return context.Cause(n.alive) }

// fail ends every connection on the NIC.
func (n *nic) fail() {
	n.end(fmt.Errorf("rdma: %s: %w; see the kernel's log", n.name, ErrNICFailed))
	for _, c := range n.conns() {
		c.fail(n.err())
	}
}

// destroy closes one of the NIC's objects. If it returns nil, the NIC no longer uses the object's memory.
//
// Closing fails with EIO from the moment that the kernel begins to remove a NIC. The kernel destroys the object itself, but
// only a little later, so destroy waits for that.
func (n *nic) destroy(op string, object io.Closer) error {
	err := object.Close()
	if errors.Is(err, syscall.EIO) {
		select {
		case <-n.halted:
			return nil
		case <-time.After(haltTimeout):
		}
	}
	return wrap(op, err)
}

// connEvents lists the asynchronous events that end one connection.
var connEvents = map[verbs.EventType]error{
	verbs.EventCQError:   errors.New("rdma: the completion queue overran or failed"),
	verbs.EventQPFatal:   errors.New("rdma: the NIC aborted the connection; see the kernel's log"),
	verbs.EventQPRequest: errors.New("rdma: the peer sent an invalid request: the MTUs differ, or a message was too long"),
	verbs.EventQPAccess:  errors.New("rdma: the peer wrote with a wrong key, or outside a target region"),
}

// readEvents fails the connections that an asynchronous event affects. It is the only reader of the device's events.
func (n *nic) readEvents() {
	defer close(n.stopped)
	halt := sync.OnceFunc(func() { close(n.halted) })
	for {
		event, err := n.device.NextEvent()
		switch {
		case errors.Is(err, os.ErrDeadlineExceeded): // release stopped it
			return
		case err != nil:
			n.fail()
			return
		case event.Type == verbs.EventDeviceFatal:
			n.fail()
			halt()
		case event.Type == verbs.EventRemoving:
			n.fail()
		case connEvents[event.Type] != nil:
			n.failConn(event)
		}
	}
}

func (n *nic) failConn(event verbs.Event) {
	for _, c := range n.conns() {
		id := uintptr(c.local.QPN)
		if event.Type == verbs.EventCQError {
			id = c.cq.ID()
		}
		if event.About == id {
			c.fail(connEvents[event.Type])
		}
	}
}

func (n *nic) conns() (all []*Conn) {
	for _, p := range n.ports.list() {
		for _, d := range p.domains.list() {
			all = append(all, d.conns.list()...)
		}
	}
	return all
}
