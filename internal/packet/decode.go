package packet

import (
	"encoding/binary"
	"net/netip"

	"github.com/gopacket/gopacket/layers"
)

const (
	etherIPv4, etherIPv6 = 0x0800, 0x86dd
	etherVLAN, etherQinQ = 0x8100, 0x88a8
	protocolUDP          = 17
	udpHeader            = 8
)

var be = binary.BigEndian

// A datagram is an IP packet that carries UDP, or a fragment of one.
type datagram struct {
	from, to netip.Addr
	body     []byte // from the UDP header on, without the link's padding
	short    bool   // the body is shorter than the IP header says
	id       uint32 // shared by the fragments of one datagram
	offset   int    // of a fragment
	more     bool   // more fragments follow
}

func (d *datagram) isFragment() bool { return d.more || d.offset != 0 }

// stripLinkHeader returns the IP packet in a frame, or nil if there is none. It also reports whether the link type is supported.
func stripLinkHeader(link layers.LinkType, b []byte) (ip []byte, known bool) {
	var typeAt, length int
	switch link {
	case layers.LinkTypeEthernet:
		typeAt, length = 12, 14
	case layers.LinkTypeLinuxSLL:
		typeAt, length = 14, 16
	case layers.LinkTypeLinuxSLL2:
		typeAt, length = 0, 20
	case layers.LinkTypeNull, layers.LinkTypeLoop:
		return b[min(len(b), 4):], true
	case layers.LinkTypeRaw, layers.LinkTypeIPv4, layers.LinkTypeIPv6:
		return b, true
	default:
		return nil, false
	}
	for ; len(b) >= length; typeAt, length = length+2, length+4 {
		switch be.Uint16(b[typeAt:]) {
		case etherIPv4, etherIPv6:
			return b[length:], true
		case etherVLAN, etherQinQ:
		default:
			return nil, true
		}
	}
	return nil, true
}

// decode reads an IP packet's headers, and reports whether it carries UDP. It ignores checksums, because
// checksum offload often leaves wrong ones in a capture.
func (d *datagram) decode(b []byte) bool {
	var start, end int
	var protocol byte
	switch {
	case len(b) >= 20 && b[0]>>4 == 4 && b[0]&15 >= 5:
		start, end, protocol = int(b[0]&15)*4, int(be.Uint16(b[2:])), b[9]
		d.from, d.to = netip.AddrFrom4([4]byte(b[12:])), netip.AddrFrom4([4]byte(b[16:]))
		d.id, d.offset, d.more = uint32(be.Uint16(b[4:])), int(be.Uint16(b[6:])&0x1fff)*8, b[6]&0x20 != 0
	case len(b) >= 40 && b[0]>>4 == 6:
		const hopByHop, routing, fragment, options = 0, 43, 44, 60
		start, end, protocol = 40, 40+int(be.Uint16(b[4:])), b[6]
		d.from, d.to = netip.AddrFrom16([16]byte(b[8:])), netip.AddrFrom16([16]byte(b[24:]))
		d.offset, d.more = 0, false
		for start+8 <= len(b) && (protocol == hopByHop || protocol == routing || protocol == options) {
			protocol, start = b[start], start+8+8*int(b[start+1])
		}
		if start+8 <= len(b) && protocol == fragment {
			d.id, d.offset, d.more = be.Uint32(b[start+4:]), int(be.Uint16(b[start+2:])&^7), b[start+3]&1 != 0
			protocol, start = b[start], start+8
		}
	default:
		return false
	}
	if protocol != protocolUDP || start > end {
		return false
	}
	d.body, d.short = b[min(start, len(b)):min(end, len(b))], end > len(b)
	return true
}

// fill sets every field of p except Time, from a datagram that is not a fragment.
func (p *Packet) fill(d *datagram, flow *Flow) {
	p.Data, p.From, p.Port, p.Skip = nil, d.from, 0, Short
	if !flow.matchesHosts(d.from, d.to) {
		p.Skip = Foreign
	}
	if len(d.body) < udpHeader {
		return
	}
	p.Port = be.Uint16(d.body[2:])
	switch length := int(be.Uint16(d.body[4:])); {
	case p.Skip == Foreign || flow.Port != 0 && p.Port != flow.Port:
		p.Skip = Foreign
	case length >= udpHeader && length <= len(d.body):
		p.Data, p.Skip = d.body[udpHeader:length], 0
	}
}
