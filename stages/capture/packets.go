// Package capture makes frames of the UDP packets of radars, radios and cameras.
//
//	p.From(capture.DCA1000(capture.XDP("eth1", ":4098"), profile, capture.InMemory(device.Pinned()))).
//		Then(stages.ToGPU(0)).
//		To(stages.Publish(nc, "site.radar0"))
//
// [Packets] says where they come from: [XDP], [UDP] or [File]. A protocol makes a [Receiver]
// of it: [DCA1000], [VITA49] or [RTP]. Each payload is copied once, to its position in a slot of the
// receiver's ring, so a lost packet shifts nothing. That ring is in host memory: reaching a GPU takes
// one more copy, by stages.ToGPU.
package capture

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"

	"github.com/penstock-go/penstock/internal/host/interrupt"
	"github.com/penstock-go/penstock/internal/packet"
)

// Packets says where a [Receiver] gets its packets. Make one with [XDP], [UDP] or [File]. It is a plain
// value that holds nothing open: its methods return a changed copy, and the receiver opens the socket
// or attaches the program when the pipeline runs, and lets go when that ends. A mistake in it is an
// error of that run.
//
// An address is that to which the sensor sends, such as "192.168.33.30:4098", "[ff15::1]:5004" or
// ":4098". A multicast group is joined.
type Packets struct {
	open func(ctx context.Context, s *Packets) (packet.Reader, error)
	// rewind is nil unless the source can be opened again from its start.
	rewind func() error
	live   bool
	paced  bool
	flow   packet.Flow
	joinOn string
	err    error
}

func newPackets(address string, live bool, open func(context.Context, *Packets) (packet.Reader, error)) Packets {
	s := Packets{open: open, live: live}
	if live || address != "" {
		s.flow, s.err = packet.ParseFlow(address)
	}
	return s
}

// XDP takes the packets for an address from every receive queue of a network interface, before the
// network stack sees them. All other traffic goes on as before.
//
// It needs Linux 5.9 (6.6 for jumbo frames), CAP_BPF, CAP_NET_ADMIN, CAP_NET_RAW and CAP_IPC_LOCK.
// Without the rights, the error matches [os.ErrPermission].
func XDP(iface, address string) Packets {
	return newPackets(address, true, func(_ context.Context, s *Packets) (packet.Reader, error) {
		return packet.OpenXDP(s.flow, iface, s.joinOn)
	})
}

// UDP takes the packets for an address from a socket.
func UDP(address string) Packets {
	return newPackets(address, true, func(_ context.Context, s *Packets) (packet.Reader, error) {
		return packet.OpenSocket(s.flow, s.joinOn)
	})
}

// File takes the packets for an address from a pcap or pcapng capture, which may be gzipped, as fast
// as the next stages take the frames. With an empty address the protocol finds its own packets.
// Reading starts at r's present position. Nothing else may use r until the pipeline has run, and
// the caller then closes it.
func File(r io.Reader, address string) Packets {
	s := newPackets(address, false, func(ctx context.Context, s *Packets) (packet.Reader, error) {
		return packet.OpenFile(interrupt.Reader(ctx, r), s.flow, s.rewind == nil)
	})
	if seeker, ok := r.(io.Seeker); ok {
		if start, err := seeker.Seek(0, io.SeekCurrent); err == nil {
			s.rewind = func() error {
				_, err := seeker.Seek(start, io.SeekStart)
				return err
			}
		}
	}
	return s
}

// RecordedPace makes a [File] give its packets at the pace at which they were recorded. Live packets
// refuse it.
func (s Packets) RecordedPace() Packets {
	s.paced = true
	return s
}

// From takes only the packets of one sender, and makes the join of a group source-specific.
func (s Packets) From(sender netip.Addr) Packets {
	s.flow.Sender = sender.Unmap()
	return s
}

// JoinOn names the interface on which a group is joined. The default is the one that [XDP] was
// given, or else the one that the routes give. A [File], or an address that is not a group's, refuses it.
func (s Packets) JoinOn(iface string) Packets {
	s.joinOn = iface
	return s
}

func (s *Packets) check() error {
	switch f := s.flow; {
	case s.open == nil:
		return errors.New("no source of packets: make one with XDP, UDP or File")
	case s.err != nil:
		return s.err
	case s.paced && s.live:
		return fmt.Errorf("RecordedPace does not apply to the live packets for %v, whose sensor sets the pace: leave it out", f)
	case s.joinOn != "" && !s.live:
		return fmt.Errorf("JoinOn(%.40q) does not apply to a capture file: leave it out", s.joinOn)
	case s.joinOn != "" && !f.Address.IsMulticast():
		return fmt.Errorf("cannot join %v on %.40q, as it is not a multicast group: give the group's address, or no interface to join on", f, s.joinOn)
	case f.Sender.IsValid() && f.Address.IsValid() && f.Sender.Is4() != f.Address.Is4():
		return fmt.Errorf("the sender %v cannot reach %v: one is IPv4 and the other IPv6", f.Sender, f.Address)
	}
	return nil
}
