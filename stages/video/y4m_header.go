package video

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/penstock-go/penstock/pipeline"
)

const (
	y4mMagic   = "YUV4MPEG2"
	y4mFrame   = "FRAME"
	maxY4MLine = 4096

	// y4mLongFrame is the metadata of a frame whose FRAME line does not fit there.
	y4mLongFrame = y4mFrame + "\nlong"

	// Y4M has no tag for the matrix. Other readers skip an X tag that they do not know.
	rangeTag, matrixTag = "XCOLORRANGE=", "XCOLORMATRIX="
)

var (
	y4mScans   = map[string]Scan{"p": Progressive, "t": TopFirst, "b": BottomFirst, "m": Mixed, "?": ""}
	y4mSitings = map[string]Siting{"jpeg": Center, "mpeg2": Left, "paldv": TopLeft}
	y4mChroma  = regexp.MustCompile(`^(?:(mono|411|420|422|444)(?:p?(\d\d?))?|(420)(jpeg|mpeg2|paldv)|444(alpha))$`)
)

// parseY4M reads a stream's header, without its newline.
func parseY4M(line string) (Layout, error) {
	l, err := parseY4MTags(line)
	if err != nil {
		return Layout{}, fmt.Errorf("the Y4M header %.80q: %w", line, err)
	}
	if l.spell() != line {
		l.header = line
	}
	return l, nil
}

func parseY4MTags(line string) (Layout, error) {
	words := strings.FieldsFunc(line, func(r rune) bool { return r == ' ' || r == '\t' || r == '\r' })
	if len(words) == 0 || !strings.EqualFold(words[0], y4mMagic) || strings.Contains(line, "\n") {
		return Layout{}, errors.New("it must be one line that begins with " + y4mMagic)
	}
	l := Layout{Width: -1, Height: -1}
	var chroma, oldChroma string
	var tags []string
	for _, word := range words[1:] {
		ok, value := true, strings.ToLower(word[1:])
		switch strings.ToUpper(word[:1]) {
		case "W":
			l.Width, ok = parseCount(value)
		case "H":
			l.Height, ok = parseCount(value)
		case "F":
			if l.Rate.Num, l.Rate.Den, ok = parsePair(value, ":"); !isRatio(l.Rate.Num, l.Rate.Den) {
				l.Rate = pipeline.Rate{} // "0:1" is written for unknown too
			}
		case "A":
			if l.Aspect.Num, l.Aspect.Den, ok = parsePair(value, ":"); !isRatio(l.Aspect.Num, l.Aspect.Den) {
				l.Aspect = Aspect{}
			}
		case "I":
			l.Scan, ok = y4mScans[value]
		case "C":
			chroma, ok = value, value != ""
		case "X":
			switch key, setting, _ := strings.Cut(value, "="); {
			case key == "colorrange" && (setting == string(Limited) || setting == string(Full)):
				l.Range = Range(setting)
			case key == "colormatrix" && setting != "" && oneOf("", Matrix(setting), BT601, BT709, BT2020) == nil:
				l.Matrix = Matrix(setting)
			case key == "yscss":
				oldChroma = setting
				fallthrough
			default:
				tags = append(tags, "X"+strings.ToValidUTF8(word[1:], "?"))
			}
		}
		if !ok {
			return l, fmt.Errorf("cannot read the tag %.40q", word)
		}
	}
	if l.Width < 0 || l.Height < 0 {
		return l, errors.New("it needs a width (W) and a height (H)")
	}
	l.Tags = strings.Join(tags, " ")
	chroma = cmp.Or(chroma, oldChroma, "420jpeg")
	m := y4mChroma.FindStringSubmatch(chroma)
	switch {
	case m == nil:
		return l, fmt.Errorf("unknown colour space %.40q: it must be mono, 411, 420, 422 or 444, with any depth (420p10), "+
			"or 420jpeg, 420mpeg2, 420paldv or 444alpha", chroma)
	case m[5] != "":
		l.Pixels = YUVA444
	case m[1] == "mono":
		l.Pixels = Mono
	default:
		l.Pixels, l.Siting = Pixels("yuv"+m[1]+m[3]), y4mSitings[m[4]]
	}
	l.Depth, _ = strconv.Atoi(m[2]) // none is the default
	return l.complete()
}

// spell returns the usual header for a planar layout.
func (l Layout) spell() string {
	chroma := strings.TrimPrefix(string(l.Pixels), "yuv")
	switch {
	case l.Pixels == YUVA444:
		chroma = "444alpha"
	case l.Depth > 8 && l.Pixels == Mono:
		chroma += strconv.Itoa(l.Depth)
	case l.Depth > 8:
		chroma += "p" + strconv.Itoa(l.Depth)
	case l.Pixels == YUV420:
		chroma += keyOf(y4mSitings, cmp.Or(l.Siting, Center))
	}
	line := fmt.Sprintf("%s W%d H%d F%d:%d I%s A%d:%d C%s", y4mMagic, l.Width, l.Height,
		l.Rate.Num, l.Rate.Den, keyOf(y4mScans, l.Scan), l.Aspect.Num, l.Aspect.Den, chroma)
	if l.Tags != "" {
		line += " " + l.Tags
	}
	if l.Range != "" {
		line += " " + rangeTag + strings.ToUpper(string(l.Range))
	}
	if l.Matrix != "" {
		line += " " + matrixTag + strings.ToUpper(string(l.Matrix))
	}
	return line
}

func keyOf[V comparable](m map[string]V, value V) string {
	for k, v := range m {
		if v == value {
			return k
		}
	}
	return ""
}

// planar returns the layout in which Y4M holds the same samples.
func (l Layout) toPlanar() (Layout, error) {
	from := l.Pixels.describe()
	switch {
	case from.rgb:
		return l, fmt.Errorf("Y4M cannot hold %s: write .png, .npy or .raw, or leave out the conversion to RGB", l.Pixels)
	case l.Pixels == YUVA444 && l.Depth > 8:
		return l, fmt.Errorf("Y4M holds alpha only at 8 bits, not %d: write .raw", l.Depth)
	case from.storage == semiPlanar:
		l.Siting = cmp.Or(l.Siting, Left) // planar 4:2:0 has another default
	}
	for _, to := range pixelFormats {
		if to.storage == planar && to.components == from.components && to.subX == from.subX && to.subY == from.subY {
			l.Pixels = to.name
		}
	}
	l.Stride = 0
	return l, nil
}

// y4mHeader returns the header for a planar layout: the source's own, if that still tells the truth.
func (l Layout) y4mHeader() string {
	source := l.header
	l.header = ""
	if said, err := parseY4MTags(source); err == nil && said == l {
		return source
	}
	return l.spell()
}
