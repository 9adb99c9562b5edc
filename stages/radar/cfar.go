package radar

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"maps"
	"math"
	"slices"

	"gonum.org/v1/gonum/mathext"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/stagekit"
	"github.com/penstock-go/penstock/pipeline"
)

// A Detection is a peak of a range-Doppler map. In a frame it is these six values as float32.
type Detection struct {
	Range      float64 // metres, at the centre of its bin
	Speed      float64 // metres a second away from the radar, likewise
	Power      float64 // dB
	SNR        float64 // dB over the mean of its training cells
	RangeBin   int
	DopplerBin int // 0 stands still
}

const (
	detectionValues = 6
	detectionBytes  = 4 * detectionValues
	maxDetections   = 1024
)

// AppendDetections appends those of a frame from [CFAR], given its bytes.
func AppendDetections(dst []Detection, frame []byte) []Detection {
	for ; len(frame) >= detectionBytes; frame = frame[detectionBytes:] {
		v := func(i int) float64 { return float64(getFloat(frame, i)) }
		dst = append(dst, Detection{v(0), v(1), v(2), v(3), int(v(4)), int(v(5))})
	}
	return dst
}

// A CFAROption configures [CFAR].
type CFAROption func(*cfar)

// Cells sets how many cells on each side of a peak are skipped, and how many beyond those are averaged,
// in range and in Doppler. The defaults are 2 and 4, and the limits 32 each.
func Cells(guard, training int) CFAROption {
	return func(c *cfar) { c.guard, c.training = guard, training }
}

// CFAR returns a processor that finds targets in the maps from [RangeDoppler], by cell averaging. A cell is
// reported if it is the greatest of its neighbours, and noise alone would reach it with a probability below
// falseAlarms. The threshold allows for the number of antennas, the window and the map's edges.
//
// Each map gives one frame in host memory, for [AppendDetections]: the strongest first, and empty if there
// are none. Past 1,024 the weakest are left out, and the frame is marked [pipeline.Incomplete].
func CFAR(falseAlarms float64, options ...CFAROption) pipeline.Processor {
	return stagekit.Apply(cfar{falseAlarms: falseAlarms, guard: 2, training: 4}, options)
}

type cfar struct {
	falseAlarms     float64
	guard, training int
}

func (cfar) Name() string { return "cfar" }

// A hit is struct Hit in kernels.cu.
type hit struct {
	cell         int32
	power, noise float32
}

const hitBytes = 12

// A search appends a map's hits, in any order.
type search func(ctx context.Context, hits []hit, src gpu.Span) ([]hit, error)

func (c cfar) OpenProcessor(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	in, err := onlyInput(env, MapKind, "range-Doppler maps (put range-doppler before it)")
	if err != nil {
		return nil, err
	}
	p, err := mapProfile(in.Format)
	if err != nil {
		return nil, err
	}
	s, err := c.newStencil(p, Window(cmp.Or(in.Format.Attrs["window"], string(Hann))))
	if err != nil {
		return nil, err
	}
	find := search(s.onHost)
	if in.Memory.OnDevice() {
		if find, err = s.onDevice(newRig(env, in.Memory.Device())); err != nil {
			return nil, err
		}
	}
	format := pipeline.Format{Kind: DetectionsKind, Type: pipeline.Float32, Shape: []int{maxDetections, detectionValues},
		Rate: in.Format.Rate, Clock: in.Format.Clock, Attrs: maps.Clone(in.Format.Attrs)}
	format.Attrs["columns"] = "range_m,speed_mps,power_db,snr_db,range_bin,doppler_bin"
	out, err := env.NewOutput(pipeline.OutputConfig{Format: format, Slots: 64})
	if err != nil {
		return nil, err
	}
	var hits []hit
	return func(ctx context.Context, f pipeline.Frame) (err error) {
		if err := stagekit.CheckLength(f, 4*s.rows*s.columns); err != nil {
			return err
		}
		if hits, err = find(ctx, hits[:0], f.Data()); err != nil {
			return fmt.Errorf("frame %d: %w", f.Sequence(), err)
		}
		d, err := out.Claim(ctx)
		if err != nil {
			return err
		}
		if len(hits) > maxDetections {
			d.SetFlags(f.Flags() | pipeline.Incomplete)
		}
		return d.Send(putDetections(d.Data().Bytes(), hits, p))
	}, nil
}

// putDetections writes the strongest hits, and returns their size.
func putDetections(dst []byte, hits []hit, p Profile) int {
	slices.SortFunc(hits, func(a, b hit) int { return cmp.Or(cmp.Compare(b.power, a.power), cmp.Compare(a.cell, b.cell)) })
	hits = hits[:min(len(hits), maxDetections)]
	for i, h := range hits {
		x, y := float64(int(h.cell)%p.RangeBins()), float64(int(h.cell)/p.RangeBins()-p.Loops/2)
		for j, v := range [detectionValues]float64{x * p.RangeResolution(), y * p.SpeedResolution(), decibels(h.power), decibels(h.power) - decibels(h.noise), x, y} {
			putFloat(dst, i*detectionValues+j, float32(v))
		}
	}
	return len(hits) * detectionBytes
}

// decibels is finite for any power.
func decibels(power float32) float64 {
	if !(power > 1e-38) {
		return -380
	}
	return 10 * math.Log10(float64(min(power, math.MaxFloat32)))
}

// A stencil is the ring of training cells around a cell. It wraps in Doppler, and is cut off in range.
type stencil struct {
	rows, columns                  int
	guardY, reachY, guardX, reachX int
	factor                         []float32 // of each column: the threshold over the cells' mean
}

func (c cfar) newStencil(p Profile, w Window) (*stencil, error) {
	switch {
	case !(c.falseAlarms >= 1e-30 && c.falseAlarms <= 0.1):
		return nil, fmt.Errorf("a false-alarm probability of %g: give 1e-30 to 0.1, such as 1e-6", c.falseAlarms)
	case c.guard < 0 || c.guard > 32 || c.training < 1 || c.training > 32:
		return nil, fmt.Errorf("%d guard and %d training cells: give 0 to 32, and 1 to 32", c.guard, c.training)
	}
	s := &stencil{rows: p.Loops, columns: p.RangeBins(), guardX: c.guard, reachX: c.guard + c.training}
	s.reachY = min(s.reachX, (s.rows-1)/2)
	s.guardY = min(s.guardX, s.reachY)
	across, err := w.weights(p.Samples)
	if err != nil {
		return nil, err
	}
	down, _ := w.weights(p.Loops) // the window is known
	// A cell of noise is a sum over the antennas, so it has a gamma distribution, and its share of itself
	// plus the training cells a beta one. A window makes neighbours alike, so those count for fewer.
	antennas, alike := float64(p.Chirps*p.Receivers), correlatedCells(across)*correlatedCells(down)
	factors := map[int]float32{}
	for x := range s.columns {
		width := func(reach int) int { return min(x+reach, s.columns-1) - max(x-reach, 0) + 1 }
		cells := width(s.reachX)*(2*s.reachY+1) - width(s.guardX)*(2*s.guardY+1)
		if cells == 0 {
			return nil, fmt.Errorf("a map of %d×%d has no training cells beyond %d guard cells: use fewer", s.rows, s.columns, c.guard)
		}
		if _, ok := factors[cells]; !ok {
			factors[cells] = threshold(c.falseAlarms, antennas, max(float64(cells)/alike, 1))
		}
		s.factor = append(s.factor, factors[cells])
	}
	return s, nil
}

// correlatedCells returns how many neighbouring bins of windowed noise are worth one independent bin.
func correlatedCells(weights []float32) float64 {
	var squares, fourths float64
	for _, w := range weights {
		square := float64(w) * float64(w)
		squares, fourths = squares+square, fourths+square*square
	}
	return float64(len(weights)) * fourths / (squares * squares)
}

// threshold returns the multiple of the mean of that many independent cells which one more exceeds with
// probability p, where each sums the noise of that many antennas.
func threshold(p, antennas, cells float64) float32 {
	lo, hi := 1e-3, 1e36
	for range 48 {
		if mid := math.Sqrt(lo * hi); mathext.RegIncBeta(antennas*cells, antennas, cells/(cells+mid)) > p {
			lo = mid
		} else {
			hi = mid
		}
	}
	return float32(hi)
}

func (s *stencil) onHost(_ context.Context, hits []hit, src gpu.Span) ([]hit, error) {
	return s.scan(hits, src.Bytes()), nil
}

func (s *stencil) scan(hits []hit, data []byte) []hit {
	for y := range s.rows {
		for x := range s.columns {
			cell := y*s.columns + x
			power := getFloat(data, cell)
			if !s.isPeak(data, y, x, power) {
				continue
			}
			if noise := s.noise(data, y, x); power > s.factor[x]*noise {
				hits = append(hits, hit{int32(cell), power, noise})
			}
		}
	}
	return hits
}

// isPeak gives a tie to the first cell, so that no two peaks touch.
func (s *stencil) isPeak(data []byte, y, x int, power float32) bool {
	cell := y*s.columns + x
	for _, dy := range [...]int{0, -1, 1} {
		row := (y + dy + s.rows) % s.rows * s.columns
		for other := row + max(x-1, 0); other <= row+min(x+1, s.columns-1); other++ {
			if v := getFloat(data, other); !(power > v) && (power != v || other < cell) {
				return false
			}
		}
	}
	return true
}

// noise adds in the order of radar_cfar, so that both give the same bits.
func (s *stencil) noise(data []byte, y, x int) float32 {
	var sum, count float32
	for dy := -s.reachY; dy <= s.reachY; dy++ {
		row := (y + dy + s.rows) % s.rows * s.columns
		for c := max(x-s.reachX, 0); c <= min(x+s.reachX, s.columns-1); c++ {
			if max(dy, -dy) > s.guardY || max(c-x, x-c) > s.guardX {
				sum, count = sum+getFloat(data, row+c), count+1
			}
		}
	}
	return sum / count
}

// onDevice has the kernel write its few hits straight into pinned memory. The handler must wait for them,
// since their number is the length of the frame that it sends.
func (s *stencil) onDevice(g *rig) (search, error) {
	kernel, factor, counter := g.kernel("radar_cfar"), g.table(s.factor), g.table([]float32{0})
	most := (s.rows + 1) / 2 * ((s.columns + 1) / 2) // peaks that do not touch
	list := g.alloc(g.device.Pinned(), most*hitBytes+4)
	var base uint32
	return func(ctx context.Context, hits []hit, src gpu.Span) ([]hit, error) {
		total := list.Slice(most*hitBytes, list.Len())
		err := stagekit.CheckAligned(src, 4)
		if err == nil {
			err = g.stream.Launch(kernel, gpu.Cover(s.rows*s.columns), gpu.Pointer(list), gpu.Pointer(counter), gpu.Pointer(src), gpu.Pointer(factor),
				gpu.Int32(int32(base)), arg(s.rows), arg(s.columns), arg(s.guardY), arg(s.reachY), arg(s.guardX), arg(s.reachX))
		}
		if err == nil {
			err = g.stream.Copy(total, counter)
		}
		if err == nil {
			err = g.stream.Sync(ctx)
		}
		if err != nil {
			return hits, err
		}
		n := binary.LittleEndian.Uint32(total.Bytes()) - base
		base += n
		for h := list.Bytes()[:int(n)*hitBytes]; len(h) > 0; h = h[hitBytes:] {
			hits = append(hits, hit{int32(binary.LittleEndian.Uint32(h)), getFloat(h, 1), getFloat(h, 2)})
		}
		return hits, nil
	}, g.err
}
