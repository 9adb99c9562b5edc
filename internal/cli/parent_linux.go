package cli

import (
	"os/exec"
	"runtime"
	"syscall"
)

// endWithParent has a process killed if this one is. The kernel goes by the thread that starts it,
// so the calling goroutine keeps that until it calls done.
func endWithParent(cmd *exec.Cmd) (done func()) {
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	runtime.LockOSThread()
	return runtime.UnlockOSThread
}
