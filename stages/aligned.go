package stages

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"math"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/base/size"
	"github.com/penstock-go/penstock/pipeline"
)

// AlignedKind is the [pipeline.Format.Kind] of the frames that [Align] sends.
const AlignedKind = "aligned"

// An aligned frame holds its parts in order, each at a multiple of partAlignment. Its metadata has an entry for each part:
// a uint32 length, or partMissing, and then a float32 of the nanoseconds from the frame's capture time to the part's.
// Metadata travels with a published frame and stays in host memory, so finding a part never reads GPU memory.
const (
	partAlignment = 256
	partEntry     = 8
	partMissing   = math.MaxUint32
	maxParts      = pipeline.MaxMetadata / partEntry
)

func appendPart(metadata []byte, length uint32, skew time.Duration) []byte {
	return binary.LittleEndian.AppendUint32(binary.LittleEndian.AppendUint32(metadata, length), math.Float32bits(float32(skew)))
}

// Part returns one input's data and capture time from a frame that [Align] made, in this process or another. Inputs are
// numbered from 0. It reports false if that input had no match. The data is valid for as long as the frame is.
func Part(f pipeline.Frame, input int) (data gpu.Span, captured time.Time, ok bool) {
	metadata, all, at := f.Metadata(), f.Data(), 0
	for i := 0; i <= input && len(metadata) >= partEntry; i, metadata = i+1, metadata[partEntry:] {
		length := int(binary.LittleEndian.Uint32(metadata))
		switch {
		case length == partMissing:
		case i < input:
			at = size.RoundUp(at+length, partAlignment)
		case at+length <= all.Len():
			skew := math.Float32frombits(binary.LittleEndian.Uint32(metadata[4:]))
			return all.Slice(at, at+length), f.Captured().Add(time.Duration(skew)), true
		}
	}
	return gpu.Span{}, time.Time{}, false
}

// PartFormats takes the format of [Align]'s output, and returns the format of each of its inputs.
func PartFormats(f pipeline.Format) ([]pipeline.Format, error) {
	if f.Kind != AlignedKind {
		return nil, fmt.Errorf("%s does not come from Align", f)
	}
	var parts []pipeline.Format
	err := json.Unmarshal([]byte(f.Attrs["parts"]), &parts)
	for i := 0; i < len(parts) && err == nil; i++ {
		parts[i], err = parts[i].Complete()
	}
	if err != nil {
		return nil, fmt.Errorf("the parts of an aligned format: %w", err)
	}
	return parts, nil
}

func alignedFormat(inputs []pipeline.Input) (pipeline.Format, error) {
	f := pipeline.Format{Kind: AlignedKind, Rate: inputs[0].Format.Rate, Clock: inputs[0].Format.Clock}
	var parts []pipeline.Format
	for _, in := range inputs {
		parts, f.Size = append(parts, in.Format), size.RoundUp(f.Size, partAlignment)+in.Format.Size
	}
	text, err := json.Marshal(parts)
	f.Attrs = map[string]string{"parts": string(text)}
	return f, err
}
