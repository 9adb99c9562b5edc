// Package cputime measures the CPU time that this process has used.
package cputime

import (
	"syscall"
	"time"
)

// Used returns the CPU time so far, in user and system mode together.
func Used() time.Duration {
	var u syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &u) // it fails only for a bad argument
	return time.Duration(u.Utime.Nano() + u.Stime.Nano())
}
