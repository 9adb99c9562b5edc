package bridge

import (
	"encoding/binary"
	"fmt"

	"golang.org/x/sys/unix"
)

// A readyFD is a descriptor that an event loop can wait on. It is created on first use, so a caller that only makes
// blocking calls pays nothing for it. Its owner's lock guards it.
type readyFD struct {
	fd          int
	open, ready bool
	closed      bool
}

// dup returns a copy of the descriptor, which the caller owns. So no event loop is left with a number that this
// package has closed.
func (r *readyFD) dup() (fd int, err error) {
	if r.closed {
		return -1, ErrClosed
	}
	if !r.open {
		r.fd, err = newEventFD()
		r.open = err == nil
	}
	if err == nil {
		fd, err = unix.FcntlInt(uintptr(r.fd), unix.F_DUPFD_CLOEXEC, 0)
	}
	if err != nil {
		return -1, fmt.Errorf("make a file descriptor to wait on: %w", err)
	}
	return fd, nil
}

// set makes the descriptor readable, or not. Neither call can fail, as the counter is only ever 0 or 1.
func (r *readyFD) set(ready bool) {
	if !r.open || r.ready == ready {
		return
	}
	var count [8]byte
	if r.ready = ready; ready {
		binary.NativeEndian.PutUint64(count[:], 1)
		_, _ = unix.Write(r.fd, count[:])
	} else {
		_, _ = unix.Read(r.fd, count[:])
	}
}

// close leaves the copies readable for good.
func (r *readyFD) close() {
	if r.set(true); r.open {
		unix.Close(r.fd)
	}
	r.open, r.closed = false, true
}
