package stages

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/pipeline"
)

// AlignedKind is the [pipeline.Format.Kind] of the frames that [Align] sends.
const AlignedKind = "aligned"

// An aligned format has its inputs' parts in order: one for a plain input, and none for one that is absent. Two
// attributes tell which are whose.
const (
	attrPartCounts = "part_counts" // for each input, as in "1,0,3"
	attrInputs     = "inputs"      // a JSON list of what the parts do not say of each input's format, or null if it is absent
)

// Part returns one input's data from a frame that [Align] made, in this process or another, and its capture time by the
// first input's clock. Inputs are numbered from 0. It reports false if that input had no match. The data is valid for as
// long as the frame is. [pipeline.Frame.Part] finds the same data by name.
func Part(f pipeline.Frame, input int) (data gpu.Span, captured time.Time, ok bool) {
	format := f.Format()
	first, count := partsOfInput(format, input)
	if count == 0 {
		return gpu.Span{}, time.Time{}, false
	}
	start := min(format.PartOffset(first), f.Data().Len())
	end := start
	for i := first; i < first+count; i++ {
		part := f.Part(format.Parts[i].Name)
		if ok = ok || part.Present; part.Data.Len() > 0 {
			end = format.PartOffset(i) + part.Data.Len()
		}
	}
	var offset time.Duration
	if i := slices.IndexFunc(f.Items(), func(it pipeline.Item) bool { return it.Index == input }); i >= 0 {
		offset, ok = f.Items()[i].Offset, true
	}
	if !ok {
		return gpu.Span{}, time.Time{}, false
	}
	return f.Data().Slice(start, end), f.Captured().Add(offset), true
}

// partsOfInput finds an input's parts. It finds none in a format that is malformed, as a peer's may be.
func partsOfInput(f pipeline.Format, input int) (first, count int) {
	if f.Kind != AlignedKind || input < 0 {
		return 0, 0
	}
	for rest := f.Attrs[attrPartCounts]; input >= 0; input-- {
		var word string
		var err error
		word, rest, _ = strings.Cut(rest, ",")
		first += count
		if count, err = strconv.Atoi(word); err != nil || count < 0 || count > len(f.Parts)-first {
			return 0, 0
		}
	}
	return first, count
}

// PartFormats takes the format of [Align]'s output, and returns the format of each of its inputs. An input that has not
// appeared yet has the zero Format.
func PartFormats(f pipeline.Format) ([]pipeline.Format, error) {
	if f.Kind != AlignedKind {
		return nil, fmt.Errorf("%s does not come from Align", f)
	}
	var described []*pipeline.Format
	err := json.Unmarshal([]byte(f.Attrs[attrInputs]), &described)
	inputs := make([]pipeline.Format, len(described))
	for i, rest := range described {
		if rest != nil && err == nil {
			first, count := partsOfInput(f, i)
			inputs[i], err = inputFormat(*rest, f.Parts[first:first+count])
		}
	}
	if err != nil {
		return nil, fmt.Errorf("the parts of an aligned format: %w", err)
	}
	return inputs, nil
}

// inputFormat is the reverse of splitFormat.
func inputFormat(rest pipeline.Format, parts []pipeline.Format) (pipeline.Format, error) {
	if len(parts) != max(len(rest.Parts), 1) {
		return rest, errors.New("its attributes do not match its parts")
	}
	if len(rest.Parts) == 0 {
		whole := parts[0]
		whole.Name, whole.Metadata, whole.Items = rest.Name, rest.Metadata, rest.Items
		return whole.Complete()
	}
	for i, part := range parts {
		part.Name = rest.Parts[i].Name
		rest.Parts[i] = part
	}
	return rest.Complete()
}

// splitFormat returns the parts that an input becomes, and the rest of its format. Attributes, which may be large,
// are in only one of them.
func splitFormat(name string, f pipeline.Format) (parts []pipeline.Format, rest *pipeline.Format) {
	if len(f.Parts) == 0 {
		rest = &pipeline.Format{Name: f.Name, Metadata: f.Metadata, Items: f.Items}
		f.Name, f.Metadata, f.Items = name, nil, 0
		return []pipeline.Format{f}, rest
	}
	parts, f.Parts = slices.Clone(f.Parts), make([]pipeline.Format, len(f.Parts))
	for i := range parts {
		f.Parts[i].Name, parts[i].Name = parts[i].Name, name+"."+parts[i].Name
	}
	return parts, &f
}

func alignedFormat(inputs []pipeline.Input) (pipeline.Format, error) {
	f := pipeline.Format{Kind: AlignedKind, Rate: inputs[0].Format.Rate, Clock: inputs[0].Format.Clock, Items: len(inputs)}
	counts, described := make([]string, len(inputs)), make([]*pipeline.Format, len(inputs))
	var names []string
	for i, in := range inputs {
		name := partName(in.From, func(name string) bool { return slices.Contains(names, name) })
		names = append(names, name) // also if it is absent, so that the others keep their names when it appears
		var parts []pipeline.Format
		if !in.Absent {
			parts, described[i] = splitFormat(name, in.Format)
		}
		for _, part := range parts {
			part.Name = partName(part.Name, func(name string) bool { return f.PartIndex(name) >= 0 })
			f.Parts = append(f.Parts, part)
		}
		counts[i] = strconv.Itoa(len(parts))
	}
	text, err := json.Marshal(described)
	f.Attrs = map[string]string{attrPartCounts: strings.Join(counts, ","), attrInputs: string(text)}
	return f, err
}

// partName makes a stage's name valid for a part, and unique.
func partName(name string, taken func(string) bool) string {
	name = strings.Map(func(r rune) rune {
		if r == '/' || r == '\\' || r == utf8.RuneError || !strconv.IsGraphic(r) {
			return '_'
		}
		return r
	}, cmp.Or(name, "input"))
	for n, suffix := 2, ""; ; n, suffix = n+1, fmt.Sprint("#", n) {
		cut := strings.ToValidUTF8(name[:min(len(name), pipeline.MaxName-len(suffix))], "")
		if !taken(cut + suffix) {
			return cut + suffix
		}
	}
}
