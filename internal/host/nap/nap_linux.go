// Package nap sleeps for less than a millisecond. In an idle process, Go's timers cannot sleep that briefly.
package nap

import (
	"time"

	"golang.org/x/sys/unix"
)

// For blocks the calling thread for about d. A signal may cut it short.
func For(d time.Duration) {
	ts := unix.NsecToTimespec(int64(d))
	_ = unix.Nanosleep(&ts, nil)
}
