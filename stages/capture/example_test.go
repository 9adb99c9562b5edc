package capture_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"log"
	"net"
	"strings"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"

	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages/capture"
	"github.com/penstock-go/penstock/stages/radar"
)

// A DCA1000 sends three frames of 4,000 bytes in nine packets. Two packets are swapped, which does no harm.
// The fifth is lost, so its frame is dropped. For a live card, replace capture.File with capture.UDP(":4098")
// or capture.XDP("eth1", ":4098").
func ExampleDCA1000() {
	packets := capture.File(recording(1, 3, 2, 4, 6, 7, 8, 9), "")
	receiver := capture.DCA1000(packets, radar.Profile{}, capture.FrameBytes(4000))

	p := pipeline.New("radar")
	p.From(receiver).To(pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
		fmt.Printf("frame %d: %d bytes\n", f.Sequence(), f.Data().Len())
		return nil
	}))
	if err := p.Run(context.Background()); err != nil {
		log.Fatal(err)
	}
	fmt.Println(receiver.Report())
	fmt.Println("dropped:", p.Dropped())
	// Output:
	// frame 0: 4000 bytes
	// frame 2: 4000 bytes
	// 8 packets received: 8 used; 1 lost
	// dropped: map[incomplete:1]
}

// With KeepIncomplete, the frame that lost a packet is sent anyway, and Missing says which bytes are zeros.
func ExampleMissing() {
	packets := capture.File(recording(1, 2, 3, 4, 6, 7, 8, 9), "")
	receiver := capture.DCA1000(packets, radar.Profile{}, capture.FrameBytes(4000), capture.KeepIncomplete())

	p := pipeline.New("radar")
	p.From(receiver).To(pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
		if f.Flags()&pipeline.Incomplete != 0 {
			holes, _ := capture.Missing(f.NamedMetadata(capture.HolesEntry))
			fmt.Printf("frame %d lacks %+v\n", f.Sequence(), holes)
		}
		return nil
	}))
	if err := p.Run(context.Background()); err != nil {
		log.Fatal(err)
	}
	// Output: frame 1 lacks [{Start:1824 End:3280}]
}

// To receive the camera, pass the session on: capture.RTP(capture.UDP(":5004"), session).
func ExampleParseSDP() {
	session, err := capture.ParseSDP(strings.NewReader(`v=0
m=video 5004 RTP/AVP 96
c=IN IP4 239.0.0.1/32
a=rtpmap:96 raw/90000
a=fmtp:96 sampling=YCbCr-4:2:2; width=1920; height=1080; depth=10; exactframerate=50
`))
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(session.Destination, session.Layout.Width, session.Layout.Height, session.Layout.Pixels)
	// Output: 239.0.0.1:5004 1920 1080 uyvp
}

// recording returns a pcap file, as tcpdump would write it, with the given packets out of the nine that carry 12,000 bytes.
func recording(numbers ...int) io.Reader {
	var file bytes.Buffer
	w := pcapgo.NewWriter(&file)
	must(w.WriteFileHeader(65535, layers.LinkTypeRaw))
	for _, n := range numbers {
		before := (n - 1) * 1456
		payload := make([]byte, 10+min(1456, 12000-before))
		binary.LittleEndian.PutUint32(payload, uint32(n))
		binary.LittleEndian.PutUint32(payload[4:], uint32(before))

		ip := &layers.IPv4{Version: 4, Protocol: layers.IPProtocolUDP, SrcIP: net.IP{192, 168, 33, 180}, DstIP: net.IP{192, 168, 33, 30}}
		packet := gopacket.NewSerializeBuffer()
		must(gopacket.SerializeLayers(packet, gopacket.SerializeOptions{FixLengths: true}, ip, &layers.UDP{DstPort: 4098}, gopacket.Payload(payload)))
		size := len(packet.Bytes())
		must(w.WritePacket(gopacket.CaptureInfo{Timestamp: time.Now(), CaptureLength: size, Length: size}, packet.Bytes()))
	}
	return &file
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
