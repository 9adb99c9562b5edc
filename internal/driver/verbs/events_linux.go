//go:build cgo

package verbs

// #include "shim.h"
import "C"

import (
	"errors"
	"os"
	"sync/atomic"
	"syscall"
	"time"
)

// removalCheck is how often NextEvent looks whether the NIC is being removed.
const removalCheck = time.Second

// events reads a context's asynchronous events.
type events struct {
	waiter  *waiter
	last    Event // the last that the waiter took
	stopped atomic.Bool
	// present is a file of the NIC in sysfs, which fails with ENODEV once the NIC's removal has begun. It is nil after that,
	// or if it did not open.
	present *os.File
}

func (e *events) openEvents(context *C.struct_pv_context) (err error) {
	e.waiter, err = newWaiter(int(context.async_fd), func() error {
		var kind C.int
		var about C.uintptr_t
		err := check(C.pv_take_async_event(context, &kind, &about))
		e.last = Event{EventType(kind), uintptr(about)}
		return err
	})
	if err == nil {
		e.present, _ = os.Open(C.GoString(&context.device.dev_path[0]) + "/ibdev")
	}
	return err
}

func (e *events) NextEvent() (Event, error) {
	for {
		// The deadline is set before stopped is read, so that it cannot undo the one that StopEvents sets.
		e.waiter.interruptAt(time.Now().Add(removalCheck))
		if e.stopped.Load() {
			return Event{}, os.ErrDeadlineExceeded
		}
		if err := e.waiter.wait(); !errors.Is(err, os.ErrDeadlineExceeded) {
			return e.last, err
		}
		if _, err := e.present.ReadAt(make([]byte, 1), 0); errors.Is(err, syscall.ENODEV) {
			e.present.Close()
			e.present = nil
			return Event{Type: EventRemoving}, nil
		}
	}
}

func (e *events) StopEvents() {
	e.stopped.Store(true)
	e.waiter.interrupt()
}

func (e *events) closeEvents() {
	e.waiter.close()
	e.present.Close()
}
