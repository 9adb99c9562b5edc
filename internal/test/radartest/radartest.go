// Package radartest makes TI radar recordings for tests, from the FMCW equations and TI's documented sample layouts. It
// shares no code with package radar, so it is an independent reference.
package radartest

import (
	"encoding/binary"
	"math"
	"math/cmplx"
	"math/rand/v2"
	"slices"

	"github.com/penstock-go/penstock/internal/test/testenv"
)

// Cfg is the configuration of the radar that [Record] simulates. A range bin is 4.28 cm. The sampled sweep runs from
// 77.42 to 80.92 GHz, so a Doppler bin is 0.4623 m/s.
const Cfg = `channelCfg 15 5 0
adcCfg 2 1
adcbufCfg -1 0 1 1 1
profileCfg 0 77 7 6 57 0 0 70 1 128 2560 0 0 30
chirpCfg 0 0 0 0 0 0 0 1
chirpCfg 1 1 0 0 0 0 0 4
frameCfg 0 1 32 0 100 1 0
`

// FrameBytes is the size of a frame of that radar.
const FrameBytes = 64 * 4 * 128 * 4

// An Echo is a target, at the middle of the frame. A negative range puts it in the image band.
type Echo struct{ Range, Speed, Amplitude float64 }

// Record returns the words of one frame, in two lanes with Q first. The noise is 10 ADC steps, and large values clip.
func Record(echoes ...Echo) []int16 {
	const c, start, slope, rate, adcStart, period = 299792458, 77e9, 70e12, 2560e3, 6e-6, 64e-6
	sent := func(t float64) float64 { return 2 * math.Pi * (start*t + slope*t*t/2) }
	noise := rand.New(rand.NewPCG(1, 2))
	var samples []complex128
	for chirp := range 64 {
		for range 4 {
			for n := range 128 {
				t := adcStart + float64(n)/rate
				v := complex(10*noise.NormFloat64(), 10*noise.NormFloat64())
				for _, e := range echoes {
					delay := 2 * (e.Range + e.Speed*(float64(chirp-32)*period+t)) / c
					v += cmplx.Rect(e.Amplitude, sent(t)-sent(t-delay))
				}
				samples = append(samples, v)
			}
		}
	}
	adc := func(v float64) int16 { return int16(min(max(math.Round(v), math.MinInt16), math.MaxInt16)) }
	var words []int16
	for pair := range slices.Chunk(samples, 2) {
		words = append(words, adc(imag(pair[0])), adc(imag(pair[1])), adc(real(pair[0])), adc(real(pair[1])))
	}
	return words
}

// Plain stores words as a DCA1000 does.
func Plain(words []int16) []byte { return testenv.Must(binary.Append(nil, binary.LittleEndian, words)) }

// InFourLanes stores words as a DCA1000 does when it is set to four lanes. The two unused lanes hold idle.
func InFourLanes(words []int16, idle int16) (data []byte) {
	for pair := range slices.Chunk(words, 2) {
		data = append(data, Plain([]int16{pair[0], pair[1], idle, idle})...)
	}
	return data
}

// OffsetBinary stores words with 32,768 added.
func OffsetBinary(words []int16) (data []byte) {
	for _, w := range words {
		data = binary.LittleEndian.AppendUint16(data, uint16(int(w)+32768))
	}
	return data
}

// BigEndian stores words with the high byte first.
func BigEndian(words []int16) []byte {
	return testenv.Must(binary.Append(nil, binary.BigEndian, words))
}
