package capture_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"log"
	"net"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"

	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages/capture"
	"github.com/penstock-go/penstock/stages/radar"
)

// A DCA1000 sends three frames of 4,000 bytes in nine packets. Two are swapped, and the fifth is lost.
// For a live board, put capture.UDP(":4098") or capture.XDP("eth1", ":4098") in the place of capture.File.
func Example() {
	packets := capture.File(recording(1, 3, 2, 4, 6, 7, 8, 9), "")
	receiver := capture.DCA1000(packets, radar.Profile{}, capture.FrameBytes(4000), capture.KeepIncomplete())

	p := pipeline.New("radar")
	p.From(receiver).To(pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
		holes, _ := capture.Missing(f.Metadata())
		fmt.Printf("frame %d: %d bytes, missing %v\n", f.Sequence(), f.Data().Len(), holes)
		return nil
	}))
	if err := p.Run(context.Background()); err != nil {
		log.Fatal(err)
	}
	fmt.Println(receiver.Report())
	// Output:
	// frame 0: 4000 bytes, missing []
	// frame 1: 4000 bytes, missing [{1824 3280}]
	// frame 2: 4000 bytes, missing []
	// 8 packets received: 8 used; 1 lost; zero-filled frames: 1
}

// recording stands in for a file from tcpdump. It holds those packets of a DCA1000's 12,000 bytes.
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
