package capture

import (
	"bytes"
	"slices"
	"strings"
	"testing"

	pt "github.com/penstock-go/penstock/internal/packet/packettest"
	"github.com/penstock-go/penstock/internal/test/radartest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/stages/radar"
)

// testRadar returns the profile of radartest.Cfg, with pairs of its text replaced.
func testRadar(t *testing.T, edits ...string) radar.Profile {
	p, err := radar.ParseProfile(strings.NewReader(strings.NewReplacer(edits...).Replace(radartest.Cfg)))
	testenv.NoError(t, err)
	return p
}

func dcaPackets(data []byte) (packets [][]byte) {
	for payload := range slices.Chunk(data, 1456) {
		packets = append(packets, dcaPacket(uint32(len(packets)+1), int64(1456*len(packets)), payload))
	}
	return packets
}

func wantRefusal(t *testing.T, o result, frames int, cause string) {
	t.Helper()
	if o.err == nil || !strings.Contains(o.err.Error(), cause) || len(o.Frames) != frames {
		t.Errorf("after %d frames: %v; want %q after %d", len(o.Frames), o.err, cause, frames)
	}
}

func TestDCA1000RefusesOtherEncodingsUntilStated(t *testing.T) {
	words := slices.Repeat(radartest.Record(radartest.Echo{Range: 2, Amplitude: 2000}), 3)
	plain := radartest.Plain(words)
	for encoding, data := range map[radar.Encoding][]byte{
		radar.TwoLanesInFour: radartest.InFourLanes(words, -1), radar.OffsetBinary: radartest.OffsetBinary(words), radar.BigEndian: radartest.BigEndian(words),
	} {
		profile, packets := testRadar(t), dcaPackets(data)
		play := func(packets [][]byte) result {
			return runReceiver(t, DCA1000(fromBytes(pt.Capture(t, dcaPort, packets...)), profile))
		}
		setting := "--radar-encoding " + string(encoding)
		wantRefusal(t, play(packets), 0, setting)
		wantRefusal(t, play(slices.Concat(dcaPackets(plain), packets)), 3, setting) // the card was set up again

		profile.Encoding = encoding
		packets[7], packets[9] = packets[9], packets[7]
		o := play(without(packets, len(packets)/2, len(packets)/2+1))
		if o.err != nil || !bytes.Equal(slices.Concat(o.Payloads()...), plain[:2*radartest.FrameBytes]) || o.Frames[1].Sequence != 2 || o.Lost != 1 {
			t.Errorf("%s, with a packet lost: %d frames, %v, %v", encoding, len(o.Frames), o.Report, o.err)
		}
	}
}

func TestDCA1000NeedsItsOrderStated(t *testing.T) {
	file := pt.Capture(t, dcaPort, dcaPackets(radartest.Plain(radartest.Record()))...)
	wantRefusal(t, runReceiver(t, DCA1000(fromBytes(file), testRadar(t, "adcbufCfg", "%"))), 0, "no adcbufCfg line")
}

func TestDCA1000AcceptsRealSamples(t *testing.T) {
	profile := testRadar(t, "frameCfg 0 1 32", "frameCfg 0 1 4") // any profile of the sample's size
	if o := runReceiver(t, DCA1000(fromBytes(sample(t, "radar/dca1000-one-frame.pcap")), profile)); o.err != nil || len(o.Frames) != 1 {
		t.Error(len(o.Frames), o.err)
	}
}
