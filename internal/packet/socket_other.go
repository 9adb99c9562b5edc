//go:build !linux

package packet

import (
	"errors"
	"fmt"
	"net"
	"os"
	"time"
)

type socket struct {
	conn   *net.UDPConn
	flow   Flow
	buffer [maxDatagram]byte
	batch  [1]Packet
}

// OpenSocket reads a flow from a UDP socket, a packet at a time.
func OpenSocket(flow Flow, joinOn string) (Reader, error) {
	conn, err := listen(flow, joinOn)
	if err != nil {
		return nil, err
	}
	for n := socketBuffer; n > maxDatagram && conn.SetReadBuffer(n) != nil; {
		n /= 2
	}
	return &socket{conn: conn, flow: flow.withoutZones()}, nil
}

// OpenXDP returns an error, because XDP needs Linux.
func OpenXDP(Flow, string, string) (Reader, error) {
	return nil, fmt.Errorf("XDP needs Linux, so use a UDP socket: %w", errors.ErrUnsupported)
}

func (s *socket) Read() ([]Packet, error) {
	if err := s.conn.SetReadDeadline(time.Now().Add(Tick)); err != nil {
		return nil, err
	}
	n, from, err := s.conn.ReadFromUDPAddrPort(s.buffer[:])
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	p := Packet{Data: s.buffer[:n], Time: time.Now().UnixNano(), From: from.Addr().Unmap().WithZone(""), Port: s.flow.Port}
	if !s.flow.matchesHosts(p.From, s.flow.Address) {
		p.Data, p.Skip = nil, Foreign
	}
	s.batch[0] = p
	return s.batch[:], nil
}

func (*socket) Status() Status {
	return Status{Source: "socket", Why: "on systems other than Linux, packets are read one at a time and the kernel's drops are not counted"}
}

func (s *socket) Close() error { return s.conn.Close() }
