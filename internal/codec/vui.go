package codec

import (
	"fmt"
	"math"

	"github.com/penstock-go/penstock/pipeline"
)

// This file gives meaning to the numbers that the sequence parameter sets of H.264 and H.265 have in common.

// maxStatedRate is in frames a second. An encoder that has no fixed rate states the rate of its clock, such as 1,000 or 90,000.
const maxStatedRate = 999

// MatrixOf returns the [Params.Matrix] for the matrix coefficients of ITU-T H.273, which MP4 uses too.
func MatrixOf(coefficients int) string {
	switch coefficients {
	case 1, 7: // SMPTE 240M is within 2% of BT.709
		return "bt709"
	case 4, 5, 6: // and the FCC's is within 1% of BT.601
		return "bt601"
	case 9:
		return "bt2020"
	}
	return ""
}

// setPicture sets the size and sampling. crop holds the left, right, top and bottom offsets, which count chroma samples.
// With fields, each line of the offsets stands for two.
func (p *Params) setPicture(width, height int64, crop [4]int64, chromaFormat int, fields bool) error {
	if err := checkSize(width, height); err != nil {
		return err
	}
	unitX, unitY := [...]int64{1, 2, 2, 1}[chromaFormat], [...]int64{1, 2, 1, 1}[chromaFormat]
	if fields {
		unitY *= 2
	}
	width, height = width-unitX*(crop[0]+crop[1]), height-unitY*(crop[2]+crop[3])
	p.Width, p.Height, p.Chroma = int(width), int(height), [...]string{Mono, Chroma420, Chroma422, Chroma444}[chromaFormat]
	p.setSiting(0)
	return checkSize(width, height)
}

func (p *Params) setSiting(location int) {
	if p.Siting = ""; p.Chroma == Chroma420 && location < 3 {
		p.Siting = [...]string{"left", "center", "topleft"}[location]
	}
}

func (p *Params) setRange(full bool) {
	if p.Range = "limited"; full {
		p.Range = "full"
	}
}

// Colours holds the numbers of ITU-T H.273 that an SPS states.
type Colours struct {
	Stated                      bool
	Primaries, Transfer, Matrix uint8
}

func (s *sps) setColours(c Colours) error {
	if c.Matrix == 0 && s.Chroma == Chroma444 { // with subsampling, 0 is an encoder's mistake
		return fmt.Errorf("%w: its pictures are coded as RGB: encode them as YUV", ErrUnsupported)
	}
	s.colours, s.Matrix = c, MatrixOf(int(c.Matrix))
	return nil
}

const extendedAspect = 255

// aspects is Table E-1 of both standards.
var aspects = [...][2]int{
	{}, {1, 1}, {12, 11}, {10, 11}, {16, 11}, {40, 33}, {24, 11}, {20, 11}, {32, 11}, {80, 33}, {18, 11}, {15, 11}, {64, 33},
	{160, 99}, {4, 3}, {3, 2}, {2, 1},
}

func (p *Params) setAspect(index, num, den int) {
	if index < len(aspects) {
		p.AspectNum, p.AspectDen = aspects[index][0], aspects[index][1]
	} else if index == extendedAspect && num > 0 && den > 0 {
		p.AspectNum, p.AspectDen = LowestTerms(int64(num), int64(den))
	}
}

// rateOf returns num/den in its lowest terms, or no rate if that is not a plausible one.
func rateOf(num, den int64) pipeline.Rate {
	if num < 1 || den < 1 || num > maxStatedRate*den || den > 1000*num {
		return pipeline.Rate{}
	}
	n, d := LowestTerms(num, den)
	return pipeline.Rate{Num: n, Den: d}
}

// LowestTerms reduces a fraction. It returns zeros unless both terms are positive, and then fit in 31 bits.
func LowestTerms(num, den int64) (int, int) {
	if num < 1 || den < 1 {
		return 0, 0
	}
	divisor := num
	for rest := den; rest != 0; { // Euclid's algorithm: math/big would allocate for each key frame
		divisor, rest = rest, divisor%rest
	}
	if num, den = num/divisor, den/divisor; max(num, den) > math.MaxInt32 {
		return 0, 0
	}
	return int(num), int(den)
}
