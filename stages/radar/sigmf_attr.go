package radar

import (
	"compress/flate"
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"strings"

	"github.com/penstock-go/penstock/pipeline"
)

// A recording's metadata is sent in an attribute of the stream's format, as deflated JSON in base64.
const (
	attrMeta = "sigmf"
	// maxAttrBytes is under half of the limit, so that stages.Align can combine the formats of two such streams.
	maxAttrBytes = pipeline.MaxAttrBytes/2 - 1<<20
	// tooLarge is sent in place of metadata over maxAttrBytes. Only WriteSigMF fails on it, as no other stage needs it.
	tooLarge = "too large"
)

// A metaAttribute is the JSON in the attribute: what WriteSigMF needs to know about the source recording.
type metaAttribute struct {
	Base   uint64   `json:"base"`
	Length int64    `json:"length"` // of the dataset, in samples
	Meta   metaFile `json:"meta"`
}

// attribute encodes the metadata of a recording of length samples.
func (r *recording) attribute(length int64) (string, error) {
	s := metaAttribute{r.base, length, metaFile{Global: r.global}}
	for _, c := range r.captures {
		if len(c.fields) > 0 {
			s.Meta.Captures = append(s.Meta.Captures, c.fields)
		}
	}
	for _, a := range r.annotations {
		s.Meta.Annotations = append(s.Meta.Annotations, a.fields)
	}
	var text strings.Builder
	base64Writer := base64.NewEncoder(base64.StdEncoding, &text)
	deflated, _ := flate.NewWriter(base64Writer, flate.DefaultCompression) // the level is valid
	err := errors.Join(json.NewEncoder(deflated).Encode(s), deflated.Close(), base64Writer.Close())
	if text.Len() > maxAttrBytes {
		return tooLarge, err
	}
	return text.String(), err
}

// decodeAttribute decodes and validates an attribute, which may come from another process. length is in samples.
func decodeAttribute(text string) (r *recording, length int64, err error) {
	if text == tooLarge {
		return nil, 0, fmt.Errorf("it is over %d MiB when compressed, so it cannot be sent with the stream: "+
			"copy the recording's files, or write .npy or .raw", maxAttrBytes>>20)
	}
	inflated := flate.NewReader(base64.NewDecoder(base64.StdEncoding, strings.NewReader(text)))
	decoder := json.NewDecoder(io.LimitReader(inflated, maxMetaBytes))
	decoder.UseNumber()
	var s metaAttribute
	if err := decoder.Decode(&s); err != nil {
		return nil, 0, err
	}
	if r, err = newRecording(s.Meta); err != nil {
		return nil, 0, err
	}
	r.base = s.Base
	r.locateSpans()
	return r, s.Length, nil
}

// A position is the metadata of a frame from ReadSigMF: its first sample in the dataset, and the centre frequency
// there.
type position struct {
	sample    int64
	frequency float64
}

const (
	positionEntry = "sigmf_position"
	positionBytes = 16
)

func (p position) appendTo(dst []byte) []byte {
	le := binary.LittleEndian
	return le.AppendUint64(le.AppendUint64(dst, uint64(p.sample)), math.Float64bits(p.frequency))
}

func parsePosition(data []byte) (p position, ok bool) {
	if len(data) != positionBytes {
		return p, false
	}
	le := binary.LittleEndian
	p = position{int64(le.Uint64(data)), math.Float64frombits(le.Uint64(data[8:]))}
	return p, p.sample >= 0 && p.sample < maxDistance && math.Abs(p.frequency) <= 1e15
}
