//go:build !linux

package sock

import "net"

func limitStalls(net.Conn) {}

func peerName(socket net.Conn) string { return socket.RemoteAddr().String() }
