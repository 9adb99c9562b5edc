// Package packettest provides test input for packet readers: capture files (pcap.go), veth pairs between private network
// namespaces (wire_linux.go), and a packet generator for benchmarks (generator_linux.go).
package packettest

import (
	"bytes"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"

	"github.com/penstock-go/penstock/internal/test/testenv"
)

// The addresses of the two ends, in captures and on a Wire.
var (
	Host               = netip.MustParseAddr("192.0.2.1")
	Host6              = netip.MustParseAddr("2001:db8::1")
	Sensor             = netip.MustParseAddr("192.0.2.2")
	Sensor6            = netip.MustParseAddr("2001:db8::2")
	hostMAC, sensorMAC = net.HardwareAddr{2, 0, 0, 0, 0, 1}, net.HardwareAddr{2, 0, 0, 0, 0, 2}
)

// Epoch is the time of a capture's first packet.
var Epoch = time.Date(2026, 3, 1, 12, 0, 0, 0, time.UTC)

// IP returns an IP packet that holds a UDP datagram.
func IP(t testing.TB, from, to netip.Addr, port uint16, payload []byte) []byte {
	t.Helper()
	var ip interface {
		gopacket.NetworkLayer
		gopacket.SerializableLayer
	} = &layers.IPv4{Version: 4, TTL: 64, Flags: layers.IPv4DontFragment, Protocol: layers.IPProtocolUDP, SrcIP: from.AsSlice(), DstIP: to.AsSlice()}
	if to.Is6() {
		ip = &layers.IPv6{Version: 6, HopLimit: 64, NextHeader: layers.IPProtocolUDP, SrcIP: from.AsSlice(), DstIP: to.AsSlice()}
	}
	udp, buffer := &layers.UDP{SrcPort: 1024, DstPort: layers.UDPPort(port)}, gopacket.NewSerializeBuffer()
	testenv.NoError(t, udp.SetNetworkLayerForChecksum(ip))
	testenv.NoError(t, gopacket.SerializeLayers(buffer, gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}, ip, udp, gopacket.Payload(payload)))
	return buffer.Bytes()
}

// Ethernet wraps an IP packet in a frame from the sensor to the host, with that many VLAN tags, padded to the minimum size.
func Ethernet(ip []byte, tags int) []byte {
	frame := append(bytes.Clone(hostMAC), sensorMAC...)
	for ; tags > 1; tags-- {
		frame = append(frame, 0x88, 0xa8, 0, 9)
	}
	if tags > 0 {
		frame = append(frame, 0x81, 0, 0, 7)
	}
	frame = append(append(frame, EtherType(ip)...), ip...)
	return append(frame, make([]byte, max(60-len(frame), 0))...)
}

// EtherType returns the EtherType field for an IP packet.
func EtherType(ip []byte) []byte {
	if ip[0]>>4 == 6 {
		return []byte{0x86, 0xdd}
	}
	return []byte{8, 0}
}

// Frames returns an Ethernet frame from the sensor to the host for each payload.
func Frames(t testing.TB, port uint16, payloads ...[]byte) (frames [][]byte) {
	t.Helper()
	for _, p := range payloads {
		frames = append(frames, Ethernet(IP(t, Sensor, Host, port, p), 0))
	}
	return frames
}

// PCAP returns a capture of frames that are a microsecond apart. A nil frame is a pause of two seconds.
func PCAP(t testing.TB, link layers.LinkType, frames ...[]byte) []byte {
	t.Helper()
	var file bytes.Buffer
	w, at := pcapgo.NewWriter(&file), Epoch
	testenv.NoError(t, w.WriteFileHeader(1<<18, link))
	for _, frame := range frames {
		if frame == nil {
			at = at.Add(2 * time.Second)
			continue
		}
		testenv.NoError(t, w.WritePacket(gopacket.CaptureInfo{Timestamp: at, CaptureLength: len(frame), Length: len(frame)}, frame))
		at = at.Add(time.Microsecond)
	}
	return file.Bytes()
}

// Capture returns an Ethernet capture of payloads from the sensor to the host.
func Capture(t testing.TB, port uint16, payloads ...[]byte) []byte {
	t.Helper()
	return PCAP(t, layers.LinkTypeEthernet, Frames(t, port, payloads...)...)
}
