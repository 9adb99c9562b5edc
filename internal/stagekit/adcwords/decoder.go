// Package adcwords turns the words that a capture card stored of a TI radar into little-endian two's
// complement, and recognises those that are not in the stated encoding.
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

// Encodings lists their names.
var Encodings = []string{TwoLanesInFour, OffsetBinary, BigEndian, TwosComplement}

// A Config is the part of a radar.Profile that bears on its words.
type Config struct {
	Encoding               string
	Bits, Lanes, Receivers int
	Real                   bool
	FrameBytes             int // once decoded
}

// A Decoder decodes one recording, in pieces that may come in any order.
type Decoder struct {
	config Config
	counts *counts // nil once the samples have been judged
}

// NewDecoder says if the encoding is unknown, or does not fit the radar.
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

// Restart begins another recording, whose samples are judged afresh.
func (d *Decoder) Restart() {
	if d.config.Encoding != TwosComplement {
		d.counts = new(counts)
	}
}

// Expansion returns how many stored bytes make a decoded one.
func (d *Decoder) Expansion() int {
	if d.config.Encoding == TwoLanesInFour {
		return 2
	}
	return 1
}

// Unit returns the number of stored bytes that can only be decoded together.
func (d *Decoder) Unit() int {
	switch d.config.Encoding {
	case TwoLanesInFour:
		return 8
	case OffsetBinary, BigEndian:
		return 2
	}
	return 1
}

// removeOffset decodes offset binary of n bits. Its zero is at the middle of those bits, or of the word. Each word
// shows which, as the two ranges do not overlap.
func removeOffset(w uint16, n int) uint16 {
	if v := int(int16(w)); v >= -1<<n && v < 1<<n {
		return w - 1<<(n-1)
	}
	return w - 0x8000
}

// Decode decodes the whole units of src, which starts at one. The result is src if there is nothing to change.
// Otherwise it is the start of dst, which must have room, and may be src.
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
