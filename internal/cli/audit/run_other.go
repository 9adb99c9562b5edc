//go:build !linux || !(amd64 || arm64)

package audit

import (
	"context"
	"errors"
	"time"
)

// Run fails in this build.
func Run(context.Context, int, time.Duration) (*Report, error) {
	return nil, errors.New("an audit needs Linux, on x86-64 or 64-bit Arm")
}
