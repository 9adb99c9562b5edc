package capture

import (
	"cmp"
	"encoding/binary"
	"iter"
	"slices"
	"sort"

	"github.com/penstock-go/penstock/pipeline"
)

// A Range is the bytes of a frame from Start up to, but not including, End.
type Range struct{ Start, End int }

const (
	exactTag, mergedTag = "holes=\x00\x01", "holes~\x00\x01"
	maxRanges           = (pipeline.MaxMetadata - len(exactTag)) / 8
)

// Missing returns the zero-filled ranges of a frame that is marked [pipeline.Incomplete], in order, given
// its metadata. That has room for seven. If there were more, the closest are joined, so that they
// still cover every hole, and exact is false. It returns none for any other metadata.
//
// The ranges are those of the frame that the receiver sent, also after a stage has converted it. They
// are the caller's own, and outlast the frame.
func Missing(metadata []byte) (ranges []Range, exact bool) {
	tag := string(metadata[:min(len(metadata), len(exactTag))])
	if tag != exactTag && tag != mergedTag || len(metadata)%8 != 0 {
		return nil, false
	}
	for b := range slices.Chunk(metadata[len(tag):], 8) {
		ranges = append(ranges, Range{int(binary.LittleEndian.Uint32(b)), int(binary.LittleEndian.Uint32(b[4:]))})
	}
	return ranges, tag == exactTag
}

// appendMissing is the reverse of Missing. It overwrites holes.
func appendMissing(dst []byte, holes []Range) []byte {
	slices.SortFunc(holes, func(a, b Range) int { return cmp.Compare(a.Start, b.Start) })
	kept, tag := holes[:0], exactTag
	for _, h := range holes {
		if n := len(kept); n > 0 && kept[n-1].End == h.Start {
			kept[n-1].End = h.End
			continue
		}
		if kept = append(kept, h); len(kept) > maxRanges {
			closest := 1
			for i := 2; i < len(kept); i++ {
				if kept[i].Start-kept[i-1].End < kept[closest].Start-kept[closest-1].End {
					closest = i
				}
			}
			kept[closest-1].End, tag = kept[closest].End, mergedTag
			kept = slices.Delete(kept, closest, closest+1)
		}
	}
	dst = append(dst, tag...)
	for _, h := range kept {
		dst = binary.LittleEndian.AppendUint32(binary.LittleEndian.AppendUint32(dst, uint32(h.Start)), uint32(h.End))
	}
	return dst
}

// maxSpans bounds the memory and the work that a frame full of holes takes.
const maxSpans = 1 << 16

type span struct{ start, end int64 }

// A coverage lists the filled parts of a frame, in order. No two touch.
type coverage []span

func (c coverage) is(length int64) bool { return len(c) == 1 && c[0] == span{0, length} }

func (c coverage) end() int64 {
	if len(c) == 0 {
		return 0
	}
	return c[len(c)-1].end
}

// find returns the index at which a span would go, and whether there is room for it.
func (c coverage) find(start, end int64) (int, bool) {
	i := len(c)
	if start < c.end() {
		i = sort.Search(len(c), func(i int) bool { return c[i].end > start })
	}
	return i, (i == len(c) || end <= c[i].start) && len(c) < maxSpans
}

// add marks a span as filled, unless part of it already is.
func (c *coverage) add(start, end int64) bool {
	s := *c
	i, ok := s.find(start, end)
	switch left, right := i > 0 && s[i-1].end == start, i < len(s) && s[i].start == end; {
	case !ok:
	case left && right:
		s[i-1].end = s[i].end
		*c = slices.Delete(s, i, i+1)
	case left:
		s[i-1].end = end
	case right:
		s[i].start = start
	default:
		*c = slices.Insert(s, i, span{start, end})
	}
	return ok
}

// gaps yields the start and end of each part of a frame that is not filled.
func (c coverage) gaps(length int64) iter.Seq2[int64, int64] {
	return func(yield func(int64, int64) bool) {
		at := int64(0)
		for _, s := range c {
			if at < s.start && !yield(at, s.start) {
				return
			}
			at = s.end
		}
		if at < length {
			yield(at, length)
		}
	}
}
