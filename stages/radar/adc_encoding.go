package radar

import "github.com/penstock-go/penstock/internal/stagekit/adcwords"

// An Encoding is how a capture card stored a radar's 16-bit words. A .cfg file does not record it.
//
// The zero Encoding is little-endian two's complement. A source examines the first samples that are not blank. If they
// are clearly in an encoding other than the profile's, it fails with an error that names the encoding to set.
type Encoding string

// The encodings.
const (
	// TwoLanesInFour is a two-lane radar recorded by a DCA1000 that is set to four lanes. The last two words of every
	// four are idle (−1 or 0), and are removed.
	TwoLanesInFour Encoding = adcwords.TwoLanesInFour
	// OffsetBinary stores zero as 32,768, as a TSW1400 does, or as the middle of [Profile.Bits], such as 2,048 for 12
	// bits. A TSW1400 also has its own sample order, so set [Profile.Lanes] too: 1 for an xWR16xx or 68xx.
	OffsetBinary Encoding = adcwords.OffsetBinary
	// BigEndian is two's complement with the high byte first.
	BigEndian Encoding = adcwords.BigEndian
	// TwosComplement is the zero Encoding without the check, for valid samples that look like another encoding.
	TwosComplement Encoding = adcwords.TwosComplement
)

// A Decoder converts stored words to the little-endian two's complement of a stream. It is only needed to write a new
// source. Pass the stored bytes to Check, which fails if they are clearly in another encoding, and then to Decode.
type Decoder = adcwords.Decoder

// NewDecoder returns a [Decoder] for one recording in the profile's [Encoding].
func (p Profile) NewDecoder() (*Decoder, error) {
	return adcwords.NewDecoder(adcwords.Config{
		Encoding: string(p.Encoding), Bits: p.Bits, Lanes: p.Lanes, Receivers: p.Receivers, Real: p.Real, FrameBytes: p.FrameBytes(),
	})
}
