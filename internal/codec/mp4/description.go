package mp4

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	gomp4 "github.com/abema/go-mp4"

	"github.com/penstock-go/penstock/internal/codec"
)

// A Description is what a file states about some of its pictures.
type Description struct {
	Stated        codec.Params
	ParameterSets [][]byte

	lengthBytes int   // before each NAL unit
	fieldsOf    int   // for MJPEG that is marked as interlaced, the height of a whole picture
	err         error // why its pictures cannot be read
}

const (
	maxDescriptions   = 4096
	visualEntryFields = 78   // the bytes of a sample entry before its children
	jpegObjectType    = 0x6c // in an esds box
	convertAdvice     = "convert it with `ffmpeg -i INPUT -c:v libx264 out.mp4`, or pipe in `ffmpeg -i INPUT -f yuv4mpegpipe -`"
)

var otherCodecs = map[string]string{
	"av01": "AV1", "vp08": "VP8", "vp09": "VP9", "mp4v": "MPEG-4 part 2 or MPEG-2", "vvc1": "H.266", "vvi1": "H.266", "s263": "H.263",
	"dvh1": "Dolby Vision", "dvhe": "Dolby Vision", "apco": "ProRes", "apcs": "ProRes", "apcn": "ProRes", "apch": "ProRes", "ap4h": "ProRes",
}

func parseDescriptions(stsd box) (all []Description, err error) {
	for kind, entry := range stsd.from(8).children() {
		if len(all) == maxDescriptions {
			return nil, damaged("it has over %d sample descriptions", maxDescriptions)
		}
		var d Description
		d.err = d.parse(kind, entry)
		all = append(all, d)
	}
	return all, nil
}

func (d *Description) parse(kind string, entry box) error {
	inside := entry.from(visualEntryFields)
	d.parseColours(inside)
	switch {
	case kind == "avc1" || kind == "avc3":
		return d.parseAVC(inside.find("avcC"))
	case kind == "hvc1" || kind == "hev1":
		return d.parseHEVC(inside.find("hvcC"))
	case slices.Contains([]string{"jpeg", "mjpa", "mjpg", "MJPG", "AVDJ", "dmb1"}, kind) || kind == "mp4v" && holdsJPEG(inside.find("esds")):
		d.Stated.Codec = codec.MJPEG
		if fiel := inside.find("fiel"); len(fiel) > 0 && fiel[0] == 2 {
			d.fieldsOf = int(be.Uint16(entry[26:]))
		}
		return nil
	case kind == "encv":
		return errors.New("the video is encrypted")
	}
	return fmt.Errorf("the video is %s, and Penstock reads H.264, H.265 and MJPEG: %s", cmp.Or(otherCodecs[kind], fmt.Sprintf("of type %q", kind)), convertAdvice)
}

func holdsJPEG(b box) bool {
	var esds gomp4.Esds
	return b.decode(&esds) == nil && slices.ContainsFunc(esds.Descriptors, func(d gomp4.Descriptor) bool {
		return d.DecoderConfigDescriptor != nil && d.DecoderConfigDescriptor.ObjectTypeIndication == jpegObjectType
	})
}

func (d *Description) parseAVC(b box) error {
	if len(b) > 1 {
		b[1] = gomp4.AVCBaselineProfile // so that go-mp4 ignores the fields of high profiles, which many writers get wrong
	}
	avcC := gomp4.AVCDecoderConfiguration{AnyTypeBox: gomp4.AnyTypeBox{Type: gomp4.BoxTypeAvcC()}}
	err := b.decode(&avcC)
	d.Stated.Codec, d.lengthBytes = codec.H264, int(avcC.LengthSizeMinusOne)+1
	for _, set := range slices.Concat(avcC.SequenceParameterSets, avcC.PictureParameterSets) {
		d.ParameterSets = append(d.ParameterSets, set.NALUnit)
	}
	return err
}

func (d *Description) parseHEVC(b box) error {
	var hvcC gomp4.HvcC
	err := b.decode(&hvcC)
	d.Stated.Codec, d.lengthBytes = codec.H265, int(hvcC.LengthSizeMinusOne)+1
	for _, array := range hvcC.NaluArrays {
		for _, set := range array.Nalus {
			d.ParameterSets = append(d.ParameterSets, set.NALUnit)
		}
	}
	return err
}

// parseColours ignores a box that it cannot parse, as players do.
func (d *Description) parseColours(inside box) {
	for colr := range inside.all("colr") {
		if len(colr) < 10 || string(colr[:4]) != "nclx" && string(colr[:4]) != "nclc" { // nclc is QuickTime's, and has no range
			continue
		}
		d.Stated.Matrix = codec.MatrixOf(int(be.Uint16(colr[8:])))
		// Writers clear the flag when they know nothing, too, and limited is the default.
		if string(colr[:4]) == "nclx" && len(colr) > 10 && colr[10]&0x80 != 0 {
			d.Stated.Range = "full"
		}
	}
	if pasp := inside.find("pasp"); len(pasp) >= 8 {
		if num, den := codec.LowestTerms(int64(be.Uint32(pasp)), int64(be.Uint32(pasp[4:]))); num > 0 && max(num, den) <= 0xffff {
			d.Stated.AspectNum, d.Stated.AspectDen = num, den
		}
	}
}

// split appends a sample's NAL units, or its one JPEG. It reports false if their lengths do not add up.
func (d *Description) split(units [][]byte, data []byte) ([][]byte, bool) {
	if d.Stated.Codec == codec.MJPEG {
		return append(units, data), true
	}
	for len(data) >= d.lengthBytes {
		var n uint64
		for _, b := range data[:d.lengthBytes] {
			n = n<<8 | uint64(b)
		}
		if data = data[d.lengthBytes:]; n > uint64(len(data)) {
			return units, false
		}
		if n > 0 {
			units, data = append(units, data[:n]), data[n:]
		}
	}
	return units, len(units) > 0
}

// checkFields refuses MJPEG whose samples have a JPEG for each field. Only the first would be decoded.
func (d *Description) checkFields(data []byte) error {
	if d.fieldsOf == 0 {
		return nil
	}
	if p, err := codec.Describe(codec.MJPEG, data); err == nil && p.Height < d.fieldsOf {
		return errors.New("the video is MJPEG with a JPEG for each field: " + convertAdvice)
	}
	return nil
}
