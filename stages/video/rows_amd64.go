package video

import "golang.org/x/sys/cpu"

// vector says whether rows_amd64.s can run. It also needs F16C, which is older than AVX2.
var vector = cpu.X86.HasAVX2 && cpu.X86.HasFMA

// An unpacking says how to get a vector of values from 16 bytes of a row. Each lane picks two bytes, masks its value
// where it lies in them, and is scaled down once it has been summed.
type unpacking struct {
	pick          [lanes]uint32
	mask          [lanes]uint32
	scale         [lanes]float32
	bytes, values int // how far a vector advances in the row
}

// unpackings is indexed by coding, and then by the unused low bits of a word.
var unpackings = func() (all [codeV210 + 1][8]unpacking) {
	for c := range all {
		for unused := range all[c] {
			u := &all[c][unused]
			u.bytes, u.values = [...]int{codeByte: 8, codeWord: 16, codeBig10: 10, codeV210: 8}[c], lanes
			for n := range lanes {
				low, high, mask, shift := n, n, 255, 0
				switch coding(c) {
				case codeWord:
					low, high, mask, shift = 2*n, 2*n+1, 65535>>unused, unused
				case codeBig10:
					low, high, mask, shift = n+n/4+1, n+n/4, 1023, 6-n%4*2
				case codeV210:
					low, high, mask, shift, u.values = n/3*4+n%3, n/3*4+n%3+1, 1023, n%3*2, 6
				}
				u.pick[n], u.mask[n], u.scale[n] = uint32(low|high<<8)|0x8080<<16, uint32(mask<<shift), 1/float32(int(1)<<shift)
			}
		}
	}
	return all
}()

// weighRowsVector sets sum to the weighted sum of the rows at the start of src. It reads a little past their ends, and
// returns false if src has no room for that.
func weighRowsVector(sum []float32, src []byte, stride int, weights []float32, g *geometry) bool {
	const unrolled = 4
	u := &unpackings[g.coding][g.shift]
	rounds := ceilDiv(len(sum), unrolled*u.values)
	if (len(weights)-1)*stride+(unrolled*rounds-1)*u.bytes+16 > len(src) {
		return false
	}
	weighRows(&sum[0], &src[0], stride, &weights[0], len(weights), u, rounds)
	return true
}

//go:noescape
func weighRows(sum *float32, src *byte, stride int, weights *float32, count int, u *unpacking, rounds int)

//go:noescape
func transposeVector(dst *float32, dstPitch, dstStep int, src *float32, srcPitch, srcStep, n int)

//go:noescape
func filterAcrossVector(dst, src *float32, step int, firsts *int32, weights *float32, count, n int)

//go:noescape
func mixVector(dst, luma, cb, cr *float32, m *[6]float32, n int)

//go:noescape
func storePackedVector(dst *byte, red, green, blue *float32, n int)

//go:noescape
func storeHalvesVector(dst *byte, row *float32, n int)
