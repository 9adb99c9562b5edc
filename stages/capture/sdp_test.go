package capture

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages/video"
)

const studioSDP = `v=0
o=- 1 1 IN IP4 192.0.2.2
s=Camera 1
t=0 0
a=ts-refclk:ptp=IEEE1588-2008:02-00-00-FF-FE-00-00-01:127
m=audio 5006 RTP/AVP 97
c=IN IP4 239.0.0.9/32
a=rtpmap:97 L24/48000/2
m=video 5004 RTP/AVP 112
c=IN IP4 239.0.0.1/32
a=source-filter: incl IN IP4 239.0.0.1 192.0.2.2
a=rtpmap:112 raw/90000
a=fmtp:112 sampling=YCbCr-4:2:2; width=1920; height=1080; exactframerate=30000/1001; depth=10; TCS=SDR; colorimetry=BT709; RANGE=NARROW; interlace; 
a=mediaclk:direct=0
m=video 5004 RTP/AVP 112
c=IN IP4 239.0.1.1/32
a=rtpmap:112 raw/90000
`

func TestParseSDP(t *testing.T) {
	utf16SDP := "\xff\xfe" + strings.Join(strings.Split(studioSDP, ""), "\x00") + "\x00"
	want := Session{
		Layout: video.Layout{
			Width: 1920, Height: 1080, Pixels: video.UYVP, Depth: 10, Range: video.Limited, Matrix: video.BT709, Scan: video.TopFirst,
			Rate: pipeline.Rate{Num: 30000, Den: 1001},
		},
		PayloadType: 112, Destination: netip.MustParseAddrPort("239.0.0.1:5004"), Sender: netip.MustParseAddr("192.0.2.2"), PTP: true,
	}
	for _, text := range []string{
		studioSDP, "\ufeff" + strings.ReplaceAll(studioSDP, "\n", "\r\n"), utf16SDP, "SDP:\n" + strings.ToUpper(studioSDP), strings.ReplaceAll(studioSDP, "; ", ";"),
		strings.NewReplacer("exactframerate=30000/1001;", "", "a=mediaclk", "a=framerate:29.97\na=mediaclk").Replace(studioSDP),
	} {
		if got, err := ParseSDP(strings.NewReader(text)); err != nil || got != want {
			t.Errorf("%+v, %v from\n%s", got, err, text)
		}
	}
	if flow := RTP(UDP(":0"), want).from.flow; flow.String() != "239.0.0.1:5004" || flow.Sender != want.Sender {
		t.Errorf("the session gives the flow %+v", flow)
	}
	if flow := RTP(UDP("127.0.0.1:5004"), want).from.flow; flow.String() != "127.0.0.1:5004" || flow.Sender.IsValid() {
		t.Errorf("an address of the source's own gives the flow %+v", flow)
	}
	for _, c := range [][3]string{
		{"raw/", "H264/", "not raw video"}, {"a=rtpmap", "a=x", "no raw video"}, {"width=1920;", "", "gives no width"},
		{"1920", "wide", "not a whole number"}, {"1920", "40000", "from 1 to 32767"}, {"4:2:2", "4:2:0", "is not supported"},
		{"1920; height=1080", "32000; height=32000", "1 GiB"}, {"/1001", "/0", "rate"}, {"5004", "70000", "port"}, {"NARROW", "WIDE", "RANGE"},
		{"Camera 1", strings.Repeat("x", maxSDP), "over 64 KiB"},
	} {
		if _, err := ParseSDP(strings.NewReader(strings.ReplaceAll(studioSDP, c[0], c[1]))); err == nil || !strings.Contains(err.Error(), c[2]) {
			t.Errorf("want %q, got %v", c[2], err)
		}
	}
}

func FuzzSDP(f *testing.F) {
	f.Add(studioSDP)
	f.Fuzz(func(t *testing.T, text string) {
		if s, err := ParseSDP(strings.NewReader(text)); err == nil {
			if format, err := s.Layout.Format(); err != nil || format.Size%s.Layout.Height != 0 {
				t.Errorf("%+v was accepted: %v", s, err)
			}
		}
	})
}
