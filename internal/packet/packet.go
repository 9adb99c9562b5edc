// Package packet reads UDP datagrams in batches: from AF_XDP sockets, from a UDP socket, or from a
// capture file. Package capture makes frames of them.
package packet

import (
	"fmt"
	"net/netip"
	"strconv"
	"strings"
	"time"
)

// A Packet is one datagram.
type Packet struct {
	Data []byte // the UDP payload
	Time int64  // of arrival, in Unix nanoseconds
	From netip.Addr
	Port uint16 // to which it was sent; 0 if it is not UDP
	Skip Skip
}

// A Skip says why a packet has no data.
type Skip uint8

// The reasons. A live reader sees few such packets, as the kernel sorts them out.
const (
	Foreign  Skip = iota + 1 // it is not of the flow
	Short                    // it is shorter than its headers say
	Fragment                 // some of its IP fragments never came
)

// Tick is the longest that a Read waits for packets.
const Tick = 20 * time.Millisecond

// XDPBytes is the locked memory that the XDP source's buffers may take, over all queues.
const XDPBytes = 256 << 20

// The reorder window: by how many packets one may be overtaken and still be put in its place.
const (
	DefaultWindow = 128
	MaxWindow     = 4096
)

// A Reader is used by one goroutine.
type Reader interface {
	// Read returns the next packets, which are valid until the next call. It returns none if none
	// came for about a Tick, and io.EOF at the end of a file.
	Read() ([]Packet, error)
	Status() Status
	Close() error
}

// A Status says how packets reach a reader.
type Status struct {
	Source   string // "xdp", "socket" or "file"
	Mode     string // of XDP: "driver" or "generic"
	ZeroCopy bool   // the NIC writes straight into the AF_XDP buffers
	Queues   int
	Why      string // what is less than it could be, and the fix
	Dropped  uint64 // by the kernel, for want of room
	Passed   uint64 // came through the network stack, although XDP is attached
}

// A Flow selects datagrams. A zero field matches anything.
type Flow struct {
	Address netip.Addr
	Port    uint16
	Sender  netip.Addr
}

// ParseFlow reads ADDRESS:PORT, in which the address may be left out.
func ParseFlow(text string) (Flow, error) {
	if port, ok := strings.CutPrefix(text, ":"); ok {
		if n, err := strconv.ParseUint(port, 10, 16); err == nil {
			return Flow{Port: uint16(n)}, nil
		}
	}
	a, err := netip.ParseAddrPort(strings.Replace(text, "localhost:", "127.0.0.1:", 1))
	if err != nil {
		return Flow{}, fmt.Errorf("the address %.80q: give an IP address and a port up to 65535, such as 192.168.33.30:4098, [ff15::1]:5004 or :4098", text)
	}
	if a.Addr().IsUnspecified() {
		return Flow{Port: a.Port()}, nil
	}
	return Flow{Address: a.Addr().Unmap(), Port: a.Port()}, nil
}

func (f Flow) String() string {
	if !f.Address.IsValid() {
		return ":" + strconv.Itoa(int(f.Port))
	}
	return netip.AddrPortFrom(f.Address, f.Port).String()
}

// bare returns the flow as packets' headers spell it.
func (f Flow) bare() Flow { return Flow{f.Address.WithZone(""), f.Port, f.Sender.WithZone("")} }

func (f *Flow) hasHosts(from, to netip.Addr) bool {
	return (!f.Address.IsValid() || f.Address == to) && (!f.Sender.IsValid() || f.Sender == from)
}

// batchSize is the most packets that a reader takes from one queue at a time.
const batchSize = 64
