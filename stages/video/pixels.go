package video

// Pixels names the way in which a frame's samples are arranged. Chroma sizes round up.
type Pixels string

// The planar arrangements hold Y, then Cb, then Cr, at 8 to 16 bits. A sample of over 8 bits lies in
// the low bits of a little-endian 16-bit word.
const (
	Mono    Pixels = "mono" // Y alone
	YUV411  Pixels = "yuv411"
	YUV420  Pixels = "yuv420"
	YUV422  Pixels = "yuv422"
	YUV444  Pixels = "yuv444"
	YUVA444 Pixels = "yuva444" // with alpha as a fourth plane
)

// The packed arrangements.
const (
	// NV12 is 4:2:0: a plane of Y, then one of Cb Cr pairs. A sample of over 8 bits lies in the high
	// bits of a little-endian 16-bit word, as in P010 and P016.
	NV12 Pixels = "nv12"
	// UYVY is 8-bit 4:2:2, as Cb Y0 Cr Y1. It is also the 8-bit pixel group of RFC 4175.
	UYVY Pixels = "uyvy"
	// YUYV is 8-bit 4:2:2, as Y0 Cb Y1 Cr.
	YUYV Pixels = "yuyv"
	// UYVP is 10-bit 4:2:2, as Cb Y0 Cr Y1 in five big-endian bytes: the pixel group of RFC 4175 and
	// ST 2110-20.
	UYVP Pixels = "uyvp"
	// V210 is 10-bit 4:2:2, with six pixels in four little-endian words and rows padded to 128 bytes.
	V210 Pixels = "v210"
	// RGB24 is 8-bit R G B.
	RGB24 Pixels = "rgb24"
	// BGR24 is 8-bit B G R.
	BGR24 Pixels = "bgr24"
)

// An arrangement is what a Pixels value means.
type arrangement struct {
	components int
	subX, subY uint // chroma subsampling, as shifts
	depth      int  // the only depth, or 0 for any
	planar     bool
}

var arrangements = map[Pixels]arrangement{
	Mono:    {components: 1, planar: true},
	YUV411:  {components: 3, subX: 2, planar: true},
	YUV420:  {components: 3, subX: 1, subY: 1, planar: true},
	YUV422:  {components: 3, subX: 1, planar: true},
	YUV444:  {components: 3, planar: true},
	YUVA444: {components: 4, planar: true},
	NV12:    {components: 3, subX: 1, subY: 1},
	UYVY:    {components: 3, subX: 1, depth: 8},
	YUYV:    {components: 3, subX: 1, depth: 8},
	UYVP:    {components: 3, subX: 1, depth: 10},
	V210:    {components: 3, subX: 1, depth: 10},
	RGB24:   {components: 3, depth: 8},
	BGR24:   {components: 3, depth: 8},
}

func (p Pixels) isRGB() bool { return p == RGB24 || p == BGR24 }

// A coding is how the n-th value of a row is stored. The numbers are rgb.cu's too.
type coding int32

const (
	codeByte  coding = iota
	codeWord         // little-endian
	codeBig10        // ten bits each, the most significant first
	codeV210         // three to a little-endian 32-bit word
)

// A component locates the samples of Y, Cb, Cr or alpha, or of R, G or B. Sample x of row y is value
// first + x×step of the row that begins at byte offset + y×stride.
type component struct {
	offset, stride int
	first, step    int
	width, height  int
}

// A geometry locates every sample of a frame. It is the one description of the arrangements, which
// the host code and the kernels both follow.
type geometry struct {
	arrangement
	coding coding
	shift  uint // unused low bits of a word
	parts  [4]component
	row    int // bytes in a row of the first plane, less any padding
	align  int // what a stride must be a multiple of
	size   int
}

func ceilShift(n int, shift uint) int { return (n + 1<<shift - 1) >> shift }

// geometry needs a known arrangement, a depth, and dimensions within their limits.
func (l Layout) geometry() geometry {
	g := geometry{arrangement: arrangements[l.Pixels], align: 1}
	w, h := l.Width, l.Height
	cw, ch := ceilShift(w, g.subX), ceilShift(h, g.subY)
	if l.Depth > 8 {
		g.coding, g.align = codeWord, 2
	}
	sample := g.align
	stride := func(natural int, shift uint) int {
		if l.Stride == 0 {
			return natural
		}
		return l.Stride >> shift
	}
	plane := func(stride, first, step, width, height int) component {
		c := component{g.size, stride, first, step, width, height}
		g.size += stride * height
		return c
	}
	packed := func(row, lumaStep, chromaStep int, first [3]int) {
		g.row = row
		y := plane(stride(row, 0), first[0], lumaStep, w, h)
		g.parts = [4]component{y, {0, y.stride, first[1], chromaStep, cw, h}, {0, y.stride, first[2], chromaStep, cw, h}}
	}
	switch l.Pixels {
	case NV12:
		if g.row = 2 * cw * sample; l.Depth > 8 {
			g.shift = uint(16 - l.Depth)
		}
		g.parts[0] = plane(stride(w*sample, 0), 0, 1, w, h)
		g.parts[1] = plane(stride(g.row, 0), 0, 2, cw, ch)
		g.parts[2] = g.parts[1]
		g.parts[2].first = 1
	case UYVY:
		packed(4*cw, 2, 4, [3]int{1, 0, 2})
	case YUYV:
		packed(4*cw, 2, 4, [3]int{0, 1, 3})
	case UYVP:
		g.coding, g.align = codeBig10, 1
		packed(5*cw, 2, 4, [3]int{1, 0, 2})
	case V210:
		g.coding, g.align = codeV210, 4
		packed((w+47)/48*128, 2, 4, [3]int{1, 0, 2})
		g.row = (w + 5) / 6 * 16
	case RGB24:
		packed(3*w, 3, 3, [3]int{0, 1, 2})
	case BGR24:
		packed(3*w, 3, 3, [3]int{2, 1, 0})
	default:
		g.row, g.align = w*sample, sample<<g.subX
		for i := range g.components {
			if i == 1 || i == 2 {
				g.parts[i] = plane(stride(cw*sample, g.subX), 0, 1, cw, ch)
			} else {
				g.parts[i] = plane(stride(g.row, 0), 0, 1, w, h)
			}
		}
	}
	return g
}

// unpack copies row y of a component to dst, which is as long as the component is wide.
func (g *geometry) unpack(dst []uint16, frame []byte, c *component, y int) {
	row, n := frame[c.offset+y*c.stride:], c.first
	switch g.coding {
	case codeByte:
		for x := range dst {
			dst[x] = uint16(row[n])
			n += c.step
		}
	case codeWord:
		for x := range dst {
			dst[x] = (uint16(row[2*n]) | uint16(row[2*n+1])<<8) >> g.shift
			n += c.step
		}
	case codeBig10:
		for x := range dst {
			at := n + n>>2
			dst[x] = (uint16(row[at])<<8 | uint16(row[at+1])) >> (6 - 2*(n&3)) & 1023
			n += c.step
		}
	case codeV210:
		for x := range dst {
			at, place := n/3*4+n%3, n%3
			dst[x] = (uint16(row[at]) | uint16(row[at+1])<<8) >> (2 * place) & 1023
			n += c.step
		}
	}
}

// pack is the reverse of unpack, into a frame that began as zeros.
func (g *geometry) pack(frame []byte, src []uint16, c *component, y int) {
	row := frame[c.offset+y*c.stride:]
	for x, v := range src {
		var low, high int
		switch n := c.first + x*c.step; g.coding {
		case codeByte:
			row[n] = byte(v)
			continue
		case codeWord:
			low, high, v = 2*n, 2*n+1, v<<g.shift
		case codeBig10:
			low, high, v = n+n>>2+1, n+n>>2, v<<(6-2*(n&3))
		case codeV210:
			low, high, v = n/3*4+n%3, n/3*4+n%3+1, v<<(2*(n%3))
		}
		row[low] |= byte(v)
		row[high] |= byte(v >> 8)
	}
}
