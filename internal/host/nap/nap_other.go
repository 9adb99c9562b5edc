//go:build !linux

// Package nap sleeps for short times.
package nap

import "time"

// For sleeps for about d.
func For(d time.Duration) { time.Sleep(d) }
