//go:build !linux

package cli

import "os/exec"

func endWithParent(*exec.Cmd) (done func()) { return func() {} }
