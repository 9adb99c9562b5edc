// Package nap sleeps for less than a millisecond, which is the least that Go's timers sleep in an
// otherwise idle process.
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
