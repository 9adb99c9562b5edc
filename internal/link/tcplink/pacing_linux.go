package tcplink

import (
	"net"

	"golang.org/x/sys/unix"
)

// avoidPacing is for a loopback socket, which has no queue to protect. Where the system's congestion control is BBR,
// pacing would cost it a timer for most packets. Reno does not pace, and every user may choose it.
func avoidPacing(socket net.Conn) {
	if raw, err := socket.(*net.TCPConn).SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			_ = unix.SetsockoptString(int(fd), unix.IPPROTO_TCP, unix.TCP_CONGESTION, "reno") // if not, it is only slower
		})
	}
}
