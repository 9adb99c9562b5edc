package cudatest

import "encoding/binary"

// The test pattern's kernels, which tests in many packages need.
func init() {
	Register("pattern_fill", func(c *Call) {
		pointer, n, sequence := c.Uint64(), int(c.Uint64()), c.Uint64()
		frame := c.Bytes(pointer, n)
		for i := 0; i < n; i += 8 {
			word := patternWord(sequence, i)
			copy(frame[i:], word[:])
		}
	})
	Register("pattern_stamp", func(c *Call) {
		pointer, stride, count, n, sequence := c.Uint64(), c.Uint64(), c.Uint64(), int(c.Uint64()), c.Uint64()
		for k := range count {
			word := patternWord(sequence+k, 0)
			copy(c.Bytes(pointer+k*stride, n), word[:])
		}
	})
	Register("pattern_check", func(c *Call) {
		pointer, n, sequence, wrong := c.Uint64(), int(c.Uint64()), c.Uint64(), c.Uint64()
		frame := c.Bytes(pointer, n)
		for i := 0; i < n; i += 8 {
			word, length := patternWord(sequence, i), min(8, n-i)
			if string(frame[i:i+length]) != string(word[:length]) {
				binary.LittleEndian.PutUint64(c.Bytes(wrong, 8), uint64(i+1))
				return
			}
		}
	})
}

func patternWord(sequence uint64, offset int) (word [8]byte) {
	x := (sequence+1)*0x9e3779b97f4a7c15 + uint64(offset/8)*0xd1b54a32d192ed03
	binary.LittleEndian.PutUint64(word[:], x^x>>29)
	return word
}
