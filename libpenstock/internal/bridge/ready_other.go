//go:build !linux

package bridge

import "errors"

func newEventFD() (int, error) { return -1, errors.ErrUnsupported }
