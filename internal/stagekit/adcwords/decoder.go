// Package adcwords converts a TI radar's 16-bit ADC words, as a capture card stored them, to little-endian two's
// complement (decoder.go). It also detects words that are not in the stated encoding (check.go).
package adcwords

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"slices"
	"strings"
)

// The encodings, as package radar describes them.
const (
	TwoLanesInFour = "two-lanes-in-four"
	OffsetBinary   = "offset-binary"
	BigEndian      = "big-endian"
	TwosComplement = "twos-complement"
)

// Encodings lists the names of the encodings.
var Encodings = []string{TwoLanesInFour, OffsetBinary, BigEndian, TwosComplement}

// A Config holds the fields of a radar.Profile that decoding needs.
type Config struct {
	Encoding               string
	Bits, Lanes, Receivers int
	Real                   bool
	FrameBytes             int // after decoding
}

// A Decoder decodes one recording. The pieces of the recording may be given in any order.
type Decoder struct {
	config Config
	stats  *wordStats // nil once the encoding has been checked
}

// NewDecoder returns a Decoder, or an error if the encoding is unknown or impossible for this radar.
func NewDecoder(c Config) (*Decoder, error) {
	switch {
	case c.Encoding != "" && !slices.Contains(Encodings, c.Encoding):
		return nil, fmt.Errorf("there is no encoding %.40q: choose one of %s", c.Encoding, strings.Join(Encodings, ", "))
	case c.Encoding == TwoLanesInFour && c.Lanes != 2 && !c.Real:
		return nil, fmt.Errorf("the encoding %s is of two lanes, but the profile has %d: add --radar-lanes 2 (in Go, set Profile.Lanes)", c.Encoding, c.Lanes)
	case c.Encoding == TwoLanesInFour && c.FrameBytes%4 != 0:
		return nil, fmt.Errorf("two lanes carry words in pairs, and a frame of this profile has %d: make the samples or the loops even", c.FrameBytes/2)
	}
	c.Bits = cmp.Or(c.Bits, 16)
	d := &Decoder{config: c}
	d.Restart()
	return d, nil
}

// Restart begins a new recording, so that Check examines the samples again.
func (d *Decoder) Restart() {
	if d.config.Encoding != TwosComplement {
		d.stats = new(wordStats)
	}
}

// Expansion returns the number of stored bytes for each decoded byte.
func (d *Decoder) Expansion() int {
	if d.config.Encoding == TwoLanesInFour {
		return 2
	}
	return 1
}

// Unit returns the number of stored bytes that must be decoded together.
func (d *Decoder) Unit() int {
	switch d.config.Encoding {
	case TwoLanesInFour:
		return 8
	case OffsetBinary, BigEndian:
		return 2
	}
	return 1
}

// removeOffset decodes an n-bit sample in offset binary. Zero is stored as 2^(n-1) or as 0x8000. The two ranges of
// words do not overlap, so each word shows which applies.
func removeOffset(w uint16, n int) uint16 {
	if v := int(int16(w)); v >= -1<<n && v < 1<<n {
		return w - 1<<(n-1)
	}
	return w - 0x8000
}

// Decode decodes the whole units in src, which must start on a unit boundary. If the encoding needs no conversion it
// returns src. Otherwise it returns a prefix of dst, which must be large enough and may be src itself.
func (d *Decoder) Decode(dst, src []byte) []byte {
	src = src[:len(src)-len(src)%d.Unit()]
	switch d.config.Encoding {
	case TwoLanesInFour:
		for i := 0; i < len(src); i += 8 {
			*(*[4]byte)(dst[i/2:]) = [4]byte(src[i:])
		}
	case OffsetBinary:
		for i := 0; i < len(src); i += 2 {
			binary.LittleEndian.PutUint16(dst[i:], removeOffset(binary.LittleEndian.Uint16(src[i:]), d.config.Bits))
		}
	case BigEndian:
		for i := 0; i < len(src); i += 2 {
			dst[i], dst[i+1] = src[i+1], src[i]
		}
	default:
		return src
	}
	return dst[:len(src)/d.Expansion()]
}
