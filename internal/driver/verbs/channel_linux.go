//go:build cgo

package verbs

/*
#cgo nocallback pv_take_cq_event
#cgo noescape pv_take_cq_event
#include "shim.h"
*/
import "C"

import (
	"errors"
	"sync"
	"syscall"
)

// A channel is the completion channel of all a device's queues. One goroutine reads it, and wakes each queue's sleeper.
type channel struct {
	handle *C.struct_pv_comp_channel
	waiter *waiter

	mu     sync.Mutex
	queues map[uintptr]*completionQueue // by ID

	stopped chan struct{} // closed when the goroutine has returned
	err     error         // why it did
}

// completionChannel returns the device's channel, which the first call creates.
func (d *device) completionChannel() (*channel, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.channel != nil {
		return d.channel, nil
	}
	handle, err := C.pv_create_comp_channel(d.context)
	if handle == nil {
		return nil, errnoOf(err)
	}
	c := &channel{handle: handle, queues: map[uintptr]*completionQueue{}, stopped: make(chan struct{})}
	var id C.uintptr_t
	if c.waiter, err = newWaiter(int(handle.fd), func() error { return check(C.pv_take_cq_event(handle, &id)) }); err != nil {
		C.pv_destroy_comp_channel(handle)
		return nil, err
	}
	go func() {
		defer close(c.stopped)
		for c.err = c.waiter.wait(); c.err == nil; c.err = c.waiter.wait() {
			c.wake(uintptr(id))
		}
	}()
	d.channel = c
	return c, nil
}

func (c *channel) add(q *completionQueue) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.queues[q.ID()] = q
}

func (c *channel) remove(q *completionQueue) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.queues, q.ID())
}

func (c *channel) wake(id uintptr) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if q := c.queues[id]; q != nil {
		q.Wake()
	}
}

// close is called after every queue has been closed. c may be nil.
func (c *channel) close() error {
	if c == nil {
		return nil
	}
	c.waiter.interrupt()
	<-c.stopped
	c.waiter.close()
	err := check(C.pv_destroy_comp_channel(c.handle))
	if errors.Is(err, syscall.EBUSY) { // the library still counts the queues of a removed NIC, so it would never close the file
		return syscall.Close(int(c.handle.fd))
	}
	return err
}
