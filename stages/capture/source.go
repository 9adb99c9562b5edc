// Package capture makes frames of the UDP packets of radars, radios and cameras.
//
//	p.From(capture.DCA1000(capture.XDP("eth1", ":4098"), profile, capture.InMemory(device.Pinned()))).
//		Then(stages.ToGPU(0)).
//		To(stages.Publish(nc, "site.radar0"))
//
// A [Source] says where the packets come from: [XDP], [UDP] or [File]. A protocol makes a [Receiver]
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

	"github.com/penstock-go/penstock/internal/interrupt"
	"github.com/penstock-go/penstock/internal/packet"
)

// A Source says where packets come from. It is opened when the pipeline runs.
//
// An address is that to which the sensor sends, such as "192.168.33.30:4098", "[ff15::1]:5004" or
// ":4098". A multicast group is joined.
type Source struct {
	open func(ctx context.Context, s *Source) (packet.Reader, error)
	// rewind is nil unless the source can be opened again from its start.
	rewind func() error
	live   bool
	paced  bool
	flow   packet.Flow
	joinOn string
	err    error
}

func newSource(address string, live bool, open func(context.Context, *Source) (packet.Reader, error)) Source {
	s := Source{open: open, live: live}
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
func XDP(device, address string) Source {
	return newSource(address, true, func(_ context.Context, s *Source) (packet.Reader, error) {
		return packet.OpenXDP(s.flow, device, s.joinOn)
	})
}

// UDP takes the packets for an address from a socket.
func UDP(address string) Source {
	return newSource(address, true, func(_ context.Context, s *Source) (packet.Reader, error) {
		return packet.OpenSocket(s.flow, s.joinOn)
	})
}

// File takes the packets for an address from a pcap or pcapng capture, which may be gzipped, as fast
// as the next stages take the frames. With an empty address the protocol finds its own packets.
// The caller closes r after the pipeline has run.
func File(r io.Reader, address string) Source {
	s := newSource(address, false, func(ctx context.Context, s *Source) (packet.Reader, error) {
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

// Paced makes a [File] give its packets at the pace at which they were recorded.
func (s Source) Paced() Source {
	s.paced = !s.live
	return s
}

// From takes only the packets of one sender, and makes the join of a group source-specific.
func (s Source) From(sender netip.Addr) Source {
	s.flow.Sender = sender.Unmap()
	return s
}

// JoinOn names the interface on which a group is joined. The default is the one that [XDP] was
// given, or else the one that the routes give.
func (s Source) JoinOn(device string) Source {
	s.joinOn = device
	return s
}

func (s *Source) check() error {
	switch f := s.flow; {
	case s.open == nil:
		return errors.New("no source of packets: make one with XDP, UDP or File")
	case f.Sender.IsValid() && f.Address.IsValid() && f.Sender.Is4() != f.Address.Is4():
		return fmt.Errorf("the sender %v cannot reach %v: one is IPv4 and the other IPv6", f.Sender, f.Address)
	}
	return s.err
}
