package locallink

import (
	"net"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/penstock-go/penstock/internal/link/sock"
)

// A bell wakes a peer that is reading the second socket.
type bell struct {
	socket syscall.RawConn
	write  func(fd uintptr) // made once, so that ringing allocates nothing
}

func newBell(conn *sock.Conn) *bell {
	socket, _ := conn.Sockets[1].(*net.UnixConn).SyscallConn() // it fails only for a nil socket
	message := []byte{0}
	return &bell{socket, func(fd uintptr) { _, _ = unix.Write(int(fd), message) }}
}

// ring never blocks. If the socket is full, the peer has a wake-up to read already. If it has failed, the readers report that.
func (b *bell) ring() { _ = b.socket.Control(b.write) }
