package radar

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"slices"
	"strings"
)

// An Encoding is how a capture card stored a radar's 16-bit words. A .cfg file does not record it.
//
// The zero Encoding is little-endian two's complement. A source examines the first samples that are not blank. If they
// are clearly in an encoding other than the profile's, it fails with an error that names the encoding to set.
type Encoding string

// The encodings.
const (
	// TwoLanesInFour is a two-lane radar recorded by a DCA1000 that is set to four lanes. The last two words of every
	// four are idle (−1 or 0), and are removed.
	TwoLanesInFour Encoding = "two-lanes-in-four"
	// OffsetBinary stores zero as 32,768, as a TSW1400 does, or as the middle of [Profile.Bits], such as 2,048 for 12
	// bits. A TSW1400 also has its own sample order, so set [Profile.Lanes] too: 1 for an xWR16xx or 68xx.
	OffsetBinary Encoding = "offset-binary"
	// BigEndian is two's complement with the high byte first.
	BigEndian Encoding = "big-endian"
	// TwosComplement is the zero Encoding without the check, for valid samples that look like another encoding.
	TwosComplement Encoding = "twos-complement"
)

// Encodings returns the names of the encodings.
func Encodings() []string {
	return []string{string(TwoLanesInFour), string(OffsetBinary), string(BigEndian), string(TwosComplement)}
}

// A Decoder converts stored words to the little-endian two's complement of a stream. It is only needed to write a new
// source. Pass the stored bytes to Check, which fails if they are clearly in another encoding, and then to Decode.
// The pieces of a recording may be given in any order.
type Decoder struct {
	profile Profile
	stats   *wordStats // nil once the encoding has been checked
}

// NewDecoder returns a [Decoder] for one recording, or an error if the profile's [Encoding] is unknown or impossible.
func (p Profile) NewDecoder() (*Decoder, error) {
	switch {
	case p.Encoding != "" && !slices.Contains(Encodings(), string(p.Encoding)):
		return nil, fmt.Errorf("there is no encoding %.40q: choose one of %s", p.Encoding, strings.Join(Encodings(), ", "))
	case p.Encoding == TwoLanesInFour && p.Lanes != 2 && !p.Real:
		return nil, fmt.Errorf("the encoding %s is of two lanes, but the profile has %d: add --radar-lanes 2 (in Go, set Profile.Lanes)", p.Encoding, p.Lanes)
	case p.Encoding == TwoLanesInFour && p.FrameBytes()%4 != 0:
		return nil, fmt.Errorf("two lanes carry words in pairs, and a frame of this profile has %d: make the samples or the loops even", p.FrameBytes()/2)
	}
	p.Bits = cmp.Or(p.Bits, 16)
	d := &Decoder{profile: p}
	d.Restart()
	return d, nil
}

// Restart begins a new recording, so that Check examines the samples again.
func (d *Decoder) Restart() {
	if d.profile.Encoding != TwosComplement {
		d.stats = new(wordStats)
	}
}

// Expansion returns the number of stored bytes for each decoded byte.
func (d *Decoder) Expansion() int {
	if d.profile.Encoding == TwoLanesInFour {
		return 2
	}
	return 1
}

// Unit returns the number of stored bytes that must be decoded together.
func (d *Decoder) Unit() int {
	switch d.profile.Encoding {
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
	switch d.profile.Encoding {
	case TwoLanesInFour:
		for i := 0; i < len(src); i += 8 {
			*(*[4]byte)(dst[i/2:]) = [4]byte(src[i:])
		}
	case OffsetBinary:
		for i := 0; i < len(src); i += 2 {
			binary.LittleEndian.PutUint16(dst[i:], removeOffset(binary.LittleEndian.Uint16(src[i:]), d.profile.Bits))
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
