package capture

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/penstock-go/penstock/pipeline"
)

// An openFrame is a frame that is being filled.
type openFrame struct {
	index     int64 // in its series
	lowestSeq int64 // among its packets
	captured  int64
	draft     pipeline.Draft
	data      []byte // nil if no slot was free
	filled    coverage
	flags     pipeline.Flags

	stamps       [2]int64 // RTP: each field's timestamp, or -1
	awaitsMarker bool     // RTP: until its marker arrives, the picture may turn out larger than the session says
}

// An assembler holds the open frames. It closes them in order, by sending or dropping each.
type assembler struct {
	*run
	ctx context.Context
	env *pipeline.Env
	err error // the first error, which ends the run

	// The protocol may set these.
	mayBeShort    bool  // the last frame of a series ends with its last sample, and is not incomplete
	fieldRowBytes int64 // if not 0, positions cover all rows of one field and then the other, and the rows are interleaved
	discontinuity bool  // the next frame that is sent gets the Discontinuity flag

	out         *pipeline.Output
	outFormat   pipeline.Format
	size        int64        // of a frame
	open        []*openFrame // in order of index
	spare       []*openFrame
	nextIndex   int64 // of the first frame that has not been closed
	overrunning bool  // the last frame got no slot
	holes       []Range
	metadata    []byte
	clock       loopClock

	sent, dropped uint64 // their sum is the next frame's sequence number
}

func (a *assembler) done() bool { return a.err != nil || a.LimitReached(a.sent) }

func (a *assembler) fail(err error) { a.err = cmp.Or(a.err, err) }

// setFormat must not be called while a frame is open.
func (a *assembler) setFormat(f pipeline.Format) {
	if a.done() || a.out != nil && f.Equal(a.outFormat) {
		return
	}
	output := a.OutputConfig(f, !a.from.live)
	output.Live = a.from.live
	if a.keepIncomplete {
		output.Format.Metadata = map[string]int{HolesEntry: holesBytes}
	}
	if a.out, a.err = a.env.NewOutput(output); a.err == nil {
		a.outFormat, a.size = f, int64(a.out.Format().Size)
	}
}

// frameFor finds or opens the frame with that index, for packet p. If that is impossible it returns nil and p's outcome.
func (a *assembler) frameFor(index int64, p *dataPacket) (f *openFrame, opened bool, result outcome) {
	i := len(a.open)
	for i > 0 && a.open[i-1].index > index {
		i--
	}
	if i > 0 && a.open[i-1].index == index {
		f = a.open[i-1]
		f.lowestSeq = min(f.lowestSeq, p.seq)
		return f, false, used
	}
	maxOpen := max(a.out.Slots()/2, 1)
	if i > 0 && len(a.open) >= maxOpen {
		a.closeOldest(a.size)
		i--
	}
	switch {
	case a.done():
		return nil, false, stopped
	case index < a.nextIndex || len(a.open) >= maxOpen:
		return nil, false, late
	}
	draft, ok := a.claim()
	if a.err != nil {
		return nil, false, stopped
	}
	if n := len(a.spare); n > 0 {
		f, a.spare = a.spare[n-1], a.spare[:n-1]
	} else {
		f = new(openFrame)
	}
	*f = openFrame{index: index, lowestSeq: p.seq, captured: p.arrived, draft: draft, filled: f.filled[:0], stamps: [2]int64{-1, -1}}
	if ok {
		f.data = draft.Data().Bytes()[:a.size]
	}
	a.open = slices.Insert(a.open, i, f)
	return f, true, used
}

// slotTimeout is how long a live receiver waits for a free slot, while the kernel buffers the packets. It covers a
// receiver that briefly outruns the next stages as it reads a backlog. After a timeout, frames are dropped without waiting.
const slotTimeout = 20 * time.Millisecond

func (a *assembler) claim() (d pipeline.Draft, ok bool) {
	if !a.from.live {
		d, a.err = a.out.Claim(a.ctx)
		return d, a.err == nil
	}
	if d, ok = a.out.TryClaim(); !ok && !a.overrunning {
		ctx, cancel := context.WithTimeout(a.env.Context(), slotTimeout)
		defer cancel()
		var err error
		d, err = a.out.Claim(ctx)
		ok = err == nil
	}
	a.overrunning = !ok
	return d, ok
}

// placeSamples places a packet of a continuous sample stream, which may span frames. write fills dst with the packet's
// bytes, starting at an offset. captured returns the time of a frame that starts that many bytes after the packet does.
func (a *assembler) placeSamples(p *dataPacket, write func(dst []byte, offset int64), captured func(offset int64) int64) outcome {
	best := late
	for offset := max(a.nextIndex*a.size-p.pos, 0); offset < p.length; {
		index := (p.pos + offset) / a.size
		start := p.pos + offset - index*a.size
		n := min(p.length-offset, a.size-start)
		f, opened, result := a.frameFor(index, p)
		if opened {
			f.captured = captured(index*a.size - p.pos)
		}
		switch {
		case f == nil:
		case !f.filled.add(start, start+n):
			result = outOfRange
		case f.data == nil:
			result = overrun
		default:
			write(f.data[start:start+n], offset)
			f.flags |= p.flags &^ pipeline.Discontinuity // only the packet's first frame gets that, from a.discontinuity
		}
		if best != used {
			best = result
		}
		if offset += n; offset < p.length {
			a.closeReady()
		}
	}
	return best
}

// closeReady closes the frames that are complete, or whose missing packets have fallen out of the reorder window.
func (a *assembler) closeReady() {
	windowStart := a.sequencer.newest.seq - int64(a.window)
	for len(a.open) > 0 {
		f := a.open[0]
		if f.index > a.nextIndex && f.lowestSeq > windowStart {
			return // packets of an earlier frame may still arrive
		}
		complete := f.filled.is(0, a.size)
		if len(a.open) == 1 && (!complete || f.awaitsMarker) || !complete && a.open[1].lowestSeq > windowStart {
			return
		}
		a.closeOldest(a.size)
	}
}

// closeAfterPause closes the open frames, except a last one whose end the sensor may not have sent yet.
func (a *assembler) closeAfterPause() {
	for len(a.open) > 1 || len(a.open) == 1 && a.open[0].filled.end() == a.size {
		a.closeOldest(a.size)
	}
}

// flush closes every frame, and returns by how many bytes the last one was short.
func (a *assembler) flush() (shortBy int64) {
	for len(a.open) > 0 {
		if len(a.open) == 1 && a.mayBeShort && a.open[0].filled.end() > 0 {
			shortBy = a.size - a.open[0].filled.end()
		}
		a.closeOldest(a.size - shortBy)
	}
	return shortBy
}

// skipToNewFrame closes every frame, and returns a position at or after pos where an unused frame starts.
func (a *assembler) skipToNewFrame(pos int64) int64 {
	a.flush()
	a.dropBefore((pos + a.size - 1) / a.size)
	return a.nextIndex * a.size
}

// dropBefore drops the frames before that index, none of whose packets arrived.
func (a *assembler) dropBefore(index int64) {
	if index > a.nextIndex && !a.done() {
		a.drop(causeIncomplete, index-a.nextIndex)
		a.nextIndex = index
	}
}

func (a *assembler) drop(cause string, n int64) {
	a.env.Drop(cause, int(n))
	a.dropped += uint64(n)
}

// closeOldest sends or drops the oldest open frame, which is complete if it has its first length bytes.
func (a *assembler) closeOldest(length int64) {
	f := a.open[0]
	a.open, a.spare = slices.Delete(a.open, 0, 1), append(a.spare, f)
	a.dropBefore(f.index)
	a.nextIndex = f.index + 1
	switch {
	case a.done():
	case f.data == nil:
		a.drop(pipeline.SourceOverrun, 1)
	case !f.filled.is(0, length) && !a.keepIncomplete:
		a.drop(causeIncomplete, 1)
	case f.flags&pipeline.Invalid != 0 && !a.keepIncomplete:
		a.drop(causeInvalid, 1)
	default:
		a.send(f, length)
		return
	}
	if f.data != nil {
		f.draft.Discard()
	}
}

func (a *assembler) send(f *openFrame, length int64) {
	if !f.filled.is(0, length) {
		a.zeroFill(f, length)
	}
	if a.discontinuity {
		f.flags, a.discontinuity = f.flags|pipeline.Discontinuity, false
	}
	sequence := a.sent + a.dropped
	f.draft.SetFlags(f.flags)
	f.draft.SetSequence(sequence)
	f.draft.SetCaptured(time.Unix(0, a.clock.adjust(f.captured, sequence, float64(length)/float64(a.size), a.outFormat.Rate)))
	a.sent++
	a.fail(f.draft.Send(int(length)))
}

// zeroFill clears a frame's holes, flags the frame, and lists the holes in its metadata.
func (a *assembler) zeroFill(f *openFrame, length int64) {
	a.holes = a.holes[:0]
	var pos int64
	for _, next := range append(f.filled, span{length, length}) {
		for pos < next.start {
			offset, n := a.slotOffset(pos)
			n = min(n, next.start-pos)
			clear(f.data[offset : offset+n])
			a.holes = append(a.holes, Range{int(offset), int(offset + n)})
			pos += n
		}
		pos = next.end
	}
	a.ZeroFilled++
	f.flags |= pipeline.Incomplete
	a.metadata = appendHoles(a.metadata[:0], a.holes, holesBytes)
	a.fail(f.draft.SetNamedMetadata(HolesEntry, a.metadata))
	a.metadata = appendHoles(a.metadata[:0], a.holes, pipeline.MaxMetadata)
	a.fail(f.draft.SetMetadata(a.metadata))
}

// slotOffset converts a position in a frame to an offset in its slot. The next n positions are contiguous in the slot.
func (a *assembler) slotOffset(pos int64) (offset, n int64) {
	rowBytes := a.fieldRowBytes
	if rowBytes == 0 {
		return pos, a.size - pos
	}
	row, column, firstFieldRows := pos/rowBytes, pos%rowBytes, (a.size/rowBytes+1)/2
	if row >= firstFieldRows {
		return (2*(row-firstFieldRows)+1)*rowBytes + column, rowBytes - column
	}
	return 2*row*rowBytes + column, rowBytes - column
}
