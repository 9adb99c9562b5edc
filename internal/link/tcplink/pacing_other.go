//go:build !linux

package tcplink

import "net"

func avoidPacing(net.Conn) {}
