package radar

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/penstock-go/penstock/internal/stagekit"
	"github.com/penstock-go/penstock/pipeline"
)

// A source is the stream in one of its formats, described as a recording.
type source struct {
	*recording
	length      int64 // of the SigMF recording whose samples these are; 0 for others
	clock       pipeline.Clock
	sensorTimed bool // capture times are exact enough to count samples by
}

func sourceOf(in pipeline.Input) (*source, error) {
	if in.Format.Kind != IQKind {
		return nil, in.Mismatch("an IQ stream, as from SigMF or VITA 49")
	}
	q, err := IQOf(in.Format)
	if err = cmp.Or(err, stagekit.OnHost(in)); err != nil {
		return nil, err
	}
	s := &source{recording: &recording{global: object{}}, clock: in.Format.Clock, sensorTimed: in.Format.Attrs["time_source"] == "sensor"}
	if text, ok := in.Format.Attrs[attrMeta]; ok {
		r, length, err := decodeAttribute(text)
		if err != nil {
			return nil, fmt.Errorf("the SigMF metadata that %s sends: %w", in.From, err)
		}
		if r.SampleRate == q.SampleRate { // else a stage has resampled, and the indices are not of these samples
			s.recording, s.length = r, length
		}
	}
	s.bigEndian = s.bigEndian && s.Type == q.Type
	s.IQ = q
	return s, nil
}

func (s *source) spell() string {
	return fmt.Sprintf("%d channels of %s at %g Hz", s.Channels, s.datatype(), s.SampleRate)
}

// contents notes where the samples in a data file came from, and so gives its metadata.
type contents struct {
	samples   int64
	stretches []stretch
	marks     [len(markedFlags)][]span // the samples that have each flag, in the file

	// Of the last frame.
	sequence uint64
	end      time.Time
	full     bool
}

// A stretch is samples that follow one another in their source, in one capture and one format.
type stretch struct {
	source    *source
	at, count int64 // in the file
	frequency float64

	// From a SigMF recording.
	from    int64 // in its dataset; -1 for other samples
	capture int   // of the source

	// From elsewhere.
	index int64     // in the sensor's stream
	date  time.Time // zero if unknown
}

var markedFlags = [...]struct {
	flag           pipeline.Flags
	label, comment string
}{
	{pipeline.Incomplete, "incomplete", "Some of these samples were lost, and are filled with zeros."},
	{pipeline.Invalid, "invalid", "The sensor says that these samples are not valid."},
	{pipeline.OverRange, "over-range", "The sensor says that some of these samples were clipped."},
}

func (c *contents) clone() contents {
	copied := *c
	copied.stretches = slices.Clone(c.stretches)
	for i, marks := range c.marks {
		copied.marks[i] = slices.Clone(marks)
	}
	return copied
}

// add notes a frame that has been written, and reports whether that may have changed the metadata.
func (c *contents) add(s *source, f pipeline.Frame) (changed bool) {
	r := stretch{source: s, at: c.samples, count: int64(f.Data().Len() / s.stride()), frequency: s.Frequency, from: -1, index: c.samples}
	if p, ok := parsePosition(f.Metadata()); ok {
		if r.frequency = cmp.Or(r.frequency, p.frequency); s.length > 0 {
			r.from, r.capture = p.sample, s.captureAt(p.sample)
		}
	}
	var last *stretch
	joined := false
	if n := len(c.stretches); n > 0 {
		last = &c.stretches[n-1]
		joined = r.follows(last) && r.capture == last.capture
		if r.from < 0 && last.from < 0 {
			joined = f.Sequence() == c.sequence+1 && f.Flags()&pipeline.Discontinuity == 0
		}
	}
	if joined && last.source == s && last.frequency == r.frequency {
		last.count += r.count
	} else {
		if missing, known := c.missingBefore(s, f); known {
			r.index = last.index + last.count + missing
		}
		r.date, changed = dateOf(f.Captured(), s.clock), true
		c.stretches = append(c.stretches, r)
	}
	for i, m := range markedFlags {
		if f.Flags()&m.flag == 0 {
			continue
		}
		if marks := c.marks[i]; len(marks) == 0 || marks[len(marks)-1].start+marks[len(marks)-1].count < r.at {
			c.marks[i] = append(marks, span{start: r.at})
		}
		c.marks[i][len(c.marks[i])-1].count += r.count
		changed = true
	}
	c.samples += r.count
	c.sequence, c.end, c.full = f.Sequence(), f.Captured().Add(duration(float64(r.count), s.SampleRate)), r.count == int64(s.Samples)
	return changed || r.from >= 0 && len(s.annotations) > 0
}

// missingBefore returns how many of the sensor's samples lie between the last frame and this one.
func (c *contents) missingBefore(s *source, f pipeline.Frame) (samples int64, known bool) {
	if len(c.stretches) == 0 {
		return 0, false
	}
	last := c.stretches[len(c.stretches)-1].source
	frames := float64(f.Sequence()) - float64(c.sequence) - 1
	missing := frames * float64(s.Samples)
	known = f.Flags()&pipeline.Discontinuity == 0 && (frames == 0 || c.full && s.Samples == last.Samples)
	if s.sensorTimed && last.sensorTimed && s.clock == last.clock && s.SampleRate > 0 {
		// Timestamps jitter, so the count of frames is preferred where they bear it out.
		timed := f.Captured().Sub(c.end).Seconds() * s.SampleRate
		if jitter := max(1.5, 2e-6*s.SampleRate); !known || math.Abs(timed-missing) > jitter {
			missing, known = max(math.Round(timed), 0), timed >= -jitter
		}
	}
	return int64(missing), known && missing >= 0 && missing < 1<<53
}

// follows reports whether the stretch goes on from another in the same SigMF recording.
func (r *stretch) follows(before *stretch) bool {
	return r.from >= 0 && before.from >= 0 && r.from == before.from+before.count && r.source == before.source
}

// describe returns the metadata of an unfinished recording, which must have samples.
func (c *contents) describe() metaFile {
	first := c.stretches[0].source
	g := maps.Clone(first.global)
	for _, key := range []string{"core:sha512", "core:dataset", "core:trailing_bytes", "core:metadata_only", "core:collection", "core:sample_rate"} {
		delete(g, key)
	}
	g["core:datatype"], g["core:num_channels"], g["core:recorder"] = first.datatype(), first.Channels, recorderName
	g["core:version"] = cmp.Or(g.text("core:version"), "1.2.0")
	if first.SampleRate > 0 {
		g["core:sample_rate"] = first.SampleRate
	}
	return metaFile{g, c.captures(first.base), c.annotations(first.base)}
}

// endsWithItsSource reports whether the file ends with a SigMF recording's last sample. If so it keeps what that
// recording says of later samples, as a part of a longer one may.
func (c *contents) endsWithItsSource() bool {
	last := c.stretches[len(c.stretches)-1]
	return last.from >= 0 && last.from+last.count == last.source.length
}

// captures numbers the file's samples from base.
func (c *contents) captures(base uint64) (list []object) {
	for _, r := range c.stretches {
		list = append(list, r.describe(base))
	}
	if r := c.stretches[len(c.stretches)-1]; c.endsWithItsSource() {
		for i := r.capture + 1; i < len(r.source.captures); i++ {
			beyond := r.source.captures[i]
			list = append(list, (&stretch{source: r.source, at: r.at + beyond.start - r.from, from: beyond.start, capture: i}).describe(base))
		}
	}
	return list
}

// describe returns the stretch's capture.
func (r *stretch) describe(base uint64) object {
	o, index, date := object{}, base+uint64(r.index), r.date
	if r.from >= 0 {
		c := r.source.captures[r.capture]
		skipped := r.from - c.start
		o, index, date = maps.Clone(c.fields), c.globalIndex()+uint64(skipped), time.Time{}
		delete(o, "core:header_bytes")
		own, dated := c.date()
		own = own.Add(duration(float64(skipped), r.source.SampleRate))
		looped := dated && r.date.Sub(own) > time.Microsecond // each pass of a loop goes on from the one before
		if skipped > 0 {
			delete(o, "core:datetime")
		}
		if looped {
			date = r.date
		} else if skipped > 0 && dated && r.source.SampleRate > 0 {
			date = own
		}
	}
	start := base + uint64(r.at)
	if o["core:sample_start"] = start; index != start || o["core:global_index"] != nil {
		o["core:global_index"] = index
	}
	if r.frequency != 0 {
		o["core:frequency"] = r.frequency
	}
	if !date.IsZero() {
		o["core:datetime"] = date.UTC().Format("2006-01-02T15:04:05.000000000Z")
	}
	return o
}

// annotations moves the sources' annotations to where their samples lie in the file, cuts them at gaps, and adds the marks.
func (c *contents) annotations(base uint64) []object {
	var spans []span
	for rest := c.stretches; len(rest) > 0; {
		n := 1
		for n < len(rest) && rest[n].follows(&rest[n-1]) {
			n++
		}
		if rest[0].from >= 0 {
			spans = appendAnnotations(spans, rest[:n], base, n == len(rest) && c.endsWithItsSource())
		}
		rest = rest[n:]
	}
	for i, m := range markedFlags {
		for _, mark := range c.marks[i] {
			spans = append(spans, span{index: base + uint64(mark.start), fields: object{
				"core:sample_count": mark.count, "core:label": m.label, "core:comment": m.comment, "core:generator": recorderName,
			}})
		}
	}
	slices.SortStableFunc(spans, func(a, b span) int { return cmp.Compare(a.index, b.index) })
	list := make([]object, len(spans))
	for i, s := range spans {
		list[i], s.fields["core:sample_start"] = s.fields, s.index
	}
	return list
}

// appendAnnotations adds copies of those for a run of stretches with no gap, with their indices in the file.
func appendAnnotations(spans []span, run []stretch, base uint64, openEnded bool) []span {
	first, last := run[0], run[len(run)-1]
	from, to := first.from, last.from+last.count
	if first.at == 0 && from == 0 {
		from = math.MinInt64
	}
	if openEnded {
		to = math.MaxInt64
	}
	shift := base + uint64(first.at) - first.source.base - uint64(first.from)
	all := first.source.annotations
	for _, a := range all[:spansBefore(all, to)] {
		start, end := max(a.start, from), min(a.start+a.count, to)
		if a.start < from && end <= start {
			continue
		}
		o := maps.Clone(a.fields)
		if a.count >= 0 && end-start != a.count {
			o["core:sample_count"] = end - start
		}
		spans = append(spans, span{index: a.index + uint64(start-a.start) + shift, fields: o})
	}
	return spans
}
