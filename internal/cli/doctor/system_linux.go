package doctor

import (
	"errors"
	"time"

	"golang.org/x/sys/unix"
)

func tryXDP() string {
	fd, err := unix.Socket(unix.AF_XDP, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0)
	if errors.Is(err, unix.EPERM) || errors.Is(err, unix.EACCES) {
		return "denied"
	} else if err != nil {
		return err.Error()
	}
	unix.Close(fd)
	return "ok"
}

func readClock() *Clock {
	var t unix.Timex // with no modes set, it only reads
	state, err := unix.Adjtimex(&t)
	if err != nil {
		return nil
	}
	return &Clock{Synchronized: state != unix.TIME_ERROR, MaxError: time.Duration(t.Maxerror) * time.Microsecond}
}
