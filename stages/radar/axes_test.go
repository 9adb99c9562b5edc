package radar

import (
	"encoding/binary"
	"math"
	"math/cmplx"
	"strings"
	"testing"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/test/radartest"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

// testProfile returns that of radartest.Cfg, with pairs of its text replaced.
func testProfile(edits ...string) Profile {
	return testenv.Must(ParseProfile(strings.NewReader(strings.NewReplacer(edits...).Replace(radartest.Cfg))))
}

func detect(t *testing.T, m gpu.Memory, p Profile, words []int16) []Detection {
	t.Helper()
	return AppendDetections(nil, run(t, feed(m, testenv.Must(p.Format()), radartest.Plain(words)), RangeDoppler(), CFAR(1e-9)).Frames[0].Data)
}

func wantTarget(t *testing.T, found []Detection, metres, speed float64) {
	t.Helper()
	if len(found) != 1 || math.Abs(found[0].Range-metres) > 0.025 || math.Abs(found[0].Speed-speed) > 0.002 {
		t.Errorf("found %+v, want one target at %g m and %g m/s", found, metres, speed)
	}
}

// The speeds in these tests lie at the centres of Doppler bins.

func TestSpeedIsThatOfTheMiddleOfTheSweep(t *testing.T) {
	everywhere(t, func(t *testing.T, m gpu.Memory) {
		for _, speed := range []float64{6.472, -4.623} {
			wantTarget(t, detect(t, m, testProfile(), radartest.Record(radartest.Echo{Range: 2, Speed: speed, Amplitude: 8})), 2, speed)
		}
	})
}

func TestOneTransmitterInSeveralChirpsDoesNotAlias(t *testing.T) {
	// This is beyond the ±7.4 m/s that every second chirp would show.
	words := radartest.Record(radartest.Echo{Range: 2, Speed: 9.246, Amplitude: 8})
	wantTarget(t, detect(t, gpu.Host, testProfile("0 0 0 0 4", "0 0 0 0 1"), words), 2, 9.246)
	for _, c := range []struct {
		edits         []string
		chirps, loops int
	}{
		{[]string{"frameCfg 0 1", "chirpCfg 2 2 0 0 0 0 0 1\nchirpCfg 3 3 0 0 0 0 0 4\nframeCfg 0 3"}, 2, 64},
		{[]string{"frameCfg 0 1", "chirpCfg 2 2 0 0 0 0 0 1\nframeCfg 0 2"}, 3, 32},
		{[]string{"frameCfg 0 1", "chirpCfg 0 5 0 0 0 0 0 15\nframeCfg 0 5"}, 6, 32}, // DDM
	} {
		if p := testProfile(c.edits...); p.Chirps != c.chirps || p.Loops != c.loops {
			t.Errorf("%q: %d loops of %d chirps", c.edits[1], p.Loops, p.Chirps)
		}
	}
}

func TestTheImageBandHoldsNoTarget(t *testing.T) {
	words := radartest.Record(radartest.Echo{Range: 2, Amplitude: 8}, radartest.Echo{Range: -1, Amplitude: 8})
	everywhere(t, func(t *testing.T, m gpu.Memory) {
		wantTarget(t, detect(t, m, testProfile("adcCfg 2 1", "adcCfg 2 2"), words), 2, 0)
		// Complex 1x has filtered that band out, and sees twice as far.
		wantTarget(t, detect(t, m, testProfile(), radartest.Record(radartest.Echo{Range: 4.5, Amplitude: 8})), 4.5, 0)
	})
}

func TestPseudoRealSamplesAreReal(t *testing.T) {
	var words []int16
	for i, w := range radartest.Record(radartest.Echo{Range: 2, Speed: 4.623, Amplitude: 12}) {
		if i%4 >= 2 {
			words = append(words, w)
		}
	}
	wantTarget(t, detect(t, gpu.Host, testProfile("adcCfg 2 1", "adcCfg 2 3", "-1 0 1", "-1 1 1"), words), 2, 4.623)
}

// From chirp to chirp an echo's phase grows by 4πvT/λ, where λ is the wavelength being sent as the sample is taken.
func TestTheSimulatorsDopplerFollowsTheSweep(t *testing.T) {
	p := testProfile("-1 0 1 1", "-1 0 0 1")
	p.Lanes = 1
	frame := run(t, Pattern(Scene{Profile: p, Targets: []Target{{Range: 1, Speed: 5, Amplitude: 30000}}}, Frames(1))).Frames[0].Data
	sample := func(chirp, n int) complex128 {
		b := frame[4*(chirp*4*128+n):]
		return complex(float64(int16(binary.LittleEndian.Uint16(b))), float64(int16(binary.LittleEndian.Uint16(b[2:]))))
	}
	for n, hertz := range map[int]float64{0: 77.42e9, 64: 79.17e9, 127: 80.893e9} {
		if got, want := cmplx.Phase(sample(1, n)/sample(0, n)), 4*math.Pi*5*64e-6*hertz/299792458; math.Abs(got-want) > 2e-4 {
			t.Errorf("sample %d turns by %.5f rad, want %.5f", n, got, want)
		}
	}
}
