package mp4

import (
	"cmp"
	"fmt"
	"time"

	"github.com/penstock-go/penstock/internal/codec"
	"github.com/penstock-go/penstock/internal/stagekit"
)

// A fragment ends at a key frame, or when it holds this much.
const (
	fragmentTime    = 500 * time.Millisecond
	fragmentBytes   = 4 << 20
	fragmentSamples = 1024
)

// A Frame is a frame of a compressed stream.
type Frame struct {
	Data     []byte
	Captured time.Time
	Key      bool
	Resumes  bool // it is a key frame, and the first or the first after a break
}

// An Outcome says what a [Writer] did with a frame.
type Outcome int

// The outcomes.
const (
	Kept    Outcome = iota
	Retimed         // it was kept, but the clock has stepped, so its time is not its capture time
	Skipped         // it cannot be decoded, as it refers to a picture from before a break
)

// A Writer writes one video track as fragmented MP4. It is not safe for concurrent use.
//
// The header is written once, so the parameter sets also stay in the key frames, where decoders find their changes.
type Writer struct {
	write  func([]byte) error
	stated codec.Params // by SetParams
	params codec.Params // by the last key frame too
	err    error        // of a write, after which the file must not go on

	times     timeline
	reorders  bool
	fragments uint32 // how many were written
	written   int    // the frames in them

	// After a restart at a key frame, pictures may follow that are shown before it.
	leading, closed bool // closed says that they do not refer to earlier ones
	restartedAt     time.Time

	// The open fragment.
	samples     []sample
	startsKey   bool
	data, whole []byte
}

// NewWriter returns a writer that gives each whole fragment to one call of write.
func NewWriter(write func([]byte) error) *Writer { return &Writer{write: write} }

// SetParams describes the frames from now on.
func (w *Writer) SetParams(p codec.Params) error {
	if w.fragments > 0 && p.Codec != w.params.Codec {
		if err := w.Flush(); err != nil {
			return err
		}
		return fmt.Errorf("after %d frames the video changed from %s to %s, and an MP4 file holds one codec: %w",
			w.written, w.params.Codec, p.Codec, stagekit.ErrNeedsAnotherFile)
	}
	if w.stated = p; w.fragments == 0 {
		w.params = p
	} else { // the next key frame brings any other change
		w.times.setRate(cmp.Or(p.Rate, w.params.Rate))
	}
	return nil
}

// Buffered returns how many frames wait for [Writer.Flush].
func (w *Writer) Buffered() int { return len(w.samples) }

// Write adds a frame. The first must be a key frame, and is written at once.
func (w *Writer) Write(f Frame) (Outcome, error) {
	if w.err != nil {
		return Kept, w.err
	}
	if f.Key = f.Key || w.params.Codec == codec.MJPEG; f.Key {
		if err := w.complete(f.Data); err != nil && w.fragments == 0 {
			return Kept, fmt.Errorf("the first key frame cannot be described in an MP4 header: %w", err)
		}
	}
	first := w.fragments == 0
	if first {
		w.times = newTimeline(w.params.Rate, f.Captured, w.params.Reorder)
	}
	decoded, shown, outcome := w.place(f, first)
	if outcome == Skipped {
		return outcome, nil
	}
	if n := len(w.samples); n > 0 {
		w.samples[n-1].duration = uint32(decoded - w.samples[n-1].decoded)
		if f.Key && w.params.Codec != codec.MJPEG || n == fragmentSamples || len(w.data) >= fragmentBytes ||
			decoded-w.samples[0].decoded >= w.times.ticks(fragmentTime) {
			if err := w.Flush(); err != nil {
				return outcome, err
			}
		}
	}
	if len(w.samples) == 0 {
		w.startsKey = f.Key
	}
	before := len(w.data)
	w.appendData(f.Data, f.Resumes && !first)
	w.samples = append(w.samples, sample{size: uint32(len(w.data) - before), decoded: decoded, delay: int32(shown - decoded), duration: uint32(w.times.duration())})
	if !first {
		return outcome, nil
	}
	header, err := marshalHeader(w.params, f, w.times.scale, shown)
	if w.err = err; err != nil {
		return outcome, err
	}
	return outcome, w.flush(header)
}

// complete reads a key frame's own parameters, since a format need state only the codec.
func (w *Writer) complete(key []byte) error {
	p, err := codec.Describe(w.stated.Codec, key)
	if err == nil {
		p.Reorder = max(p.Reorder, w.stated.Reorder)
		w.params = p.CompletedBy(w.stated)
	}
	return err
}

// place gives a frame its times.
func (w *Writer) place(f Frame, first bool) (decoded, shown int64, outcome Outcome) {
	var stepped bool
	unit := codec.Inspect(w.params.Codec, f.Data)
	// Most cameras' H.264 allows reordering by saying nothing, and has none.
	w.reorders = w.params.Reorder > 0 && (w.reorders || w.params.Codec != codec.H264 || unit.B)
	switch leads, decodable := w.leads(f, unit); {
	case first || f.Resumes || f.Key && w.params.Reorder != w.times.reorder:
		decoded, shown, stepped = w.times.restart(f.Captured, w.params.Reorder)
		w.leading, w.closed, w.restartedAt = true, unit.IDR, f.Captured
	case leads && !decodable:
		return 0, 0, Skipped
	case leads:
		decoded, shown = w.times.lead(f.Captured)
	default:
		w.leading = false
		decoded, shown, stepped = w.times.next(f.Captured, f.Key, w.reorders)
	}
	if stepped {
		outcome = Retimed
	}
	return decoded, shown, outcome
}

// leads reports whether a picture is shown before the key frame of a restart.
func (w *Writer) leads(f Frame, unit codec.Contents) (leads, decodable bool) {
	const most = 5 * time.Second // any more is a step of the clock
	if early := w.restartedAt.Sub(f.Captured); !w.leading || !w.reorders || f.Key || early <= 0 || early > most {
		return false, true
	}
	if w.params.Codec != codec.H265 {
		return true, w.closed
	}
	return unit.RADL || unit.RASL, unit.RADL
}

// appendData puts a length before each NAL unit, in place of its start code.
func (w *Writer) appendData(unit []byte, afterBreak bool) {
	if w.params.Codec == codec.MJPEG {
		w.data = append(w.data, unit...)
		return
	}
	for nalu := range codec.NALUs(unit) {
		w.data = append(be.AppendUint32(w.data, uint32(len(nalu))), nalu...)
		if afterBreak {
			codec.MarkSplice(w.params.Codec, w.data[len(w.data)-len(nalu):])
		}
	}
}

// Flush writes the open fragment. The duration of its last picture is then a guess, which the next fragment's own time corrects.
func (w *Writer) Flush() error { return w.flush(nil) }

func (w *Writer) flush(header []byte) error {
	if len(w.samples) == 0 || w.err != nil {
		return w.err
	}
	w.fragments++
	w.whole = append(w.appendMoof(append(w.whole[:0], header...)), w.data...) // a kill could fall between two writes
	if err := w.write(w.whole); err != nil {
		w.err = fmt.Errorf("after %d whole frames: %w", w.written, err)
	}
	w.written += len(w.samples)
	w.samples, w.data = w.samples[:0], w.data[:0]
	return w.err
}

// The flags of a sample.
const (
	independent = 0x02000000
	dependent   = 0x01010000 // which also says that it is no sync sample
)

// appendMoof appends the open fragment's moof box, and the header of its mdat box.
func (w *Writer) appendMoof(b []byte) []byte {
	const header, mfhd, tfhd, tfdt = 8, 16, 20, 20
	trun := uint32(24 + 12*len(w.samples))
	traf := header + tfhd + tfdt + trun
	moof := header + mfhd + traf
	add := func(size uint32, kind string, fields ...uint32) {
		b = append(be.AppendUint32(b, size), kind...)
		for _, field := range fields {
			b = be.AppendUint32(b, field)
		}
	}
	first, others, start := uint32(dependent), uint32(dependent), w.samples[0].decoded
	if w.startsKey {
		first = independent
	}
	if w.params.Codec == codec.MJPEG {
		others = independent
	}
	const version1, baseIsMoof, hasDefaultFlags = 1 << 24, 0x20000, 0x20
	add(moof, "moof")
	add(mfhd, "mfhd", 0, w.fragments)
	add(traf, "traf")
	add(tfhd, "tfhd", baseIsMoof|hasDefaultFlags, trackID, others)
	add(tfdt, "tfdt", version1, uint32(start>>32), uint32(start))
	add(trun, "trun", runHasOffset|runHasFirstFlags|runHasDurations|runHasSizes|runHasDelays, uint32(len(w.samples)), moof+header, first)
	for _, s := range w.samples {
		b = be.AppendUint32(be.AppendUint32(be.AppendUint32(b, s.duration), s.size), uint32(s.delay))
	}
	add(header+uint32(len(w.data)), "mdat")
	return b
}
