package clock

import (
	"time"

	"golang.org/x/sys/unix"
)

func readKernel() (k Kernel) {
	var t unix.Timex // with no modes set, it only reads
	state, err := unix.Adjtimex(&t)
	if err != nil {
		return k
	}
	// The kernel counts leap seconds from 0 if nothing sets the offset, so a small one is not the offset.
	if ahead := time.Duration(t.Tai) * time.Second; ahead >= leapSeconds[0].ahead-time.Second {
		k.TAI = ahead
	}
	// Some daemons set only one of the two errors, and leave the other at its maximum.
	k.Synchronized, k.Error = state != unix.TIME_ERROR, time.Duration(min(t.Esterror, t.Maxerror))*time.Microsecond
	return k
}
