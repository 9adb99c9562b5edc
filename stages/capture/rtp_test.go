package capture

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"testing"

	pt "github.com/penstock-go/penstock/internal/packet/packettest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
	"github.com/penstock-go/penstock/stages/video"
)

func TestST2110IsNarrowRangeUnlessItSaysOtherwise(t *testing.T) {
	for parameters, want := range map[string][]byte{
		"; PM=2110GPM; SSN=ST2110-20:2017": {0, 0, 255},
		"; TP=2110TPN":                     {0, 0, 255},
		"; SSN=ST2110-20:2017; RANGE=FULL": {0, 16, 235},
		"":                                 {0, 16, 235}, // as ffmpeg sends it
	} {
		session, err := ParseSDP(strings.NewReader("m=video 5004 RTP/AVP 96\na=rtpmap:96 raw/90000\na=fmtp:96 sampling=RGB; width=1; height=1; depth=8" + parameters))
		testenv.NoError(t, err)
		packet := []byte{0x80, 0x80 | 96, 15: 3, 20: 0, 16, 235}
		got, err := pipelinetest.Run(t.Context(), RTP(fromBytes(pt.Capture(t, 5004, packet)), session), video.RGB())
		if data := slices.Concat(got.Payloads()...); err != nil || !bytes.Equal(data, want) {
			t.Errorf("%q: got %v, want %v: %v", parameters, data, want, err)
		}
	}
}

func layoutOf(t *testing.T, text string) video.Layout {
	l, err := video.ParseLayout(text)
	testenv.NoError(t, err)
	return l
}

func TestAnSDPThatDoesNotMatchItsStreamIsRefused(t *testing.T) {
	for _, c := range [][2]string{ // the stream, and the SDP
		{"48x40:uyvy", "48x20:uyvy"}, {"48x40:uyvy", "24x40:uyvy"}, {"48x40:uyvy", "24x20:uyvy"}, {"48x40:uyvy", "48x39:uyvy"},
		{"48x40:uyvy", "48x41:uyvy"}, {"48x40:uyvy", "96x40:uyvy"},
		{"48x40:uyvy", "48x40:uyvp"}, {"48x40:uyvp", "48x40:uyvy"}, {"48x40:uyvy", "48x40:rgb24"}, {"48x40:rgb24", "48x40:uyvy"},
		{"48x40:uyvy:top_first", "48x40:uyvy"}, {"48x40:uyvy", "48x40:uyvy:top_first"}, {"48x40:uyvy:top_first", "48x20:uyvy:top_first"},
	} {
		for _, frames := range []int{1, 12} {
			for _, payload := range []int{6 + 48, 6 + 96, 300} { // half a row, a row, and several
				t.Run(fmt.Sprint(c, frames, payload), func(t *testing.T) {
					camera := usualCamera()
					camera.session.Layout, camera.payload = layoutOf(t, c[0]), payload
					packets := camera.record(seeded(1), frames).packets
					camera.session.Layout = layoutOf(t, c[1])
					o := runReceiver(t, RTP(fromBytes(pt.Capture(t, 5004, packets...)), camera.session))
					if o.err == nil || !strings.Contains(o.err.Error(), "the SDP does not match the stream") || len(o.Frames) > 0 || o.Lost > 0 {
						t.Errorf("%d frames; %v; %v", len(o.Frames), o.Report, o.err)
					}
				})
			}
		}
	}
}

func TestAStreamThatOutgrowsItsSDPEndsAfterItsRightFrames(t *testing.T) {
	camera := usualCamera()
	camera.payload = 6 + 80
	session, right := camera.session, camera.record(seeded(1), 20)
	camera.first, camera.now, camera.session.Layout.Height = camera.first+uint32(len(right.packets)), camera.now+20*3003, 24
	o := runReceiver(t, RTP(fromBytes(pt.Capture(t, 5004, slices.Concat(right.packets, camera.record(seeded(2), 5).packets)...)), session))
	if o.err == nil || !strings.Contains(o.err.Error(), "80 bytes from pixel 0 of row 12") || !bytes.Equal(slices.Concat(o.Payloads()...), right.data) || o.Lost > 0 {
		t.Errorf("%d frames; %v; %v", len(o.Frames), o.Report, o.err)
	}
}

func TestDamagedPacketsAndMissingMarkersAreNoMismatch(t *testing.T) {
	r := usualCamera().record(seeded(1), 40)
	each := len(r.packets) / 40
	for _, p := range r.packets {
		p[1] &^= 0x80
	}
	damaged := []int{2, each + 2, 9*each + 2, 10*each + 2}
	for _, i := range damaged {
		r.packets[i][17] = 99 // its row
	}
	r.check(t, r.play(t, r.packets), allBut(len(r.packets), damaged...), false)
}
