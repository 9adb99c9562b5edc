package radar

import (
	"fmt"
	"math"
	"math/cmplx"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
)

func convert[T int8 | uint8 | int16 | uint16 | int32 | uint32 | float32 | float64](values []float64, zero float64) []byte {
	out := make([]T, len(values))
	for i, v := range values {
		out[i] = T(v + zero)
	}
	return pack(out)
}

func TestSpectraOfEveryTypeMatchWelchsMethod(t *testing.T) {
	const samples, channels, bins = 400, 3, 37
	random, values := rand.New(rand.NewPCG(3, 4)), make([]float64, 2*samples*channels)
	for i := range values {
		values[i] = float64(random.IntN(256) - 128)
	}
	encoded := map[string][]byte{
		"i8": convert[int8](values, 0), "u8": convert[uint8](values, 1<<7), "i16": convert[int16](values, 0), "u16": convert[uint16](values, 1<<15),
		"i32": convert[int32](values, 0), "u32": convert[uint32](values, 1<<31), "f32": convert[float32](values, 0), "f64": convert[float64](values, 0),
	}
	reference := func(parts, samples int) []float64 {
		result, segments := make([]float64, channels*bins), (samples-bins)/(bins/2)+1
		for i := range channels * segments {
			x, gain := make([]complex128, bins), 0.0
			for n := range x {
				at := ((i%segments*(bins/2)+n)*channels + i/segments) * parts
				x[n], gain = complex(values[at], values[at+1]*float64(parts-1))*hann(n, bins), gain+real(hann(n, bins))
			}
			for k, v := range dft(x) {
				result[i/segments*bins+(k+bins/2)%bins] += float64(power(v)) / gain / gain / float64(segments)
			}
		}
		return result
	}
	everywhere(t, func(t *testing.T, m gpu.Memory) {
		for width, data := range encoded {
			for parts, kind := range []string{1: "r", 2: "c"}[1:] {
				t.Run(kind+width, func(t *testing.T) {
					r := recording{IQ: IQ{Samples: samples, Channels: channels}}
					testenv.NoError(t, r.setDatatype(kind+width+"_le"))
					out := run(t, feed(m, testenv.Must(r.Format()), data[:samples*r.stride()], data[:100*r.stride()]), Spectrum(bins))
					wantClose(t, floats(out.Frames[0].Data), reference(parts+1, samples))
					wantClose(t, floats(out.Frames[1].Data), reference(parts+1, 100))
				})
			}
		}
	})
}

func tone(n int, amplitude, cycles float64) []complex64 {
	x := make([]complex64, n)
	for i := range x {
		x[i] = complex64(cmplx.Rect(amplitude, 2*math.Pi*cycles*float64(i)))
	}
	return x
}

func TestAToneReadsItsPowerInFramesOfAnyLength(t *testing.T) {
	format, data := testenv.Must(IQ{Type: pipeline.Complex64, Samples: 65536}.Format()), pack(tone(65536, 3, -100.0/1024))
	everywhere(t, func(t *testing.T, m gpu.Memory) {
		out := run(t, feed(m, format, data, data[:8*1024], data[:8*300], nil), Spectrum(0))
		for i, want := range []string{"9.000 in 412", "9.000 in 412", "9.000 in 412", "0.000 in 0"} {
			power := floats(out.Frames[i].Data)
			if got := fmt.Sprintf("%.3f in %d", slices.Max(power), slices.Index(power, slices.Max(power))); got != want || len(power) != 1024 {
				t.Errorf("frame %d: %s of %d bins, want %s", i, got, len(power), want)
			}
		}
	})
}
