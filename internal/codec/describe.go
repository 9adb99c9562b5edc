package codec

import (
	"errors"
	"fmt"

	"github.com/penstock-go/penstock/internal/base/videocodec"
)

// Describe returns what a key frame's own parameter sets or JPEG header state. It fails if any of them is beyond a limit.
func Describe(c Codec, unit []byte) (Params, error) {
	if c == MJPEG {
		header, err := parseJPEG(unit)
		return header.Params, err
	}
	p := parser{codec: c}
	pic, err := p.describe(unit)
	if err != nil {
		return Params{}, err
	}
	return pic.params(), nil
}

// Sets holds the parameter sets of a key frame, for the header of a file.
type Sets struct {
	VPS, PPS [][]byte
	SPS      []byte // the one that the picture uses. PPS has only those that go with it
	Colours  Colours
}

// SetsOf is like [Describe], for H.264 and H.265.
func SetsOf(c Codec, unit []byte) (sets Sets, err error) {
	p := parser{codec: c}
	pic, err := p.describe(unit)
	if err != nil {
		return sets, err
	}
	var spsID int
	for _, s := range p.sets {
		switch {
		case s.err != nil:
		case s.kind == kindVPS:
			sets.VPS = append(sets.VPS, s.nalu)
		case &s.sps == pic.sps:
			sets.SPS, sets.Colours, spsID = s.nalu, s.colours, s.id
		case s.kind == kindPPS && s.spsID == spsID:
			sets.PPS = append(sets.PPS, s.nalu)
		}
	}
	if sets.SPS == nil { // another has replaced it, after the first slice
		return sets, errNoSets
	}
	return sets, nil
}

func (p *parser) describe(unit []byte) (pic picture, err error) {
	if err := p.codec.check(); err != nil {
		return pic, err
	}
	for nalu := range NALUs(unit) {
		switch kind := p.codec.kindOf(nalu); {
		case kind.isParameterSet():
			if err := p.keep(nalu, true); errors.Is(err, ErrUnsupported) || errors.Is(err, errLongSet) {
				return pic, err
			}
		case kind == kindSlice && pic.sps == nil:
			if err := p.firstSlice(nalu, &pic); err != nil {
				return pic, err
			}
		}
	}
	if pic.sps == nil {
		return pic, fmt.Errorf("the frame holds no %s picture", videocodec.Title(string(p.codec)))
	}
	return pic, nil
}
