//go:build !linux

package pace

import "time"

type alarm struct{}

func (alarm) sleep(d time.Duration) { time.Sleep(d) }
func (alarm) close()                {}
