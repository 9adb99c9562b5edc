package packet

import (
	"bytes"
	"compress/gzip"
	"errors"
	"io"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"

	pt "github.com/penstock-go/penstock/internal/packet/packettest"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

const port = 4098

func noise(seed byte, n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(b)
	return b
}

func readAll(file []byte, flow Flow) (payloads [][]byte, skipped map[Skip]int, err error) {
	skipped = map[Skip]int{}
	r, err := OpenFile(bytes.NewReader(file), flow, false)
	for err == nil {
		var batch []Packet
		batch, err = r.Read()
		for _, p := range batch {
			if p.Skip != 0 {
				skipped[p.Skip]++
			} else {
				payloads = append(payloads, bytes.Clone(p.Data))
			}
		}
	}
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return payloads, skipped, err
}

func same(a, b [][]byte) bool { return slices.EqualFunc(a, b, bytes.Equal) }

var links = map[layers.LinkType]func(ip []byte) []byte{
	layers.LinkTypeEthernet:  func(ip []byte) []byte { return pt.Ethernet(ip, len(ip)%3) },
	layers.LinkTypeLinuxSLL:  func(ip []byte) []byte { return slices.Concat(make([]byte, 14), pt.EtherType(ip), ip) },
	layers.LinkTypeLinuxSLL2: func(ip []byte) []byte { return slices.Concat(pt.EtherType(ip), make([]byte, 18), ip) },
	layers.LinkTypeNull:      func(ip []byte) []byte { return slices.Concat([]byte{2, 0, 0, 0}, ip) },
	layers.LinkTypeRaw:       func(ip []byte) []byte { return ip },
}

// pcapng has an interface of each link type, and a packet on each.
func pcapng(t testing.TB, payload []byte) []byte {
	var file bytes.Buffer
	w, err := pcapgo.NewNgWriter(&file, layers.LinkTypeIEEE802_11)
	for link, wrap := range links {
		id, e := w.AddInterface(pcapgo.NgInterface{LinkType: link})
		frame := wrap(pt.IP(t, pt.Sensor, pt.Host, port, payload))
		err = errors.Join(err, e, w.WritePacket(gopacket.CaptureInfo{Timestamp: pt.Epoch, CaptureLength: len(frame), Length: len(frame), InterfaceIndex: id}, frame))
	}
	testenv.NoError(t, errors.Join(err, w.WriteInterfaceStats(0, pcapgo.NgInterfaceStatistics{}), w.Flush()))
	return file.Bytes()
}

func TestFileReadsEveryLinkAndContainer(t *testing.T) {
	want := [][]byte{noise(1, 3), noise(2, 1000), noise(3, 1001), noise(4, 1002), noise(5, 60000)}
	for link, wrap := range links {
		frames := [][]byte{wrap(pt.IP(t, pt.Sensor, pt.Host, port+1, want[0]))}
		for i, p := range want {
			if i%2 == 0 {
				frames = append(frames, wrap(pt.IP(t, pt.Sensor, pt.Host, port, p)))
			} else {
				frames = append(frames, wrap(pt.IP(t, pt.Sensor6, pt.Host6, port, p)))
			}
		}
		got, skipped, err := readAll(pt.PCAP(t, link, frames...), Flow{Port: port})
		if err != nil || !same(got, want) || skipped[Foreign] != 1 {
			t.Errorf("%v: %d payloads, skipped %v: %v", link, len(got), skipped, err)
		}
	}
	var zipped bytes.Buffer
	z := gzip.NewWriter(&zipped)
	if _, err := z.Write(pcapng(t, want[1])); errors.Join(err, z.Close()) != nil {
		t.Fatal(err)
	}
	for _, file := range [][]byte{pcapng(t, want[1]), zipped.Bytes()} {
		if got, _, err := readAll(file, Flow{}); err != nil || !same(got, slices.Repeat(want[1:2], len(links))) {
			t.Errorf("pcapng: %d payloads: %v", len(got), err)
		}
	}
}

// split cuts an IP packet into fragments of 1,000 bytes.
func split(ip []byte, id uint16) (frames [][]byte) {
	header := 20
	if ip[0]>>4 == 6 {
		header = 40
	}
	for at := 0; at < len(ip)-header; at += 1000 {
		part, h, more := ip[header+at:min(header+at+1000, len(ip))], bytes.Clone(ip[:header]), uint16(0)
		if header+at+1000 < len(ip) {
			more = 1
		}
		if header == 20 {
			be.PutUint16(h[2:], uint16(20+len(part)))
			be.PutUint16(h[4:], id)
			be.PutUint16(h[6:], more<<13|uint16(at/8))
		} else {
			be.PutUint16(h[4:], uint16(8+len(part)))
			h[6] = 44
			h = be.AppendUint32(be.AppendUint16(append(h, protocolUDP, 0), uint16(at)|more), uint32(id))
		}
		frames = append(frames, pt.Ethernet(append(h, part...), 0))
	}
	return frames
}

func TestFileJoinsFragments(t *testing.T) {
	a, b, c := noise(1, 8972), noise(2, 2500), noise(3, 5000)
	fa, fb := split(pt.IP(t, pt.Sensor, pt.Host, port, a), 1), split(pt.IP(t, pt.Sensor6, pt.Host6, port, b), 2)
	slices.Reverse(fb)
	frames := slices.Concat(fa[:4], fb[:2], fa[3:], split(pt.IP(t, pt.Sensor, pt.Host, port, c), 3)[1:], fb[2:])
	got, skipped, err := readAll(pt.PCAP(t, layers.LinkTypeEthernet, frames...), Flow{Port: port})
	if err != nil || !same(got, [][]byte{a, b}) || skipped[Fragment] != 1 {
		t.Errorf("%d payloads, skipped %v: %v", len(got), skipped, err)
	}
}

func TestFragmentsThatNeverCompleteTakeBoundedMemory(t *testing.T) {
	var r reassembler
	for id := range uint32(1000) {
		r.add(&datagram{id: id, more: true, body: make([]byte, 8)})
	}
	if len(r.pending)+len(r.spare) != maxPending || r.abandoned != 1000-maxPending {
		t.Errorf("%d pending, %d spare, %d abandoned", len(r.pending), len(r.spare), r.abandoned)
	}
}

func TestFileSaysWhatIsWrong(t *testing.T) {
	good := pt.Capture(t, port, noise(1, 1000), noise(2, 1000))
	snapped := bytes.Clone(good[:24+16+96])
	snapped[24+8], snapped[24+9] = 96, 0
	// A pcapng block of an unknown type, which says that it is 32 MiB long.
	huge := slices.Concat(pcapng(t, noise(1, 10)), []byte{0xee, 0, 0, 0, 0, 0, 0, 2}, make([]byte, maxRecord+1<<20))
	for _, c := range []struct {
		file   []byte
		before int
		want   string
	}{
		{nil, 0, "is empty"},
		{[]byte("YUV4MPEG2 W64"), 0, "not a pcap"},
		{good[:20], 0, "header"},
		{good[:len(good)-1], 1, "cut off in the middle of packet 2"},
		{good[:24+16], 0, "cut off in the middle of packet 1"},
		{snapped, 0, "snap length: packet 1 has 96 of its 1042 bytes"},
		{pt.PCAP(t, layers.LinkTypeIEEE802_11, noise(1, 100)), 0, "link type is 105"},
		{huge, len(links), "a record is over 16 MiB long"},
	} {
		if got, _, err := readAll(c.file, Flow{Port: port}); err == nil || !strings.Contains(err.Error(), c.want) || len(got) != c.before {
			t.Errorf("want %q after %d packets, got %v after %d", c.want, c.before, err, len(got))
		}
	}
	if _, skipped, err := readAll(snapped, Flow{Port: port + 1}); err != nil || skipped[Foreign] != 1 {
		t.Errorf("another flow's packet may be cut, but: %v, %v", skipped, err)
	}
}

func TestPacedIsNeverEarly(t *testing.T) {
	frames := pt.Frames(t, port, []byte{1}, []byte{2})
	r, err := OpenFile(bytes.NewReader(pt.PCAP(t, layers.LinkTypeEthernet, frames[0], nil, frames[1])), Flow{}, false)
	start, n := time.Now(), 0
	for r = Paced(r, 20); err == nil; {
		var batch []Packet
		batch, err = r.Read()
		n += len(batch)
	}
	if took := time.Since(start); n != 2 || took < 100*time.Millisecond {
		t.Errorf("%d packets, recorded 2 s apart, took %v at 20 times the speed: %v", n, took, err)
	}
}

func FuzzFile(f *testing.F) {
	f.Add(pcapng(f, noise(1, 20)))
	f.Add(pt.Capture(f, port, noise(1, 20)))
	f.Add(pt.PCAP(f, layers.LinkTypeEthernet, slices.Concat(split(pt.IP(f, pt.Sensor, pt.Host, port, noise(1, 1010)), 1),
		split(pt.IP(f, pt.Sensor6, pt.Host6, port, noise(1, 1010)), 1))...))
	f.Fuzz(func(t *testing.T, file []byte) {
		payloads, _, _ := readAll(file, Flow{})
		if n := len(slices.Concat(payloads...)); n > len(file) && !bytes.HasPrefix(file, []byte(gzipMagic)) {
			t.Errorf("%d bytes of payload from a file of %d", n, len(file))
		}
	})
}
