package video

import (
	"cmp"
	"errors"
	"fmt"
	"math"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/stagekit"
	"github.com/penstock-go/penstock/pipeline"
)

// TensorKind is the [pipeline.Format.Kind] of the frames that [Tensor] sends.
const TensorKind = "tensor"

// maxShrink is the largest factor by which a side may shrink. It bounds the kernel's use of shared memory.
const maxShrink = 256

// A ConvertOption configures [RGB] or [Tensor].
type ConvertOption func(*rgbStage)

// Resize sets the size of the output. If one side is 0, it is chosen to keep the picture's displayed aspect ratio. The
// filter is bilinear, with antialiasing when shrinking. A side may shrink by a factor of up to 256.
func Resize(width, height int) ConvertOption {
	return func(s *rgbStage) { s.width, s.height = width, height }
}

// Normalize maps each value v of a [Tensor], from 0 to 1, to (v - mean) / std. The arrays are in the order R, G, B.
func Normalize(mean, std [3]float64) ConvertOption {
	return func(s *rgbStage) { s.mean, s.std, s.normalize = mean, std, true }
}

// AssumeMatrix overrides the input's matrix.
func AssumeMatrix(m Matrix) ConvertOption { return func(s *rgbStage) { s.matrix = m } }

// AssumeRange overrides the input's range.
func AssumeRange(r Range) ConvertOption { return func(s *rgbStage) { s.colorRange = r } }

// RGB returns a processor that converts video of any layout to full-range [RGB24]. Frames in GPU memory are converted
// by one kernel launch, and other frames on the CPU. The output is in the same memory as the input.
//
// Chroma is interpolated according to its [Siting]. The transfer curve and the primaries are not changed, alpha is
// dropped, and an interlaced frame is treated as one picture.
func RGB(options ...ConvertOption) pipeline.Processor {
	return stagekit.Processor("rgb", new(stagekit.Apply(rgbStage{}, options)).open)
}

// Tensor is like [RGB], but produces a planar tensor for a neural network. Its shape is 3 × height × width, and element
// is [pipeline.Float16] or [pipeline.Float32]. Values are from 0 to 1, unless [Normalize] is given.
func Tensor(element pipeline.Type, options ...ConvertOption) pipeline.Processor {
	return stagekit.Processor("tensor", new(stagekit.Apply(rgbStage{element: cmp.Or(element, pipeline.Uint8)}, options)).open)
}

type rgbStage struct {
	element       pipeline.Type // empty for packed RGB
	width, height int
	mean, std     [3]float64
	normalize     bool
	matrix        Matrix
	colorRange    Range
}

// size returns the width and height of the output.
func (s *rgbStage) size(l Layout) (w, h int, err error) {
	aspect := float64(l.Width) * float64(max(l.Aspect.Num, 1)) / (float64(l.Height) * float64(max(l.Aspect.Den, 1)))
	side := func(v float64) int { return int(min(max(math.Round(v), 1), math.MaxInt32)) }
	switch w, h = s.width, s.height; {
	case w == 0 && h == 0:
		w, h = l.Width, l.Height
	case w == 0:
		w = side(float64(h) * aspect)
	case h == 0:
		h = side(float64(w) / aspect)
	}
	switch {
	case w < 1 || h < 1 || w > MaxDimension || h > MaxDimension:
		err = fmt.Errorf("resize to %d×%d: each side must be from 1 to %d", w, h, MaxDimension)
	case l.Width > w*maxShrink || l.Height > h*maxShrink:
		err = fmt.Errorf("resize %d×%d to %d×%d: a side may shrink by at most %d times", l.Width, l.Height, w, h, maxShrink)
	}
	return w, h, err
}

// plan returns the conversion plan for an input layout, and the output's format.
func (s *rgbStage) plan(l Layout) (_ *plan, f pipeline.Format, err error) {
	l.Matrix, l.Range = cmp.Or(s.matrix, l.Matrix), cmp.Or(s.colorRange, l.Range)
	if l, err = l.complete(); err != nil {
		return nil, f, err
	}
	w, h, err := s.size(l)
	if err != nil {
		return nil, f, err
	}
	to, ok := map[pipeline.Type]target{"": toPacked, pipeline.Float16: toHalf, pipeline.Float32: toFloat}[s.element]
	switch {
	case !ok:
		err = fmt.Errorf("a tensor of %s: choose float16 or float32", s.element)
	case to == toPacked && s.normalize:
		err = errors.New("packed RGB cannot be normalized: use Tensor")
	case to == toPacked:
		out := Layout{Width: w, Height: h, Pixels: RGB24, Range: Full, Rate: l.Rate}
		if h == l.Height {
			out.Scan = l.Scan
		}
		if w*l.Height == h*l.Width {
			out.Aspect = l.Aspect
		}
		f, err = out.Format()
	default:
		f, err = pipeline.Format{
			Kind: TensorKind, Type: s.element, Shape: []int{3, h, w}, Rate: l.Rate, Attrs: map[string]string{"channels": "rgb"},
		}.Complete()
	}
	if err != nil {
		return nil, f, err
	}
	p := newPlan(l, w, h, to)
	for c := 0; c < 3 && s.normalize; c++ {
		p.scale[c], p.bias[c] = 1/s.std[c], -s.mean[c]/s.std[c]
		if !(math.Abs(p.scale[c])+math.Abs(p.bias[c]) < math.MaxFloat32) || p.scale[c] == 0 {
			return nil, f, fmt.Errorf("normalize by a mean of %v and a deviation of %v: both must be finite, and the deviation not 0", s.mean[c], s.std[c])
		}
	}
	return p, f, nil
}

func (s *rgbStage) open(env *pipeline.Env) (pipeline.Handler, error) {
	in, err := stagekit.InputOfKind(env, Kind, "video")
	if err != nil {
		return nil, err
	}
	l, err := LayoutOf(in.Format)
	if err != nil {
		return nil, err
	}
	p, format, err := s.plan(l)
	if err != nil {
		return nil, err
	}
	var convert stagekit.Step
	if !in.Memory.OnDevice() {
		c := newConverter(p)
		convert = func(dst, src gpu.Span) error { c.convert(dst.Bytes(), src.Bytes()); return nil }
	} else if convert, err = p.loadKernel(env, in.Memory.Device()); err != nil {
		return nil, err
	}
	format.Clock = in.Format.Clock
	return stagekit.Transform(env, pipeline.OutputConfig{Format: format, Memory: in.Memory}, p.size, convert)
}
