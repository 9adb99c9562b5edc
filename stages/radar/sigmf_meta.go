package radar

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/penstock-go/penstock/pipeline"
)

const (
	maxMetaBytes = 64 << 20
	maxIndex     = 1 << 53 // the greatest that JSON's numbers hold exactly
	// The attributes in which a recording's metadata travels, and how much of it may.
	attrMeta     = "sigmf"
	maxMetaAttr  = 240 << 10
	metaSuffix   = ".sigmf-meta"
	dataSuffix   = ".sigmf-data"
	tarSuffix    = ".sigmf"
	recorderName = "Penstock"
)

// An object is a part of a SigMF metadata file. Keys that this package does not know stay in it.
type object map[string]any

// number returns 0 for a key that is absent. A number in quotes counts as one.
func (o object) number(key string, lo, hi float64) (float64, error) {
	v, ok := o[key]
	if !ok || v == nil {
		return 0, nil
	}
	text := fmt.Sprint(v)
	n, err := strconv.ParseFloat(strings.TrimSpace(text), 64)
	if err != nil || !(n >= lo && n <= hi) {
		return 0, fmt.Errorf("%s is %.40q: it must be a plain number from %g to %g", key, text, lo, hi)
	}
	o[key] = n
	return n, nil
}

func (o object) index(dst *int64, key string) error {
	n, err := o.number(key, 0, maxIndex)
	if err == nil && n != math.Trunc(n) {
		err = fmt.Errorf("%s is %g: it must be a whole number", key, n)
	}
	*dst = int64(n)
	return err
}

func (o object) text(key string) string {
	if o[key] == nil {
		return ""
	}
	return strings.TrimSpace(fmt.Sprint(o[key]))
}

// tidy spells the core keys as the standard does.
func (o object) tidy() error {
	for key, v := range o {
		if plain := strings.ToLower(strings.TrimSpace(key)); plain != key && strings.HasPrefix(plain, "core:") {
			if _, twice := o[plain]; twice {
				return fmt.Errorf("%.40q is given twice, in different spellings", plain)
			}
			delete(o, key)
			o[plain] = v
		}
	}
	return nil
}

type metaFile struct {
	Global      object   `json:"global"`
	Captures    []object `json:"captures"`
	Annotations []object `json:"annotations"`
}

// A span is a capture or an annotation. Its start counts from the dataset's first sample.
type span struct {
	start, count int64 // count is of annotations, and -1 if not given
	headerBytes  int64
	frequency    float64
	fields       object
}

// A recording is a metadata file, checked.
type recording struct {
	IQ                    // but for Samples
	global                object
	captures, annotations []span // in order; the first capture starts at 0
	bigEndian             bool
	trailingBytes         int64
}

var datatypePattern = regexp.MustCompile(`^([cr])(f32|f64|i32|i16|u32|u16|i8|u8)(_le|_be)?$`)

// datatypes gives the type of each width as a real sample, and as a complex one if there is such a type.
var datatypes = map[string][2]pipeline.Type{
	"f64": {pipeline.Float64, pipeline.Complex128}, "f32": {pipeline.Float32, pipeline.Complex64},
	"i32": {pipeline.Int32}, "i16": {pipeline.Int16, pipeline.ComplexInt16}, "i8": {pipeline.Int8, pipeline.ComplexInt8},
	"u32": {pipeline.Uint32}, "u16": {pipeline.Uint16}, "u8": {pipeline.Uint8},
}

func (r *recording) setDatatype(name string) error {
	m := datatypePattern.FindStringSubmatch(strings.ToLower(name))
	if m == nil {
		return fmt.Errorf("core:datatype is %.40q, which is unknown: it must be c or r, then f64, f32, i32, i16, i8, u32, u16 or u8, then _le or _be, as in ci16_le", name)
	}
	types := datatypes[m[2]]
	if m[3] == "" && types[0].Size() > 1 {
		return fmt.Errorf("core:datatype is %q, which gives no byte order: write %s_le or %[2]s_be", name, m[0])
	}
	r.Type, r.bigEndian = types[0], m[3] == "_be" && types[0].Size() > 1
	if m[1] == "c" {
		r.Type, r.Pairs = cmp.Or(types[1], types[0]), types[1] == ""
	}
	return nil
}

func (r *recording) datatype() string {
	element, isComplex := r.element()
	name := "r"
	if isComplex {
		name = "c"
	}
	for width, types := range datatypes {
		if types[0] == element {
			name += width
		}
	}
	switch {
	case element.Size() == 1:
		return name
	case r.bigEndian:
		return name + "_be"
	}
	return name + "_le"
}

// swap changes the byte order of samples, if the recording's is not the frames'.
func (r *recording) swap(data []byte) {
	if !r.bigEndian {
		return
	}
	element, _ := r.element()
	for size := element.Size(); len(data) >= size; data = data[size:] {
		slices.Reverse(data[:size])
	}
}

func decodeMeta(r io.Reader) (m metaFile, err error) {
	text, err := readText(r, maxMetaBytes)
	if err != nil {
		return m, err
	}
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.UseNumber()
	err = decoder.Decode(&m)
	line := func(offset int64) int {
		return 1 + bytes.Count(text[:min(max(offset-1, 0), int64(len(text)))], []byte("\n"))
	}
	if e, ok := errors.AsType[*json.SyntaxError](err); ok {
		return m, fmt.Errorf("line %d is not JSON, which allows no comments, single quotes or trailing commas: %w", line(e.Offset), err)
	}
	if e, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return m, fmt.Errorf("line %d has a misplaced %s: the file is an object, in which global is an object, and captures and annotations are lists of objects", line(e.Offset), e.Value)
	}
	switch {
	case err != nil:
		return m, errors.New("the file is empty, or cut off in its JSON")
	case len(bytes.TrimSpace(text[decoder.InputOffset():])) > 0:
		return m, fmt.Errorf("there is more text after the JSON ends on line %d", line(decoder.InputOffset()))
	case m.Global == nil:
		return m, errors.New("there is no global object: this is not SigMF metadata")
	}
	return m, nil
}

func parseMeta(text io.Reader) (*recording, error) {
	m, err := decodeMeta(text)
	if err == nil {
		err = m.Global.tidy()
	}
	if err != nil {
		return nil, err
	}
	r := &recording{global: m.Global}
	channels, offset := int64(1), int64(0)
	if r.global["core:num_channels"] != nil {
		if err := r.global.index(&channels, "core:num_channels"); err != nil || channels < 1 || channels > maxChannels {
			return nil, fmt.Errorf("core:num_channels is %.40q: it must be a whole number from 1 to %d", r.global.text("core:num_channels"), maxChannels)
		}
	}
	r.Channels = int(channels)
	r.SampleRate, err = r.global.number("core:sample_rate", 0, 1e13)
	if err := errors.Join(err, r.setDatatype(r.global.text("core:datatype")), r.global.index(&offset, "core:offset"),
		r.global.index(&r.trailingBytes, "core:trailing_bytes")); err != nil {
		return nil, err
	}
	if r.captures, err = parseSpans("capture", m.Captures); err != nil {
		return nil, err
	}
	if r.annotations, err = parseSpans("annotation", m.Annotations); err != nil {
		return nil, err
	}
	// Indices should count from core:offset, but some writers count from the start of the file.
	if len(r.captures) == 0 || r.captures[0].start >= offset {
		for _, spans := range [][]span{r.captures, r.annotations} {
			for i := range spans {
				spans[i].start -= offset
			}
		}
	}
	if len(r.captures) == 0 || r.captures[0].start > 0 {
		r.captures = slices.Insert(r.captures, 0, span{fields: object{}})
	}
	if !slices.ContainsFunc(r.captures, func(c span) bool { return c.frequency != r.captures[0].frequency }) {
		r.Frequency = r.captures[0].frequency
	}
	return r, nil
}

func parseSpans(what string, list []object) ([]span, error) {
	spans := make([]span, len(list))
	for i, o := range list {
		if o == nil {
			return nil, fmt.Errorf("%s %d is null: it must be an object", what, i)
		}
		s, err := &spans[i], o.tidy()
		if err == nil {
			s.frequency, err = o.number("core:frequency", -1e15, 1e15)
		}
		var global int64
		if err := errors.Join(err, o.index(&s.start, "core:sample_start"), o.index(&s.count, "core:sample_count"),
			o.index(&s.headerBytes, "core:header_bytes"), o.index(&global, "core:global_index")); err != nil {
			return nil, fmt.Errorf("%s %d: %w", what, i, err)
		}
		if s.fields = o; o["core:sample_count"] == nil {
			s.count = -1
		}
	}
	slices.SortStableFunc(spans, func(a, b span) int { return cmp.Compare(a.start, b.start) })
	return spans, nil
}

// attribute returns as much of the metadata as a format can carry, and what had to be left out.
func (r *recording) attribute() (text, leftOut string) {
	m := metaFile{Global: r.global}
	for _, c := range r.captures {
		if len(c.fields) > 0 {
			m.Captures = append(m.Captures, c.fields)
		}
	}
	for _, a := range r.annotations {
		m.Annotations = append(m.Annotations, a.fields)
	}
	for _, try := range []struct {
		leftOut string
		meta    metaFile
	}{{"", m}, {"the annotations", metaFile{m.Global, m.Captures, nil}}, {"the annotations and captures", metaFile{Global: m.Global}}} {
		if data, err := json.Marshal(try.meta); err == nil && len(data) <= maxMetaAttr {
			return string(data), try.leftOut
		}
	}
	return `{"global":{"core:datatype":"` + r.datatype() + `"}}`, "all but the datatype"
}

// A position is the metadata of a frame from ReadSigMF: where in the recording it starts, and the frequency there.
type position struct {
	sample    int64
	frequency float64
}

const (
	positionTag   = "SigMF\x00\x00\x01"
	positionBytes = len(positionTag) + 16
)

func (p position) appendTo(dst []byte) []byte {
	le := binary.LittleEndian
	return le.AppendUint64(le.AppendUint64(append(dst, positionTag...), uint64(p.sample)), math.Float64bits(p.frequency))
}

func parsePosition(data []byte) (p position, ok bool) {
	if len(data) != positionBytes || string(data[:len(positionTag)]) != positionTag {
		return p, false
	}
	le := binary.LittleEndian
	p = position{int64(le.Uint64(data[8:])), math.Float64frombits(le.Uint64(data[16:]))}
	return p, p.sample >= 0 && p.sample <= maxIndex && math.Abs(p.frequency) <= 1e15
}
