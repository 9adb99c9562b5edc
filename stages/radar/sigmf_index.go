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

// An inputStream is the input of WriteSigMF, in one format, described as a recording. Each reopening has its own.
type inputStream struct {
	*recording
	length      int64 // samples in the SigMF recording that the stream comes from; 0 for other streams
	clock       pipeline.Clock
	sensorTimed bool // capture times are precise enough to count lost samples from
}

func newInputStream(env *pipeline.Env) (*inputStream, error) {
	in, q, err := iqInput(env)
	if err = cmp.Or(err, stagekit.OnHost(in)); err != nil {
		return nil, err
	}
	s := &inputStream{recording: &recording{global: object{}}, clock: in.Format.Clock, sensorTimed: in.Format.Attrs["time_source"] == "sensor"}
	if text, ok := in.Format.Attrs[attrMeta]; ok {
		r, length, err := decodeAttribute(text)
		if err != nil {
			return nil, fmt.Errorf("the SigMF metadata that %s sends: %w", in.From, err)
		}
		if r.SampleRate == q.SampleRate { // otherwise a stage has resampled, and the indices no longer apply
			s.recording, s.length = r, length
		}
	}
	s.bigEndian = s.bigEndian && s.Type == q.Type
	s.IQ = q
	return s, nil
}

func (s *inputStream) sampleFormat() string {
	return fmt.Sprintf("%d channels of %s at %g Hz", s.Channels, s.datatype(), s.SampleRate)
}

// A fileIndex records where the samples in the output's data file came from. The metadata is generated from it.
type fileIndex struct {
	samples int64
	runs    []sampleRun
	flagged [len(annotatedFlags)][]span // for each flag, the ranges of the file that have it

	// The last frame's sequence number and end time, and whether it had the full number of samples.
	sequence uint64
	end      time.Time
	full     bool
}

// A sampleRun is a range of the file whose samples were consecutive in their source, within one capture and format.
type sampleRun struct {
	source    *inputStream
	at, count int64 // in the file
	frequency float64

	// For samples from a SigMF recording.
	from    int64 // the first sample in the source's dataset; -1 if there is none
	capture int   // the index in source.captures

	// For other samples.
	index int64     // in the sensor's stream
	date  time.Time // zero if unknown
}

var annotatedFlags = [...]struct {
	flag           pipeline.Flags
	label, comment string
}{
	{pipeline.Incomplete, "incomplete", "Some of these samples were lost, and are filled with zeros."},
	{pipeline.Invalid, "invalid", "The sensor says that these samples are not valid."},
	{pipeline.OverRange, "over-range", "The sensor says that some of these samples were clipped."},
}

func (c *fileIndex) clone() fileIndex {
	copied := *c
	copied.runs = slices.Clone(c.runs)
	for i, flagged := range c.flagged {
		copied.flagged[i] = slices.Clone(flagged)
	}
	return copied
}

// add records a frame that has been written, and reports whether the metadata may have changed.
func (c *fileIndex) add(s *inputStream, f pipeline.Frame) (changed bool) {
	r := sampleRun{source: s, at: c.samples, count: int64(f.Data().Len() / s.stride()), frequency: s.Frequency, from: -1, index: c.samples}
	if p, ok := parsePosition(f.NamedMetadata(positionEntry)); ok {
		r.frequency = cmp.Or(r.frequency, p.frequency)
		if s.length > 0 {
			r.from, r.capture = p.sample, s.captureAt(p.sample)
		}
	}
	var last *sampleRun
	contiguous := false
	if n := len(c.runs); n > 0 {
		last = &c.runs[n-1]
		contiguous = r.follows(last) && r.capture == last.capture
		if r.from < 0 && last.from < 0 {
			contiguous = f.Sequence() == c.sequence+1 && f.Flags()&pipeline.Discontinuity == 0
		}
	}
	if contiguous && last.source == s && last.frequency == r.frequency {
		last.count += r.count
	} else {
		if missing, known := c.missingBefore(s, f); known {
			r.index = last.index + last.count + missing
		}
		r.date, changed = dateOf(f.Captured(), s.clock), true
		c.runs = append(c.runs, r)
	}
	for i, m := range annotatedFlags {
		if f.Flags()&m.flag == 0 {
			continue
		}
		if flagged := c.flagged[i]; len(flagged) == 0 || flagged[len(flagged)-1].start+flagged[len(flagged)-1].count < r.at {
			c.flagged[i] = append(flagged, span{start: r.at})
		}
		c.flagged[i][len(c.flagged[i])-1].count += r.count
		changed = true
	}
	c.samples += r.count
	c.sequence, c.end, c.full = f.Sequence(), f.Captured().Add(duration(float64(r.count), s.SampleRate)), r.count == int64(s.Samples)
	return changed || r.from >= 0 && len(s.annotations) > 0
}

// missingBefore returns the number of the sensor's samples that were lost between the last frame and this one.
func (c *fileIndex) missingBefore(s *inputStream, f pipeline.Frame) (samples int64, known bool) {
	if len(c.runs) == 0 {
		return 0, false
	}
	last := c.runs[len(c.runs)-1].source
	frames := float64(f.Sequence()) - float64(c.sequence) - 1
	missing := frames * float64(s.Samples)
	known = f.Flags()&pipeline.Discontinuity == 0 && (frames == 0 || c.full && s.Samples == last.Samples)
	if s.sensorTimed && last.sensorTimed && s.clock == last.clock && s.SampleRate > 0 {
		// Timestamps jitter, so prefer the count from sequence numbers if the timestamps agree with it.
		timed := f.Captured().Sub(c.end).Seconds() * s.SampleRate
		if jitter := stagekit.TimestampJitter(s.SampleRate); !known || math.Abs(timed-missing) > jitter {
			missing, known = max(math.Round(timed), 0), timed >= -jitter
		}
	}
	return int64(missing), known && missing >= 0 && missing < 1<<53
}

// follows reports whether r directly continues another run of the same SigMF recording.
func (r *sampleRun) follows(before *sampleRun) bool {
	return r.from >= 0 && before.from >= 0 && r.from == before.from+before.count && r.source == before.source
}

// describe returns the metadata for the samples so far, without a checksum. There must be at least one sample.
func (c *fileIndex) describe() metaFile {
	first := c.runs[0].source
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

// reachesSourceEnd reports whether the file ends with the last sample of a SigMF source. If so, the source's captures
// and annotations past that sample are kept. A recording that was cut from a longer one may have those.
func (c *fileIndex) reachesSourceEnd() bool {
	last := c.runs[len(c.runs)-1]
	return last.from >= 0 && last.from+last.count == last.source.length
}

// captures returns the file's capture segments. base is the SigMF index of its first sample.
func (c *fileIndex) captures(base uint64) (list []object) {
	for _, r := range c.runs {
		list = append(list, r.describe(base))
	}
	if r := c.runs[len(c.runs)-1]; c.reachesSourceEnd() {
		for i := r.capture + 1; i < len(r.source.captures); i++ {
			beyond := r.source.captures[i]
			list = append(list, (&sampleRun{source: r.source, at: r.at + beyond.start - r.from, from: beyond.start, capture: i}).describe(base))
		}
	}
	return list
}

// describe returns the run's capture segment.
func (r *sampleRun) describe(base uint64) object {
	o, index, date := object{}, base+uint64(r.index), r.date
	if r.from >= 0 {
		c := r.source.captures[r.capture]
		skipped := r.from - c.start
		o, index, date = maps.Clone(c.fields), c.globalIndex()+uint64(skipped), time.Time{}
		delete(o, "core:header_bytes")
		own, dated := c.date()
		own = own.Add(duration(float64(skipped), r.source.SampleRate))
		looped := dated && r.date.Sub(own) > time.Microsecond // with Loop, later passes have later dates than the source's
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
	o["core:sample_start"] = start
	if index != start || o["core:global_index"] != nil {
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

// annotations returns the sources' annotations, moved to their positions in the file and split at gaps, plus those for
// flags.
func (c *fileIndex) annotations(base uint64) []object {
	var spans []span
	for rest := c.runs; len(rest) > 0; {
		n := 1
		for n < len(rest) && rest[n].follows(&rest[n-1]) {
			n++
		}
		if rest[0].from >= 0 {
			spans = appendAnnotations(spans, rest[:n], base, n == len(rest) && c.reachesSourceEnd())
		}
		rest = rest[n:]
	}
	for i, m := range annotatedFlags {
		for _, marked := range c.flagged[i] {
			spans = append(spans, span{index: base + uint64(marked.start), fields: object{
				"core:sample_count": marked.count, "core:label": m.label, "core:comment": m.comment, "core:generator": recorderName,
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

// appendAnnotations appends copies of the source's annotations that overlap consecutive runs, with indices in the file.
func appendAnnotations(spans []span, run []sampleRun, base uint64, openEnded bool) []span {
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
