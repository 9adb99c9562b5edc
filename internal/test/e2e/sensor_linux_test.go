package e2e

import (
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	pt "github.com/penstock-go/penstock/internal/packet/packettest"
	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/stages/capture"
)

// A site is a host with a NATS server, and a sensor's wire to it.
type site struct {
	pt.Wire
	t   *testing.T
	url string
}

func newSite(t *testing.T) site {
	s := site{Wire: pt.NewWire(t, 9000, 2), t: t}
	server := startIn(s.Host, proctest.Command(t, "penstock", "serve"))
	proctest.Eventually(t, "NATS", func() bool { return strings.HasSuffix(server.Stdout(), "\n") })
	s.url = strings.TrimSpace(server.Stdout())
	return s
}

func startIn(e *pt.End, p *proctest.Process) *proctest.Process {
	e.Do(func() { p.Start() })
	return p
}

// receive starts both ends of a stream, and returns once packets can be sent.
func (s site) receive(output string, args ...string) (producer, consumer *proctest.Process) {
	consumer = startIn(s.Host, proctest.Consumer(s.t, s.url, "sensor", output, "--policy", "lossless"))
	producer = startIn(s.Host, proctest.Producer(s.t, s.url, slices.Concat([]string{"sensor"}, args, []string{"--wait", "1", "--slots", "128"})...))
	return producer.AwaitLog("waiting for packets"), consumer
}

func packetsOf(t *testing.T, producer *proctest.Process) capture.Report {
	return proctest.ReadJSON[struct{ Packets capture.Report }](t, producer.ReportFile()).Packets
}

// difiSamples decodes one of the DIFI captures bit by bit: 100 data packets of one size, at its start.
func difiSamples(file []byte, bits, samples int) (out []byte) {
	const prologue = 16 + 42 + 28 // pcap's, the network's and DIFI's
	for n := range 100 {
		body := file[24+n*(prologue+samples*bits/4)+prologue:]
		for at := 0; at < 2*samples*bits; at += bits {
			v := -int(body[at/8] >> (7 - at%8) & 1)
			for b := at + 1; b < at+bits; b++ {
				v = v<<1 | int(body[b/8]>>(7-b%8)&1)
			}
			if out = append(out, byte(v)); bits > 8 {
				out = append(out, byte(v>>8))
			}
		}
	}
	return out
}

func TestSensorSamplesFromFileSocketAndXDP(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		name          string
		flags         []string
		bits, samples int
		first         []byte
		packets       uint64
	}{
		{"radar/dca1000-one-frame.pcap", []string{"--protocol", "dca1000", "--frame-bytes", "16384", "--frames", "1"}, 0, 0, nil, 12},
		{"iq/difi_Example1_1Msps_8bits.pcapng", []string{"--protocol", "vita49", "--frames", "3"}, 8, 720, []byte{256 - 13, 28}, 100},
		{"iq/difi_Example2_100Msps_12bits.pcapng", []string{"--protocol", "vita49", "--frames", "20"}, 12, 2976, []byte{924 % 256, 924 / 256, 49, 0}, 100},
	} {
		for _, source := range []string{"file", "socket", "xdp"} {
			t.Run(filepath.Base(c.name)+"/"+source, func(t *testing.T) {
				t.Parallel()
				path, out, s := testenv.Sample(t, c.name), filepath.Join(t.TempDir(), "out.raw"), newSite(t)
				var producer, consumer *proctest.Process
				if source == "file" {
					consumer = startIn(s.Host, proctest.Consumer(t, s.url, "sensor", out))
					producer = startIn(s.Host, proctest.Producer(t, s.url, append([]string{"sensor", path}, c.flags...)...))
				} else {
					args := append([]string{"udp://192.0.2.1:5000"}, c.flags...)
					if source == "xdp" {
						args = append(args, "--xdp", pt.Device)
					}
					if c.bits != 0 {
						args = append(args, "--bits", fmt.Sprint(c.bits))
					}
					producer, consumer = s.receive(out, args...)
					startIn(s.Sensor, proctest.Command(t, "penstock", "replay", path, "192.0.2.1:5000", "--rate", "2000")).Exits(0, "sent ")
				}
				producer.Exits(0, "packets received")
				consumer.Exits(0)
				got := readAll(t, out)
				if c.bits == 0 && fmt.Sprintf("%x", sha256.Sum256(got)) != "1be5daf4f0a43056e04b5ba2ffe70017a3319213e23558f589f556ab1b6c1936" ||
					c.bits != 0 && (!bytes.HasPrefix(got, c.first) || !bytes.Equal(got, difiSamples(readAll(t, path), c.bits, c.samples))) {
					t.Errorf("the %d bytes are not the stated ones", len(got))
				}
				if r := packetsOf(t, producer); r.Source != source || r.Used < c.packets || r.Lost != 0 || source == "xdp" && (r.XDP.Mode != "driver" || r.XDP.Passed != 0 || r.XDP.Queues != 2) {
					t.Errorf("%v; %s, %+v", r, r.Source, r.XDP)
				}
			})
		}
	}
}

func TestSensorVideoFromFFmpegIsBitForBit(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		to, planar string
		send, take []string
	}{
		"8 bits by socket":            {"192.0.2.1", "yuv422p", []string{"-pix_fmt", "uyvy422", "-c:v", "rawvideo"}, nil},
		"10 bits to a group by XDP":   {"239.1.2.3", "yuv422p10le", []string{"-pix_fmt", "yuv422p10le", "-c:v", "bitpacked"}, []string{"--xdp", pt.Device}},
		"interlaced to a group, also": {"239.1.2.3", "yuv422p10le", []string{"-pix_fmt", "yuv422p10le", "-c:v", "bitpacked", "-field_order", "tt"}, []string{"--join-on", pt.Device}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ffmpeg, clip, dir, s := testenv.Tool(t, "ffmpeg"), testenv.Sample(t, "video/footage-422.y4m"), t.TempDir(), newSite(t)
			sdp, out := filepath.Join(dir, "camera.sdp"), filepath.Join(dir, "out.y4m")
			send := func() {
				args := slices.Concat([]string{"-v", "error", "-i", clip}, c.send, []string{"-f", "rtp", "-sdp_file", sdp, "rtp://" + c.to + ":5004?pkt_size=8000"})
				startIn(s.Sensor, proctest.Command(t, ffmpeg, args...)).Exits(0)
			}
			send() // to nobody, for its SDP
			if interlaced := bytes.Contains(readAll(t, sdp), []byte("interlace")); interlaced != slices.Contains(c.send, "tt") {
				t.Fatalf("ffmpeg's SDP is\n%s", readAll(t, sdp))
			}
			producer, consumer := s.receive(out, append([]string{sdp, "--frames", "3"}, c.take...)...)
			send()
			producer.Exits(0)
			consumer.Exits(0)
			decode := func(path string) []byte {
				frames, err := exec.Command(ffmpeg, "-v", "error", "-i", path, "-pix_fmt", c.planar, "-f", "rawvideo", "-").Output()
				testenv.NoError(t, err)
				return frames
			}
			if r := packetsOf(t, producer); !bytes.Equal(decode(out), decode(clip)) || r.Used != r.Received || r.Lost != 0 {
				t.Errorf("the video differs: %v", r)
			}
		})
	}
}

func TestSensorXDPLeavesOtherTrafficAloneAndGoesWithItsProcess(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	args := []string{"sensor", "udp://:4098", "--protocol", "dca1000", "--frame-bytes", "4096", "--xdp", pt.Device}
	producer := startIn(s.Host, proctest.Producer(t, s.url, args...)).AwaitLog("mode=driver zero_copy=false queues=2")
	if !s.Host.HasXDP() {
		t.Fatal("no program is attached")
	}
	// The host has yet to find its neighbour, so ARP and neighbour discovery must pass too.
	for _, address := range []string{pt.Host.String(), pt.Host6.String()} {
		startIn(s.Sensor, proctest.Command(t, testenv.Tool(t, "ping"), "-c", "1", "-w", "60", "-s", "8000", address)).Exits(0)
	}
	var other *net.UDPConn
	var err error
	if s.Host.Do(func() { other, err = net.ListenUDP("udp", &net.UDPAddr{Port: 4096}) }); err != nil {
		t.Fatal(err)
	}
	defer other.Close()
	s.Sensor.Send(pt.Host, 4096, []byte("control"))
	_ = other.SetReadDeadline(time.Now().Add(proctest.Patience))
	if n, err := other.Read(make([]byte, 100)); n != len("control") {
		t.Errorf("another port got %d bytes: %v", n, err)
	}
	producer.Kill()
	proctest.Eventually(t, "the program to go", func() bool { return !s.Host.HasXDP() })

	// The four capabilities are enough, and each is named when it is missing.
	with := func(rights string) *proctest.Process {
		limits := []string{"--memlock=65536", testenv.Tool(t, "setpriv"), "--bounding-set=-all," + rights, proctest.Bin(t, "producer")}
		return startIn(s.Host, proctest.Command(t, testenv.Tool(t, "prlimit"), append(limits, args...)...).End(s.url))
	}
	rights := []string{"+bpf", "+net_admin", "+net_raw", "+ipc_lock"}
	for i, right := range rights {
		with(strings.Join(slices.Concat(rights[:i], rights[i+1:]), ",")).Exits(3, "lacks CAP_"+strings.ToUpper(right[1:])+". ")
	}
	producer = with(strings.Join(rights, ",")).AwaitLog("waiting for packets")
	producer.Signal(os.Interrupt)
	producer.Exits(0, "0 packets received")
}

func TestSensorMistakes(t *testing.T) {
	t.Parallel()
	url, dir := proctest.NATS(t), t.TempDir()
	one, control := testenv.Sample(t, "radar/dca1000-one-frame.pcap"), testenv.Sample(t, "radar/dca1000-control-only.pcap")
	// Named as nothing in particular, and cut to 96 bytes a packet.
	snapped, file := filepath.Join(dir, "snapped.dat"), pt.Capture(t, 4098, make([]byte, 1466))[:24+16+96]
	file[24+8], file[24+9] = 96, 0
	testenv.NoError(t, os.WriteFile(snapped, file, 0o666))
	var zipped bytes.Buffer
	z := gzip.NewWriter(&zipped)
	if _, err := z.Write(readAll(t, one)); err != nil || z.Close() != nil {
		t.Fatal(err)
	}
	for _, c := range []struct {
		code int
		want string
		args []string
	}{
		{1, "holds no data", []string{control, "--protocol", "dca1000", "--frame-bytes", "16384"}},
		{1, "snap length", []string{snapped, "--protocol", "dca1000", "--frame-bytes", "16384"}},
		{1, "no whole frame of 131072 bytes", []string{one, "--radar-cfg", testenv.Sample(t, "radar/capturestd_xwr18xx.cfg"), "--wait", "0"}},
		{2, "add --protocol", []string{one}},
		{2, "add --protocol", []string{writeTemp(t, "zipped.dat", zipped.String())}},
		{2, "not a multicast group", []string{"udp://127.0.0.1:4991", "--protocol", "vita49", "--join-on", "eth9"}},
		{2, "--radar-cfg or --frame-bytes", []string{one, "--protocol", "dca1000"}},
		{2, "needs --sdp", []string{one, "--protocol", "rtp"}},
		{2, "--xdp does not apply", []string{one, "--protocol", "vita49", "--xdp", "eth9"}},
		{2, "give an IP address", []string{"udp://radar", "--protocol", "vita49"}},
	} {
		proctest.Producer(t, url, append([]string{"sensor"}, c.args...)...).Start().Exits(c.code, c.want)
	}
}
