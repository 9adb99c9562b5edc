//go:build !linux

package nap

import "time"

// For sleeps for about d.
func For(d time.Duration) { time.Sleep(d) }
