package radar

import "github.com/penstock-go/penstock/internal/stagekit/adcwords"

// An Encoding says how a capture card stored a radar's words. A .cfg does not record it.
//
// The zero Encoding is little-endian two's complement. A source looks at the first samples that are not blank,
// and fails if they are clearly in an encoding other than the profile's, with an error that names it.
type Encoding string

// The encodings.
const (
	// TwoLanesInFour is a two-lane radar on a DCA1000 that is set to four lanes. The last two words of
	// every four are idle, at −1 or 0, and are left out.
	TwoLanesInFour Encoding = adcwords.TwoLanesInFour
	// OffsetBinary has zero at 32,768, as a TSW1400 records, or at the middle of [Profile.Bits]: 2,048 for 12. That
	// card also has its own order, so set [Profile.Lanes] too: 1 for an xWR16xx or 68xx.
	OffsetBinary Encoding = adcwords.OffsetBinary
	// BigEndian is two's complement with the high byte first.
	BigEndian Encoding = adcwords.BigEndian
	// TwosComplement is the zero Encoding, taken on trust: for test patterns and other samples that look like another.
	TwosComplement Encoding = adcwords.TwosComplement
)

type Decoder = adcwords.Decoder

// NewDecoder returns what checks and undoes the profile's Encoding, for one recording. It is for this module's
// sources: a program only sets the Encoding.
func (p Profile) NewDecoder() (*Decoder, error) {
	return adcwords.NewDecoder(adcwords.Config{
		Encoding: string(p.Encoding), Bits: p.Bits, Lanes: p.Lanes, Receivers: p.Receivers, Real: p.Real, FrameBytes: p.FrameBytes(),
	})
}
