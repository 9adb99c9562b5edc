package sock

import (
	"context"
	"fmt"
	"net"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/penstock-go/penstock/internal/link"
)

const hangUpPoll = 100 * time.Millisecond

// untilHangUp returns a context that ends if a socket other than the first is reset or closed. The producer cannot tell whose
// a socket was if it died before its hello. It would wait for that socket until set-up timed out, and so use up the grace period.
func (c *Conn) untilHangUp(ctx context.Context) (watched context.Context, stop func()) {
	if len(c.dialed) < 2 {
		return ctx, func() {}
	}
	watched, cancel := context.WithCancelCause(ctx)
	var watcher sync.WaitGroup
	watcher.Go(func() {
		// It acts one poll late, so that a producer that has closed every socket can still say why on the first.
		for dead := false; ; dead = slices.ContainsFunc(c.dialed[1:], hasHungUp) {
			select {
			case <-watched.Done():
				return
			case <-time.After(hangUpPoll):
			}
			if dead {
				cancel(fmt.Errorf("%w: a data socket was closed during set-up", link.ErrRejected))
			}
		}
	})
	return watched, func() { cancel(nil); watcher.Wait() }
}

// hasHungUp takes no bytes from the socket.
func hasHungUp(socket net.Conn) (dead bool) {
	raw, err := socket.(syscall.Conn).SyscallConn()
	if err != nil {
		return true
	}
	err = raw.Control(func(fd uintptr) {
		fds := []unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}
		if n, _ := unix.Poll(fds, 0); n == 1 {
			n, _, err := unix.Recvfrom(int(fd), make([]byte, 1), unix.MSG_PEEK)
			dead = fds[0].Revents&(unix.POLLHUP|unix.POLLERR) != 0 || n == 0 && err == nil
		}
	})
	return dead || err != nil
}
