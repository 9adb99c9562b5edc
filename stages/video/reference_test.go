package video

import (
	"encoding/binary"
	"math"
	"math/rand/v2"

	"github.com/x448/float16"

	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
)

// A picture is a frame as plain arrays of samples, by component and row.
type picture struct {
	Layout
	samples [][][]uint16
}

func randomPicture(l Layout, random *rand.Rand) picture {
	p := picture{Layout: testenv.Must(l.complete())}
	g := p.geometry()
	for _, c := range g.parts[:g.components] {
		rows := make([][]uint16, c.height)
		for y := range rows {
			for range c.width {
				rows[y] = append(rows[y], uint16(random.IntN(1<<p.Depth)))
			}
		}
		p.samples = append(p.samples, rows)
	}
	return p
}

func pictureOf(l Layout, frame []byte) picture {
	p, g := picture{Layout: l}, l.geometry()
	for _, c := range g.parts[:g.components] {
		rows := make([][]uint16, c.height)
		for y := range rows {
			rows[y] = make([]uint16, c.width)
			g.unpack(rows[y], frame, &c, y)
		}
		p.samples = append(p.samples, rows)
	}
	return p
}

func (p picture) bytes() []byte {
	g := p.geometry()
	frame := make([]byte, g.size)
	for i, rows := range p.samples {
		for y, row := range rows {
			g.pack(frame, row, &g.parts[i], y)
		}
	}
	return frame
}

// reference converts a picture in float64, a pixel at a time, from the equations of the standards.
// It returns planes of R, G and B from 0 to 1. The layout must state its siting, range and matrix.
func (p picture) reference(width, height int) []float64 {
	a := p.Pixels.describe()
	sample := func(c, x, y int) float64 {
		spacingX, spacingY, siteX, siteY := 1.0, 1.0, 0.0, 0.0
		if c > 0 {
			spacingX, spacingY = math.Exp2(float64(a.subX)), math.Exp2(float64(a.subY))
		}
		if p.Siting == Center {
			siteX = (spacingX - 1) / 2
		}
		if p.Siting != TopLeft {
			siteY = (spacingY - 1) / 2
		}
		scaleX, scaleY := float64(p.Width)/float64(width), float64(p.Height)/float64(height)
		atX, atY := (float64(x)+0.5)*scaleX-0.5, (float64(y)+0.5)*scaleY-0.5
		reachX, reachY := max(scaleX, spacingX), max(scaleY, spacingY)
		var sum, total float64
		for j := max(0, int((atY-reachY)/spacingY)-1); j < min(len(p.samples[c]), int((atY+reachY)/spacingY)+2); j++ {
			row := p.samples[c][j]
			for i := max(0, int((atX-reachX)/spacingX)-1); i < min(len(row), int((atX+reachX)/spacingX)+2); i++ {
				w := max(0, 1-math.Abs(float64(i)*spacingX+siteX-atX)/reachX) * max(0, 1-math.Abs(float64(j)*spacingY+siteY-atY)/reachY)
				sum, total = sum+w*float64(row[i]), total+w
			}
		}
		code, n := sum/total, float64(p.Depth)
		switch chroma := c > 0 && !p.Pixels.IsRGB(); {
		case chroma && p.Range == Full:
			return (code - math.Exp2(n-1)) / (math.Exp2(n) - 1)
		case chroma:
			return (code/math.Exp2(n-8) - 128) / 224
		case p.Range == Full:
			return code / (math.Exp2(n) - 1)
		}
		return (code/math.Exp2(n-8) - 16) / 219
	}
	// Y's shares of R, G and B, and the divisors of Cb and Cr, as each standard prints them.
	k := map[Matrix][5]float64{
		BT601:  {0.299, 0.587, 0.114, 1.772, 1.402},
		BT709:  {0.2126, 0.7152, 0.0722, 1.8556, 1.5748},
		BT2020: {0.2627, 0.6780, 0.0593, 1.8814, 1.4746},
	}[p.Matrix]
	out := make([]float64, 3*width*height)
	for i := range width * height {
		x, y := i%width, i/width
		r := sample(0, x, y)
		g, b := r, r
		if p.Pixels.IsRGB() {
			g, b = sample(1, x, y), sample(2, x, y)
		} else if luma := r; p.Pixels != Mono {
			b, r = luma+k[3]*sample(1, x, y), luma+k[4]*sample(2, x, y)
			g = (luma - k[0]*r - k[2]*b) / k[1]
		}
		for c, v := range []float64{r, g, b} {
			out[c*width*height+i] = min(max(v, 0), 1)
		}
	}
	return out
}

// planes reads what RGB or Tensor sent as planes of R, G and B. Bytes become 0 to 1.
func planes(element pipeline.Type, data []byte) []float64 {
	out := make([]float64, len(data)/element.Size())
	for i := range out {
		switch element {
		case pipeline.Float16:
			out[i] = float64(float16.Frombits(binary.LittleEndian.Uint16(data[2*i:])).Float32())
		case pipeline.Float32:
			out[i] = float64(math.Float32frombits(binary.LittleEndian.Uint32(data[4*i:])))
		default:
			out[i%3*len(out)/3+i/3] = float64(data[i]) / 255
		}
	}
	return out
}

// difference returns the largest and the mean absolute difference. A NaN makes both NaN.
func difference(a, b []float64) (worst, mean float64) {
	if len(a) != len(b) {
		return math.NaN(), math.NaN()
	}
	for i := range a {
		d := math.Abs(a[i] - b[i])
		worst, mean = max(worst, d), mean+d/float64(len(a))
	}
	return worst, mean
}
