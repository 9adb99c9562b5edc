package pace

import (
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// An alarm is a timerfd on Go's poller. It blocks no thread, and wakes within microseconds.
// A Go timer in an idle process may be a millisecond late.
type alarm struct {
	fd    int
	file  *os.File
	ticks [8]byte
}

func (a *alarm) sleep(d time.Duration) {
	if a.file == nil {
		if fd, err := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_NONBLOCK|unix.TFD_CLOEXEC); err == nil {
			a.fd, a.file = fd, os.NewFile(uintptr(fd), "timerfd")
		}
	}
	if a.file != nil && unix.TimerfdSettime(a.fd, 0, &unix.ItimerSpec{Value: unix.NsecToTimespec(int64(d))}, nil) == nil {
		if _, err := a.file.Read(a.ticks[:]); err == nil {
			return
		}
	}
	time.Sleep(d)
}

func (a *alarm) close() {
	if a.file != nil {
		a.file.Close()
	}
}
