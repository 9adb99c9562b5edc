package video

import (
	"encoding/binary"
	"math"
	"runtime"

	"github.com/x448/float16"

	"github.com/penstock-go/penstock/internal/stagekit"
)

// A converter runs a plan on the CPU, with one band of rows for each core. It is not safe for concurrent use.
type converter struct {
	*plan
	weights  [2][]float32 // for luma and for chroma: the weights of all column taps, concatenated
	workers  *stagekit.Workers
	row      func(worker, y int)
	dst, src []byte
}

// bandPixels is the smallest band that is worth another goroutine.
const bandPixels = 1 << 16

func newConverter(p *plan) *converter {
	c := &converter{plan: p}
	for isChroma, f := range p.columns {
		for _, t := range f.taps {
			for k := range t.Count {
				c.weights[isChroma] = append(c.weights[isChroma], f.weight(t, k))
			}
		}
	}
	in := p.parts[0]
	bands := make([]band, max(1, min(runtime.GOMAXPROCS(0), p.height, max(in.width*in.height, p.width*p.height)/bandPixels)))
	for i := range bands {
		bands[i] = band{converter: c, samples: make([]uint16, in.width), vertical: make([]float32, in.width)}
		for k := range bands[i].resampled {
			bands[i].resampled[k] = make([]float32, p.width)
		}
	}
	c.workers, c.row = stagekit.NewWorkers(len(bands)), func(worker, y int) { bands[worker].convertRow(y) }
	return c
}

// convert converts one frame. src must hold a whole frame, and dst must have room for the result.
func (c *converter) convert(dst, src []byte) {
	c.dst, c.src = dst, src
	c.workers.Run(c.height, c.row)
}

// A band holds the scratch rows of one goroutine.
type band struct {
	*converter
	samples   []uint16
	vertical  []float32
	resampled [3][]float32
}

// resample returns component i along output row y. The result is valid until the next call for that component.
func (b *band) resample(i, y int) []float32 {
	part, isChroma, out := &b.parts[i], min(i, 1), b.resampled[i]
	samples, vertical := b.samples[:part.width], b.vertical[:part.width]
	sameWidth := part.width == b.width && b.parts[0].width == b.width && (isChroma == 0 || b.subX == 0)
	if sameWidth {
		vertical = out
	}
	clear(vertical)
	t := b.rows[isChroma].taps[y]
	for k := range t.Count {
		b.unpack(samples, b.src, part, int(t.First+k))
		w := b.rows[isChroma].weight(t, k)
		for x, v := range samples {
			vertical[x] += w * float32(v)
		}
	}
	if sameWidth {
		return out
	}
	weights := b.weights[isChroma]
	for x, t := range b.columns[isChroma].taps {
		var sum float32
		for k, v := range vertical[t.First : t.First+t.Count] {
			sum += v * weights[k]
		}
		out[x], weights = sum, weights[t.Count:]
	}
	return out
}

func (b *band) convertRow(y int) {
	luma := b.resample(0, y)
	cb, cr := luma, luma
	if b.components > 1 {
		cb, cr = b.resample(1, y)[:len(luma)], b.resample(2, y)[:len(luma)]
	}
	for c, m := range b.matrix {
		m0, m1, m2, m3 := float32(m[0]), float32(m[1]), float32(m[2]), float32(m[3])
		scale, bias := float32(b.scale[c]), float32(b.bias[c])
		at := (c*b.height + y) * b.width
		switch b.target {
		case toPacked:
			out := b.dst[3*y*b.width+c:]
			for x, v := range luma {
				out[3*x] = byte(int32(saturate(m0*v+m1*cb[x]+m2*cr[x]+m3)*scale + 0.5))
			}
		case toHalf:
			out := b.dst[2*at:]
			for x, v := range luma {
				binary.LittleEndian.PutUint16(out[2*x:], float16.Fromfloat32(saturate(m0*v+m1*cb[x]+m2*cr[x]+m3)*scale+bias).Bits())
			}
		case toFloat:
			out := b.dst[4*at:]
			for x, v := range luma {
				binary.LittleEndian.PutUint32(out[4*x:], math.Float32bits(saturate(m0*v+m1*cb[x]+m2*cr[x]+m3)*scale+bias))
			}
		}
	}
}

// saturate clamps v to 0..1. It is faster than min and max, which also handle NaN.
func saturate(v float32) float32 {
	if v < 0 {
		return 0
	}
	if v > 1 {
		return 1
	}
	return v
}
