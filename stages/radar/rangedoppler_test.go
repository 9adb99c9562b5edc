package radar

import (
	"bytes"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
)

func TestTheRealFrameHasItsStatedPeaks(t *testing.T) {
	p, frame := realFrame(t)
	everywhere(t, func(t *testing.T, m gpu.Memory) {
		out := run(t, feed(m, testenv.Must(p.Format()), frame), RangeDoppler())
		if out.Memory != m || !slices.Equal(out.Format.Shape, []int{128, 128}) {
			t.Fatalf("got %s in %s memory", out.Format, out.Memory)
		}
		power := floats(out.Frames[0].Data)
		for _, peak := range []struct {
			bin, doppler int
			dB           float64
		}{{60, 7, 107.91}, {61, -6, 101.55}, {60, -10, 100.78}, {107, 0, 112.58}} {
			if got := 10 * math.Log10(power[(64+peak.doppler)*128+peak.bin]); math.Abs(got-peak.dB) > 0.01 {
				t.Errorf("%+v: got %.3f dB", peak, got)
			}
		}
	})
}

// randomCube returns samples by chirp, receiver and time.
func randomCube(p Profile) [][][]complex128 {
	random, limit := rand.New(rand.NewPCG(1, 2)), 1<<(p.Bits-1)
	cube := make([][][]complex128, p.Loops*p.Chirps)
	for chirp := range cube {
		for range p.Receivers {
			row := make([]complex128, p.Samples)
			for n := range row {
				if row[n] = complex(float64(random.IntN(2*limit)-limit), float64(random.IntN(2*limit)-limit)); p.Real {
					row[n] = complex(real(row[n]), 0)
				}
			}
			cube[chirp] = append(cube[chirp], row)
		}
	}
	return cube
}

// record lays samples out as TI describes, with none of the code under test.
func record(p Profile, cube [][][]complex128) []byte {
	var stream []complex128
	for _, chirp := range cube {
		if p.Lanes != 4 {
			stream = append(stream, slices.Concat(chirp...)...)
			continue
		}
		for n := range p.Samples {
			var lanes [4]complex128
			for receiver, row := range chirp {
				lanes[receiver] = row[n]
			}
			stream = append(stream, lanes[:]...)
		}
	}
	parts := []func(complex128) float64{func(v complex128) float64 { return real(v) }, func(v complex128) float64 { return imag(v) }}
	if p.Real {
		parts = parts[:1]
	} else if p.QFirst {
		slices.Reverse(parts)
	}
	var words []uint16
	for group := range slices.Chunk(stream, p.Lanes) {
		for _, part := range parts {
			for _, v := range group {
				words = append(words, uint16(int(part(v))&(1<<p.Bits-1)))
			}
		}
	}
	return pack(words)
}

func referenceMap(p Profile, cube [][][]complex128, clutter bool) []float64 {
	bins := p.RangeBins()
	result := make([]float64, p.Loops*bins)
	for antenna := range p.Chirps * p.Receivers {
		row := func(loop int) []complex128 { return cube[loop*p.Chirps+antenna/p.Receivers][antenna%p.Receivers] }
		var ranges [][]complex128
		for loop := range p.Loops {
			x := slices.Clone(row(loop))
			for n := range x {
				for other := 0; clutter && other < p.Loops; other++ {
					x[n] -= row(other)[n] / complex(float64(p.Loops), 0)
				}
				x[n] *= hann(n, p.Samples) * hann(loop, p.Loops)
			}
			ranges = append(ranges, dft(x))
		}
		for bin := range bins {
			var column []complex128
			for _, r := range ranges {
				column = append(column, r[bin])
			}
			column = dft(column)
			for y := range p.Loops {
				result[y*bins+bin] += float64(power(column[(y-p.Loops/2+p.Loops)%p.Loops]))
			}
		}
	}
	return result
}

func TestEveryLayoutGivesTheMapOfTheDefinition(t *testing.T) {
	defer func(n int) { passBytes = n }(passBytes)
	passBytes = 8 << 10 // several passes, even at these sizes
	everywhere(t, func(t *testing.T, m gpu.Memory) {
		for i, size := range [][4]int{{16, 2, 4, 32}, {6, 3, 3, 63}, {7, 1, 2, 10}, {1, 1, 1, 300}, {2, 1, 1, 1}} {
			for j := range 9 {
				p := sized(size[0], size[1], size[2], size[3])
				p.Lanes, p.Real, p.QFirst, p.Bits = 1<<(j/3), j%3 == 0, j%3 == 1, 12+2*((i+j)%3)
				clutter, options := j%2 == 1 && p.Loops > 1, []TransformOption{}
				if clutter {
					options = append(options, RemoveClutter())
				}
				t.Run(fmt.Sprintf("%v,lanes=%d,real=%t,q=%t,clutter=%t", size, p.Lanes, p.Real, p.QFirst, clutter), func(t *testing.T) {
					cube := randomCube(p)
					frame := record(p, cube)
					out := run(t, feed(m, testenv.Must(p.Format()), frame, make([]byte, len(frame)), frame), RangeDoppler(options...))
					want := referenceMap(p, cube, clutter)
					for k, want := range [][]float64{want, make([]float64, len(want)), want} {
						wantClose(t, floats(out.Frames[k].Data), want)
					}
				})
			}
		}
	})
}

func TestLargeFramesAreTheSameOnTheGPU(t *testing.T) {
	m := cudatest.Real(t).Memory()
	for _, p := range append(benchmarkSizes(), sized(255, 3, 4, 509)) {
		frame := run(t, Pattern(NewScene(p), Frames(1), Slots(1))).Frames[0].Data
		for _, options := range [][]TransformOption{nil, {RemoveClutter(), Windowed(Blackman)}} {
			onHost := run(t, feed(gpu.Host, testenv.Must(p.Format()), frame), RangeDoppler(options...))
			onGPU := run(t, feed(m, testenv.Must(p.Format()), frame), RangeDoppler(options...))
			wantClose(t, floats(onGPU.Frames[0].Data), floats(onHost.Frames[0].Data))
			// From one map, the detections are the same to the bit.
			want := run(t, feed(gpu.Host, onGPU.Format, onGPU.Payloads()...), CFAR(1e-3)).Frames[0].Data
			if got := run(t, feed(m, onGPU.Format, onGPU.Payloads()...), CFAR(1e-3)).Frames[0].Data; len(want) == 0 || !bytes.Equal(got, want) {
				t.Errorf("%s: got %d bytes of detections, which differ from the host's %d", onGPU.Format, len(got), len(want))
			}
		}
	}
}

func TestClutterRemovalLeavesWhatMoves(t *testing.T) {
	p := DefaultProfile()
	scene := Scene{Profile: p, Noise: 5, Targets: []Target{
		{Range: 30 * p.RangeResolution(), Amplitude: 5000}, {Range: 70 * p.RangeResolution(), Speed: -9 * p.SpeedResolution(), Amplitude: 20},
	}}
	for _, c := range []struct {
		options []TransformOption
		want    [2]int
	}{{nil, [2]int{30, 0}}, {[]TransformOption{RemoveClutter()}, [2]int{70, -9}}} {
		power := floats(run(t, Pattern(scene, Frames(1)), RangeDoppler(c.options...)).Frames[0].Data)
		if cell := slices.Index(power, slices.Max(power)); [2]int{cell % 128, cell/128 - 32} != c.want {
			t.Errorf("the peak is at bin %d, Doppler %d; want %v", cell%128, cell/128-32, c.want)
		}
	}
}

func TestStagesThatDoNotFitAreRefused(t *testing.T) {
	p := sized(4, 1, 1, 8)
	raw, iq := testenv.Must(p.Format()), testenv.Must(IQ{Type: pipeline.ComplexInt16, Samples: 32}.Format())
	lying := raw
	lying.Shape = []int{4, 1, 1, 8}
	type stages = []pipeline.Processor
	for _, c := range []struct {
		format pipeline.Format
		stages stages
		want   string
	}{
		{iq, stages{RangeDoppler()}, "range-doppler: needs raw radar frames with a chirp profile, but feed sends iq"},
		{raw, stages{CFAR(1e-6)}, "cfar: needs range-Doppler maps (put range-doppler before it)"},
		{raw, stages{Spectrum(0)}, "spectrum: needs an IQ stream"},
		{lying, stages{RangeDoppler()}, "their chirp profile describes"},
		{raw, stages{RangeDoppler(Windowed("kaiser"))}, `no window "kaiser"`},
		{raw, stages{RangeDoppler(), CFAR(math.NaN())}, "false-alarm probability of NaN"},
		{raw, stages{RangeDoppler(), CFAR(1e-6, Cells(8, 1))}, "no training cells"},
		{iq, stages{Spectrum(1 << 30)}, "give 1 to 1048576"},
		{raw, stages{RangeDoppler()}, "frame 0 has 8 bytes, but its format needs 128"},
	} {
		out, err := pipelinetest.Run(t.Context(), feed(gpu.Host, c.format, make([]byte, 8)), c.stages...)
		if wantError(t, err, c.want); len(out.Frames) > 0 {
			t.Errorf("%s: a frame got through", c.want)
		}
	}
}

func TestProcessingCostsNoAllocation(t *testing.T) {
	p := sized(32, 1, 4, 256) // large enough for several workers
	frame := run(t, Pattern(NewScene(p), Frames(1))).Frames[0].Data
	iq := testenv.Must(IQ{Type: pipeline.ComplexInt16, Samples: 1024}.Format())
	test := func(t *testing.T, m gpu.Memory) {
		wantNoAllocation(t, repeat(m, testenv.Must(p.Format()), frame, 4), nil, RangeDoppler(RemoveClutter()), CFAR(1e-6))
		wantNoAllocation(t, repeat(m, iq, frame[:iq.Size], 4), nil, Spectrum(256))
	}
	t.Run("host", func(t *testing.T) { test(t, gpu.Host) })
	t.Run("GPU", func(t *testing.T) { test(t, cudatest.Real(t).Memory()) })
}
