package sock

import (
	"fmt"
	"net"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// stallLimit is how long sent bytes may go unacknowledged by the peer's kernel. Heartbeats use only the first socket, so
// without this limit a dead data socket would stall the stream until TCP's own timeout of about 15 minutes.
var stallLimit = 30 * time.Second

// limitStalls applies stallLimit. Backpressure cannot trigger it, because only frames that have a slot are sent.
func limitStalls(socket net.Conn) {
	if tcp, ok := socket.(*net.TCPConn); ok {
		withDescriptor(tcp, func(fd int) {
			_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(stallLimit.Milliseconds())) // some sandboxes lack it
		})
	}
}

// peerName describes a socket's peer: its address, or for a Unix socket its process.
func peerName(socket net.Conn) string {
	name := socket.RemoteAddr().String()
	if local, ok := socket.(*net.UnixConn); ok {
		withDescriptor(local, func(fd int) {
			if peer, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
				name = fmt.Sprintf("process %d of user %d", peer.Pid, peer.Uid)
			}
		})
	}
	return name
}

func withDescriptor(socket syscall.Conn, f func(fd int)) {
	if raw, err := socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { f(int(fd)) }) // it fails only if the socket is closed
	}
}
