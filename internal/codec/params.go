package codec

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/penstock-go/penstock/internal/stagekit"
	"github.com/penstock-go/penstock/pipeline"
)

// A Codec is a way of compressing pictures.
type Codec string

// The codecs.
const (
	H264  Codec = "h264"
	H265  Codec = "h265"
	MJPEG Codec = "mjpeg"
)

// The limits. Anything beyond one is refused before memory is allocated for it.
const (
	MaxSide         = 8192     // a picture's width or height, also before cropping
	MaxUnit         = 32 << 20 // the bytes of one picture, with its parameter sets
	MaxNALUs        = 1 << 16  // the NAL units of one picture
	MaxParameterSet = 8 << 10  // the bytes of one parameter set. One is kept for each id that the codec allows
	MaxReorder      = 16       // see [Params.Reorder]
)

// ErrUnsupported is wrapped by the error for video that is beyond a limit, or of a kind that Penstock does not take.
// Other errors mean that the data is damaged.
var ErrUnsupported = errors.New("unsupported video")

// The values of [Params.Chroma].
const (
	Mono      = "mono"
	Chroma420 = "420"
	Chroma422 = "422"
	Chroma444 = "444"
	Chroma440 = "440" // only in JPEG
	Chroma411 = "411" // only in JPEG
)

// Params describes a compressed stream. Only Codec is required. In the other fields, the zero value
// means that the stream does not say. Matrix, Range, Siting and Scan hold the values of package video's types.
type Params struct {
	Codec Codec
	// Width and Height are those of a picture after cropping.
	Width, Height, Depth                int
	Chroma, Matrix, Range, Siting, Scan string
	AspectNum, AspectDen                int
	// Reorder is the most pictures that may come before another in the stream and be shown after it. For H.264 that
	// does not state it, it is the most that the profile and level allow, although most such streams reorder nothing.
	Reorder int
	Rate    pipeline.Rate
	// Rotation is the degrees by which a player should turn the pictures clockwise: 0, 90, 180 or 270.
	Rotation int
}

func (c Codec) check() error {
	if c != H264 && c != H265 && c != MJPEG {
		return fmt.Errorf("%w: the codec is %.40q, not h264, h265 or mjpeg", ErrUnsupported, string(c))
	}
	return nil
}

func checkSize(width, height int64) error {
	if width > MaxSide || height > MaxSide {
		return fmt.Errorf("%w: a picture of %d×%d is over the limit of %d a side: use a smaller size", ErrUnsupported, width, height, MaxSide)
	}
	if width < 1 || height < 1 {
		return fmt.Errorf("a picture of %d×%d: each side must be from 1 to %d", width, height, MaxSide)
	}
	return nil
}

func (p Params) check() error {
	switch {
	case p.Depth != 0 && (p.Depth < 8 || p.Depth > 16):
		return fmt.Errorf("a depth of %d bits: it must be from 8 to 16", p.Depth)
	case p.Reorder < 0 || p.Reorder > MaxReorder:
		return fmt.Errorf("%d reordered pictures: the range is 0 to %d", p.Reorder, MaxReorder)
	case p.Rotation < 0 || p.Rotation > 270 || p.Rotation%90 != 0:
		return fmt.Errorf("a rotation of %d degrees: choose 0, 90, 180 or 270", p.Rotation)
	case !isRatio(p.AspectNum, p.AspectDen):
		return fmt.Errorf("a pixel aspect of %d:%d: both must be positive, or both 0", p.AspectNum, p.AspectDen)
	case !isRatio(p.Rate.Num, p.Rate.Den):
		return fmt.Errorf("a rate of %d/%d: both must be positive, or both 0", p.Rate.Num, p.Rate.Den)
	case p.Width != 0 || p.Height != 0:
		if err := checkSize(int64(p.Width), int64(p.Height)); err != nil {
			return err
		}
	}
	return cmp.Or(p.Codec.check(),
		oneOf("chroma", p.Chroma, Mono, Chroma420, Chroma422, Chroma444, Chroma440, Chroma411),
		oneOf("matrix", p.Matrix, "bt601", "bt709", "bt2020"),
		oneOf("range", p.Range, "limited", "full"),
		oneOf("siting", p.Siting, "center", "left", "topleft"),
		oneOf("scan", p.Scan, "progressive", "top_first", "bottom_first"))
}

func isRatio(num, den int) bool { return num > 0 && den > 0 || num == 0 && den == 0 }

func oneOf(what, value string, known ...string) error {
	if value == "" || slices.Contains(known, value) {
		return nil
	}
	return fmt.Errorf("unknown %s %.40q: choose from %s", what, value, strings.Join(known, ", "))
}

// CompletedBy fills in what the bitstream leaves open from what its container states. The container's rate wins,
// because that is the one which the timestamps follow.
func (p Params) CompletedBy(stated Params) Params {
	p.Matrix, p.Range = cmp.Or(p.Matrix, stated.Matrix), cmp.Or(p.Range, stated.Range)
	p.Siting, p.Scan = cmp.Or(p.Siting, stated.Siting), cmp.Or(p.Scan, stated.Scan)
	if p.AspectNum == 0 && isRatio(stated.AspectNum, stated.AspectDen) {
		p.AspectNum, p.AspectDen = stated.AspectNum, stated.AspectDen
	}
	p.Rate, p.Rotation = cmp.Or(stated.Rate, p.Rate), stated.Rotation
	return p
}

// Continuing is for a key frame in an open GOP, where a change would cost a decoder the pictures that refer back. H.264
// gives each picture its own field order, so it keeps the earlier one.
func (p Params) Continuing(earlier Params) Params {
	if p.Scan != "progressive" && earlier.Scan != "progressive" {
		p.Scan = earlier.Scan
	}
	return p
}

func (p *Params) attrs() stagekit.Attrs {
	return stagekit.Attrs{
		"codec": (*string)(&p.Codec), "width": &p.Width, "height": &p.Height, "depth": &p.Depth, "chroma": &p.Chroma,
		"matrix": &p.Matrix, "range": &p.Range, "siting": &p.Siting, "scan": &p.Scan, "reorder": &p.Reorder, "rotation": &p.Rotation,
	}
}

func checkFrameBytes(n int) error {
	if n < 1 || n > MaxUnit {
		return fmt.Errorf("frames of up to %d bytes: the range is 1 byte to %d MiB", n, MaxUnit>>20)
	}
	return nil
}

// Format returns the format of a stream whose frames hold up to maxBytes.
func (p Params) Format(maxBytes int) (pipeline.Format, error) {
	if err := cmp.Or(p.check(), checkFrameBytes(maxBytes)); err != nil {
		return pipeline.Format{}, err
	}
	attrs := p.attrs().Encode()
	maps.DeleteFunc(attrs, func(_, value string) bool { return value == "" || value == "0" })
	if p.AspectNum != 0 {
		attrs["aspect"] = fmt.Sprintf("%d:%d", p.AspectNum, p.AspectDen)
	}
	return pipeline.Format{
		Kind: stagekit.CompressedVideoKind, Type: pipeline.Uint8, Shape: []int{maxBytes}, Size: maxBytes, VariableRows: true,
		KeyFrames: p.Codec != MJPEG, Rate: p.Rate, Attrs: attrs,
	}, nil
}

// ParamsOf returns what a format states. The format may come from another process, so ParamsOf checks it.
func ParamsOf(f pipeline.Format) (Params, error) {
	if f.Kind != stagekit.CompressedVideoKind {
		return Params{}, fmt.Errorf("%s is not compressed video", f)
	}
	p := Params{Rate: f.Rate}
	err := p.attrs().Decode(f.Attrs)
	num, den, _ := strings.Cut(cmp.Or(f.Attrs["aspect"], "0:0"), ":")
	var badNum, badDen error
	p.AspectNum, badNum = strconv.Atoi(num)
	p.AspectDen, badDen = strconv.Atoi(den)
	if badNum != nil || badDen != nil {
		err = fmt.Errorf("the attribute aspect is %.40q, which is not of the form 16:15", f.Attrs["aspect"])
	}
	if f.Size != 0 { // it is 0 until the format has been completed
		err = cmp.Or(err, checkFrameBytes(f.Size))
	}
	if err = cmp.Or(err, p.check()); err != nil {
		return Params{}, fmt.Errorf("bad format of compressed video: %w", err)
	}
	return p, nil
}
