package video

import (
	"encoding/binary"
	"math"
	"unsafe"

	"github.com/x448/float16"
)

// These are the inner loops of convert_host.go. Each leaves its work to rows_amd64.s if the CPU has the instructions.
// Rows of floats must have the room that [pitch] gives.

// lanes is the number of floats in a vector.
const lanes = 8

// transpose turns n squares of lanes × lanes floats. A square's rows are a pitch apart, and squares are a step apart.
func transpose(dst []float32, dstPitch, dstStep int, src []float32, srcPitch, srcStep, n int) {
	_, _ = dst[(n-1)*dstStep+(lanes-1)*dstPitch+lanes-1], src[(n-1)*srcStep+(lanes-1)*srcPitch+lanes-1]
	if vector {
		transposeVector(&dst[0], dstPitch, dstStep, &src[0], srcPitch, srcStep, n)
		return
	}
	for square := range n {
		for y := range lanes {
			to, from := (*[lanes]float32)(dst[square*dstStep+y*dstPitch:]), src[square*srcStep+y:]
			for x := range to {
				to[x] = from[x*srcPitch]
			}
		}
	}
}

// filterAcross resamples columns of lanes floats. The source has a sample in every step-th column.
func filterAcross(dst, src []float32, step int, f *filter) {
	_, _ = dst[lanes*len(f.firsts)-1], src[lanes*((f.limit+f.count-1)*step+1)-1]
	if vector {
		filterAcrossVector(&dst[0], &src[0], step, &f.firsts[0], &f.weights[0], f.count, len(f.firsts))
		return
	}
	for x, first := range f.firsts {
		var s0, s1, s2, s3, s4, s5, s6, s7 float32 // Go would not keep an array in registers
		for k, w := range f.weights[x*f.count:][:f.count] {
			v := (*[lanes]float32)(src[lanes*(int(first)+k)*step:])
			s0, s1, s2, s3, s4, s5, s6, s7 = s0+w*v[0], s1+w*v[1], s2+w*v[2], s3+w*v[3], s4+w*v[4], s5+w*v[5], s6+w*v[6], s7+w*v[7]
		}
		*(*[lanes]float32)(dst[lanes*x:]) = [lanes]float32{s0, s1, s2, s3, s4, s5, s6, s7}
	}
}

// mix computes one of R, G and B. m holds its row of the plan's matrix, and then its scale and bias.
func mix(dst, luma, cb, cr []float32, m *[6]float32) {
	luma, cb, cr = luma[:len(dst)], cb[:len(dst)], cr[:len(dst)]
	if vector {
		mixVector(&dst[0], &luma[0], &cb[0], &cr[0], m, len(dst))
		return
	}
	m0, m1, m2, m3, scale, bias := m[0], m[1], m[2], m[3], m[4], m[5]
	for x := range dst {
		dst[x] = saturate(m0*luma[x]+m1*cb[x]+m2*cr[x]+m3)*scale + bias
	}
}

// saturate clamps v to 0..1. It compares the bits as integers, which takes neither a branch nor the care for NaN that
// min and max of floats do.
func saturate(v float32) float32 {
	const one = 0x3f800000
	return math.Float32frombits(uint32(min(max(int32(math.Float32bits(v)), 0), one)))
}

func storePacked(dst []byte, rgb *[3][]float32) {
	x, n := 0, len(rgb[0])
	if dst = dst[:3*n]; vector && n >= lanes {
		x = n / lanes * lanes
		storePackedVector(&dst[0], &rgb[0][0], &rgb[1][0], &rgb[2][0], x)
	}
	for ; x < n; x++ {
		dst[3*x], dst[3*x+1], dst[3*x+2] = byte(int32(rgb[0][x]+0.5)), byte(int32(rgb[1][x]+0.5)), byte(int32(rgb[2][x]+0.5))
	}
}

func storeHalves(dst []byte, row []float32) {
	x, n := 0, len(row)
	if dst = dst[:2*n]; vector && n >= lanes {
		x = n / lanes * lanes
		storeHalvesVector(&dst[0], &row[0], x)
	}
	for ; x < n; x++ {
		binary.LittleEndian.PutUint16(dst[2*x:], float16.Fromfloat32(row[x]).Bits())
	}
}

func storeFloats(dst []byte, row []float32) {
	if vector { // so the CPU is little-endian
		copy(dst[:4*len(row)], unsafe.Slice((*byte)(unsafe.Pointer(&row[0])), 4*len(row)))
		return
	}
	for x, v := range row {
		binary.LittleEndian.PutUint32(dst[4*x:], math.Float32bits(v))
	}
}
