package sockowner

import (
	"net"
	"strings"
	"testing"
)

// The kernel says that a closed socket is root's, so whoever closes at once must not be let in.
func TestOnlyAnOpenSocketHasAnOwner(t *testing.T) {
	if !Supported {
		t.Skip("this system does not say who owns a socket")
	}
	for _, address := range []string{"127.0.0.1:0", "[::1]:0"} {
		l, err := net.Listen("tcp", address)
		if err != nil && strings.Contains(address, "::") {
			t.Skip("no IPv6:", err)
		} else if err != nil {
			t.Fatal(err)
		}
		defer l.Close()
		client, err := net.Dial("tcp", l.Addr().String())
		if err != nil {
			t.Fatal(err)
		}
		if err := CheckPeer(l.Addr(), client.LocalAddr()); err != nil {
			t.Errorf("this process's own socket to %v: %v", l.Addr(), err)
		}
		client.Close()
		if CheckPeer(l.Addr(), client.LocalAddr()) == nil {
			t.Errorf("a closed socket to %v was admitted", l.Addr())
		}
	}
}
