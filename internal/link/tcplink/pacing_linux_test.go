package tcplink

import (
	"net"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/penstock-go/penstock/internal/link/linktest"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

func TestALoopbackSenderDoesNotPace(t *testing.T) {
	p := linktest.Connected(t, linktest.Setup{Kind: Kind}, 2, 64)
	raw := testenv.Must(p.Sender.(*sender).Sockets[1].(*net.TCPConn).SyscallConn())
	testenv.NoError(t, raw.Control(func(fd uintptr) {
		if got, err := unix.GetsockoptString(int(fd), unix.IPPROTO_TCP, unix.TCP_CONGESTION); got != "reno" {
			t.Errorf("the congestion control is %q: %v", got, err)
		}
	}))
}
