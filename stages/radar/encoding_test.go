package radar

import (
	"bytes"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/penstock-go/penstock/internal/test/radartest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
)

// refused wants a source to fail before its first frame.
func refused(t *testing.T, source pipeline.Source, parts ...string) {
	t.Helper()
	out, err := pipelinetest.Run(t.Context(), source)
	if wantError(t, err, parts...); len(out.Frames) > 0 {
		t.Errorf("%d frames came before: %v", len(out.Frames), err)
	}
}

// everyForm returns a recording as a file, as a pipe, and with each kind of packet header.
func everyForm(data []byte) []io.Reader {
	return []io.Reader{bytes.NewReader(data), pipe(data),
		bytes.NewReader(slices.Concat(withHeaders(data, studioHeader)...)), pipe(slices.Concat(withHeaders(data, wireHeader)...))}
}

func encoded(p Profile, e Encoding) Profile {
	p.Encoding = e
	return p
}

func masked(words []int16, mask int16) []int16 {
	words = slices.Clone(words)
	for i := range words {
		words[i] &= mask
	}
	return words
}

func TestARecordingNeedsItsOrderStated(t *testing.T) {
	data := radartest.Plain(radartest.Record(radartest.Echo{Range: 2, Speed: 4.623, Amplitude: 8}))
	for _, comment := range []string{"%", "% Platform:xWR18xx"} {
		p := testProfile("adcbufCfg", comment)
		refused(t, ReadADC(bytes.NewReader(data), p), "no adcbufCfg line", "Lanes and QFirst")
		if found := run(t, Pattern(NewScene(p), Frames(1)), RangeDoppler(), CFAR(1e-9)).Frames[0].Data; len(found) != 3*detectionBytes {
			t.Errorf("the simulator's three targets are %+v", AppendDetections(nil, found))
		}
		p.Lanes = 2
		refused(t, ReadADC(pipe(data), p), "no adcbufCfg line")
		p.QFirst, p.OrderUnknown = true, false
		wantTarget(t, AppendDetections(nil, run(t, ReadADC(pipe(data), p), RangeDoppler(), CFAR(1e-9)).Frames[0].Data), 2, 4.623)
	}
}

func TestOtherEncodingsAreRefusedUntilStated(t *testing.T) {
	p := testProfile()
	for _, amplitude := range []float64{0, 2000, 6000} {
		words := slices.Repeat(radartest.Record(radartest.Echo{Range: 2, Amplitude: amplitude}), 2)
		for _, c := range []struct {
			encoding Encoding
			data     []byte
			cause    string
		}{
			{TwoLanesInFour, radartest.InFourLanes(words, -1), "half of the words are -1"},
			{TwoLanesInFour, radartest.InFourLanes(words, 0), "two-lane radar in four lanes"},
			{OffsetBinary, radartest.OffsetBinary(words), "TSW1400"},
			{BigEndian, radartest.BigEndian(words), "high byte first"},
		} {
			for _, r := range everyForm(c.data) {
				refused(t, ReadADC(r, p), c.cause, "--radar-encoding "+string(c.encoding), "Profile.Encoding", "--radar-encoding twos-complement")
			}
			for _, r := range everyForm(c.data) {
				out := run(t, ReadADC(r, encoded(p, c.encoding)))
				if len(out.Frames) != 2 || !bytes.Equal(joined(out), radartest.Plain(words)) || testenv.Must(ProfileOf(out.Format)) != p {
					t.Errorf("%s from %T: %d frames, which are not the radar's", c.encoding, r, len(out.Frames))
				}
			}
			refused(t, ReadADC(pipe(radartest.Plain(words)), encoded(p, c.encoding)), "the samples are not "+string(c.encoding))
			if out := run(t, ReadADC(pipe(c.data), encoded(p, TwosComplement))); !bytes.Equal(joined(out), c.data) {
				t.Errorf("%s, taken on trust, has changed", c.encoding)
			}
		}
	}
}

func TestOffsetBinaryOfFewerBits(t *testing.T) {
	for line, zero := range map[string]int16{"adcCfg 0": 2048, "adcCfg 1": 8192} {
		for _, amplitude := range []float64{0, 500, 0.85 * float64(zero)} {
			p, words := testProfile("adcCfg 2", line), radartest.Record(radartest.Echo{Range: 2, Amplitude: amplitude})
			stated, raised := encoded(p, OffsetBinary), slices.Clone(words)
			for i := range raised {
				raised[i] += zero
			}
			refused(t, ReadADC(pipe(radartest.Plain(raised)), p), fmt.Sprint("around ", zero), "--radar-encoding offset-binary", "twos-complement")
			for _, r := range slices.Concat(everyForm(radartest.Plain(raised)), everyForm(radartest.OffsetBinary(words))) {
				if !bytes.Equal(joined(run(t, ReadADC(r, stated))), radartest.Plain(words)) {
					t.Errorf("a tone of %g around %d, from %T, is not the radar's", amplitude, zero, r)
				}
			}
			for _, plain := range [][]int16{words, masked(words, 2*zero-1)} {
				refused(t, ReadADC(pipe(radartest.Plain(plain)), stated), "the samples are not offset-binary")
			}
		}
	}
}

func TestWordsThatDoNotFitTheProfileAreRefused(t *testing.T) {
	words := radartest.Record(radartest.Echo{Range: 2, Amplitude: 1500})
	padded, interleaved := radartest.InFourLanes(words, -1), testProfile("-1 0 1 1", "-1 0 1 0")
	oneLane := slices.Clone(words)
	for i := 1; i < len(oneLane); i += 2 {
		oneLane[i] = -1
	}
	for _, c := range []struct {
		profile Profile
		data    []byte
		want    string
	}{
		{testProfile(), radartest.Plain(masked(words, 0xfff)), "says 16 bits a sample, but the words hold 12"},
		{testProfile(), radartest.Plain(masked(words, 0x3fff)), "says 16 bits a sample, but the words hold 14"},
		{testProfile("adcCfg 2", "adcCfg 0"), radartest.Plain(radartest.Record(radartest.Echo{Range: 2, Amplitude: 2200})), "says 12 bits a sample, but the words hold more"},
		{testProfile("adcCfg 2", "adcCfg 0"), radartest.OffsetBinary(masked(words, 0xfff)), "offset binary"},
		{testProfile(), radartest.OffsetBinary(radartest.Record(radartest.Echo{Range: 2, Amplitude: 30000})), "offset binary"},
		{testProfile(), radartest.Plain(oneLane), "lanes or the samples' type are not those of the profile"},
		{testProfile(), radartest.BigEndian(masked(words, -16)), "high byte first"},
		{interleaved, padded, "two-lane radar in four lanes"},
		{encoded(interleaved, TwoLanesInFour), padded, "but the profile has 4"},
		{encoded(testProfile(), TwoLanesInFour), padded[:len(padded)/2], "0.5000 frames of 262144 bytes"},
		{encoded(testProfile(), "gray"), padded, `no encoding "gray"`},
	} {
		refused(t, ReadADC(bytes.NewReader(c.data), c.profile), c.want)
	}
	// A start that was lost and zero-filled does not settle the question.
	out, err := pipelinetest.Run(t.Context(), ReadADC(pipe(append(make([]byte, 3*radartest.FrameBytes/2), padded...)), testProfile()))
	if wantError(t, err, "two-lane radar in four lanes"); len(out.Frames) != 1 {
		t.Errorf("%d frames came, and only the first is blank", len(out.Frames))
	}
}

func TestGoodSamplesAreNotRefused(t *testing.T) {
	accept := func(name string, p Profile, data []byte) {
		t.Helper()
		for _, r := range everyForm(data) {
			if out, err := pipelinetest.Run(t.Context(), ReadADC(r, p, Slots(2))); err != nil || !bytes.Equal(joined(out), data) {
				t.Fatalf("%s, for %+v: %v", name, p, err)
			}
		}
	}
	p, words := testProfile(), radartest.Record(radartest.Echo{Range: 2, Amplitude: 1500})
	for _, amplitude := range []float64{0, 100, 32700, 40000, 1e6, 1e8} { // up to a square wave
		for _, metres := range []float64{0.01, 2} { // the first is nearly constant
			accept(fmt.Sprint("a tone of ", amplitude, " at ", metres), p, radartest.Plain(radartest.Record(radartest.Echo{Range: metres, Amplitude: amplitude})))
		}
	}
	for step := range 8 { // through a quarter of a cycle of phase
		accept("a quarter of the sample rate", p, radartest.Plain(radartest.Record(radartest.Echo{Range: 1.3705 + 6e-5*float64(step), Amplitude: 32000})))
	}
	faint := radartest.Record()
	for i := range faint {
		faint[i] /= 3
	}
	for _, levels := range [][]int16{{8192}, {4096}, {-16384}, {16384, 0, -16384, 0}, {8192, 8192, -4096, -4096}} {
		steady := slices.Clone(faint)
		for i := range steady {
			steady[i] += levels[i%len(levels)]
		}
		accept(fmt.Sprint("faint noise on ", levels), p, radartest.Plain(steady))
	}
	accept("two silent receivers of four", testProfile("-1 0 1 1", "-1 0 1 0"), radartest.InFourLanes(words, 0))
	accept("silence", p, make([]byte, radartest.FrameBytes))
	accept("a noiseless pattern", p, radartest.Plain(slices.Repeat([]int16{8191, 0, -8191, 0}, len(words)/4)))
	accept("eight bits, left-aligned", p, radartest.Plain(masked(radartest.Record(radartest.Echo{Range: 2, Amplitude: 9000}), -256)))
	accept("14 bits of faint noise", testProfile("adcCfg 2", "adcCfg 1"), radartest.Plain(masked(faint, 0x3fff)))
	accept("12 bits", testProfile("adcCfg 2", "adcCfg 0"), radartest.Plain(masked(words, 0xfff)))
	accept("12 bits, sign-extended", testProfile("adcCfg 2", "adcCfg 0"), radartest.Plain(words))
	for _, idle := range []int16{0, -1} {
		accept("two receivers in four lanes", testProfile("-1 0 1 1", "-1 0 1 0", "channelCfg 15", "channelCfg 3"), radartest.InFourLanes(words, idle))
	}
	random := rand.New(rand.NewPCG(1, 2))
	for range 100 {
		p := sized(8<<random.IntN(2), 1+random.IntN(3), 1+random.IntN(4), 32<<random.IntN(3))
		p.Lanes, p.Real, p.Bits = 1<<random.IntN(3), random.IntN(2) == 0, 12+2*random.IntN(3)
		scene := NewScene(p)
		scene.Noise, scene.Targets[0].Amplitude = float64(int(1)<<random.IntN(14)>>1), float64(int(1)<<random.IntN(20))
		accept("a simulated scene", p, joined(run(t, Pattern(scene, Frames(3), Slots(2)))))
	}
}

func TestALostPacketIsZerosInAnyEncoding(t *testing.T) {
	words := radartest.Record(radartest.Echo{Range: 2, Amplitude: 2000})
	for encoding, data := range map[Encoding][]byte{TwoLanesInFour: radartest.InFourLanes(words, -1), OffsetBinary: radartest.OffsetBinary(words)} {
		want := radartest.Plain(words)
		packet := 1456 * len(want) / len(data)
		clear(want[5*packet : 6*packet])
		file := slices.Concat(slices.Delete(withHeaders(data, studioHeader), 5, 6)...)
		out := run(t, ReadADC(bytes.NewReader(file), encoded(testProfile(), encoding), KeepIncomplete()))
		if !bytes.Equal(joined(out), want) || out.Frames[0].Flags != pipeline.Incomplete {
			t.Errorf("%s: the frame is not the radar's with one hole", encoding)
		}
	}
}
