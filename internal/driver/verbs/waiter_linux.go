//go:build cgo

package verbs

import (
	"errors"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// A waiter parks a goroutine on Go's poller until one of the library's files has an event.
type waiter struct {
	file *os.File // a duplicate, as the library closes the original
	raw  syscall.RawConn
	try  func(uintptr) bool // made once, so that waiting allocates nothing
	err  error              // of the last try
}

// newWaiter makes fd non-blocking. take consumes one event, or fails with EAGAIN.
func newWaiter(fd int, take func() error) (*waiter, error) {
	if err := unix.SetNonblock(fd, true); err != nil {
		return nil, err
	}
	dup, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	w := &waiter{file: os.NewFile(uintptr(dup), "verbs events")}
	w.try = func(uintptr) bool {
		for {
			if w.err = take(); !errors.Is(w.err, syscall.EINTR) {
				return !errors.Is(w.err, syscall.EAGAIN)
			}
		}
	}
	if w.raw, err = w.file.SyscallConn(); err == nil {
		err = w.file.SetReadDeadline(time.Time{}) // fails if the poller refused the file
	}
	if err != nil {
		w.close()
		return nil, err
	}
	return w, nil
}

// wait takes one event. After interrupt, it fails with os.ErrDeadlineExceeded.
func (w *waiter) wait() error {
	if err := w.raw.Read(w.try); err != nil {
		return err
	}
	return w.err
}

// Setting a deadline fails only on a closed file, on which nobody waits.
func (w *waiter) interruptAt(t time.Time) { _ = w.file.SetReadDeadline(t) }
func (w *waiter) interrupt()              { w.interruptAt(time.Unix(1, 0)) }
func (w *waiter) close()                  { w.file.Close() }
