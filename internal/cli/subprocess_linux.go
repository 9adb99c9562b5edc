package cli

import (
	"os/exec"
	"runtime"
	"syscall"
)

// endWithParent makes the kernel kill cmd if this process dies. The kernel watches the thread that starts cmd,
// so the calling goroutine stays on its thread until it calls done.
func endWithParent(cmd *exec.Cmd) (done func()) {
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	runtime.LockOSThread()
	return runtime.UnlockOSThread
}
