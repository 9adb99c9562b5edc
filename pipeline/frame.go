package pipeline

import (
	"fmt"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/pipeline/tracing"
)

// Flags mark a frame. The low 16 bits are Penstock's, and the rest are the user's.
type Flags uint32

// Penstock's flags.
const (
	Incomplete    Flags = 1 << iota // parts of the frame are missing
	Discontinuity                   // its samples do not continue those of the previous frame
	Invalid                         // the sensor says that its samples are not valid
	OverRange                       // the sensor says that some of its samples were clipped
	Padded                          // it is a batch in which a short frame was filled up with zeros
)

// A header is the data that travels with a slot. The holder of the draft writes it, and after Send it is read-only.
type header struct {
	inheritable
	format *Format
	linked []sourceFrame // the other source frames that it was made from; the array stays with the slot
	side   *sideData     // nil until a frame in this slot has had some
}

// inheritable is the part of a header that a draft copies from the frame that it is made from.
type inheritable struct {
	stream   string
	epoch    uint64
	sequence uint64
	captured int64
	claimed  int64 // when the slot was claimed, if the frame is timed
	flags    Flags
	set      fields

	weight   uint8 // how many frames it stands for in its source's times; 0 if it is not timed
	ingested int64
	origin   Origin
	trace    *tracing.Trace // nil for most frames
	source   sourceFrame    // the source frame that it is, or inherits from
}

// An ID identifies a frame, even if its producer has been restarted and counts from 0 again. A frame that is made from
// another keeps its epoch and sequence number, in other processes too, so those two match a result to its picture.
type ID struct {
	// Stream is the stream that brought the frame to this process. It is empty for a frame that began here.
	Stream string
	// Epoch identifies one run of the source that numbered the frame. It is when that run began, in microseconds since 1970.
	Epoch    uint64
	Sequence uint64
}

var lastEpoch atomic.Uint64

// newEpoch never returns the same value twice.
func newEpoch() uint64 {
	for {
		last := lastEpoch.Load()
		if epoch := max(uint64(time.Now().UnixMicro()), last+1); lastEpoch.CompareAndSwap(last, epoch) {
			return epoch
		}
	}
}

// fields marks the header fields that have been set, so that Send does not fill in their defaults.
type fields uint8

const (
	hasSequence fields = 1 << iota
	hasCaptured
	hasIngested
	hasTrace
)

// stamp fills in the times that the source did not set. A capture time in the future, or over a minute ago, must come
// from a recording or a sensor whose clock is not set, so latency never counts from it.
func (h *header) stamp(now int64, hostTimed bool) {
	h.origin.Sent = now
	if h.set&hasCaptured == 0 {
		h.captured = now
	}
	switch age := time.Duration(now - h.captured); {
	case h.set&hasIngested != 0:
	case hostTimed && age >= 0 && age < time.Minute:
		h.ingested = h.captured
	case h.ingested == 0:
		h.ingested = now
	}
}

// A Frame is a read-only handle on a slot. It is a small value, safe for concurrent use. Any use
// after its release panics with [gpuring.ErrStale].
type Frame struct {
	lease  gpuring.Lease
	header *header
	input  int32
}

// live returns the header, and panics if the frame has been released.
func (f Frame) live() *header {
	f.lease.Slot()
	return f.header
}

// Data returns the frame's bytes, which are valid until the frame is released.
func (f Frame) Data() gpu.Span { return f.lease.Data() }

// Sequence returns the number that the frame's source gave it.
func (f Frame) Sequence() uint64 { return f.live().sequence }

// ID returns the frame's identity.
func (f Frame) ID() ID {
	h := f.live()
	return ID{h.stream, h.epoch, h.sequence}
}

// Format returns the format that the frame was sent in. Its slices and maps must not be changed.
func (f Frame) Format() Format { return *f.live().format }

// Captured returns when the frame was captured, by the clock that its format declares. A recording's
// frames have the recording's own times, which count from 1970 if it has no date.
func (f Frame) Captured() time.Time { return time.Unix(0, f.live().captured) }

// Ingested returns the time, by this host's clock, from which the frame's latency, age and trace are measured. For a
// live frame that is the capture time. For a recording, or a sensor with its own clock, it is when the frame was
// read, or when it was due under [Node.Pace].
func (f Frame) Ingested() time.Time { return time.Unix(0, f.live().ingested) }

// Flags returns the frame's flags.
func (f Frame) Flags() Flags { return f.live().flags }

// Trace returns the parent span of this process's work on the frame: "frame" in the process that began the trace, and
// "hold" in any other. The result is not valid if the frame is not traced.
func (f Frame) Trace() trace.SpanContext {
	if t := f.live().trace; t != nil {
		return t.Context()
	}
	return trace.SpanContext{}
}

// Input returns the index, in [Env.Inputs], of the input that the frame arrived on.
func (f Frame) Input() int { return int(f.input) }

// Retain returns a handle that keeps the slot until its own Release, even after Run has returned.
func (f Frame) Retain() Frame {
	f.lease = f.lease.Retain()
	f.header.trace.Retain()
	return f
}

// Release gives up a handle from Retain, without waiting. If work enqueued on a CUDA stream still reads the frame,
// pass that stream, and otherwise nil. A handler must not release the frame that it was called with.
func (f Frame) Release(after *gpu.Stream) {
	var t *tracing.Trace
	if f.header != nil {
		t = f.header.trace // read first, because the next claim reuses the header once the slot is free
	}
	f.lease.Release(after)
	t.Release()
}

// A Draft is a slot that is being filled. After Send or Discard, any use of it panics with [gpuring.ErrStale]. It may
// be passed between goroutines, but not used by two at once.
type Draft struct {
	claim  gpuring.Claim
	output *Output
	ring   *outputRing // the output's, unless the draft is scratch memory: see [Node.Live]
}

func (d Draft) header() *header {
	index := d.claim.Slot()
	return &d.ring.headers[index]
}

func (d Draft) format() *Format { return &d.output.port.Load().Format }

// Slot returns the slot's index in the output's ring. It has no meaning if [Env.Live] is true.
func (d Draft) Slot() int { return d.claim.Slot() }

// Data returns the slot's memory, which still holds whatever was last written to it. Its length is the output's
// [Format.Size], or the whole slot if the stage supplied its own ring.
func (d Draft) Data() gpu.Span {
	slot := d.claim.Data()
	if d.ring.request == nil {
		return slot
	}
	return slot.Slice(0, d.output.port.Load().Format.Size)
}

// SetSequence numbers the frame. The default is one more than the stage's last frame, from 0.
func (d Draft) SetSequence(n uint64) {
	h := d.header()
	h.sequence, h.set = n, h.set|hasSequence
}

// SetID is for a source that passes on frames from elsewhere. By default a frame has no stream, and the epoch of the
// stage that numbers it.
func (d Draft) SetID(id ID) {
	h := d.header()
	h.stream, h.epoch, h.sequence, h.set = id.Stream, id.Epoch, id.Sequence, h.set|hasSequence
}

// SetCaptured sets the capture time. The default is the time of Send.
func (d Draft) SetCaptured(t time.Time) {
	h := d.header()
	h.captured, h.set = t.UnixNano(), h.set|hasCaptured
}

// SetIngested overrides [Frame.Ingested]. It is for a source that passes on frames from elsewhere, whose
// latency should go on counting.
func (d Draft) SetIngested(t time.Time) {
	h := d.header()
	h.ingested, h.set = t.UnixNano(), h.set|hasIngested
}

// SetFlags replaces the frame's flags.
func (d Draft) SetFlags(flags Flags) { d.header().flags = flags }

// SetTrace makes the frame continue a trace that began in another process. If root is not valid, the frame is not
// traced. By default the pipeline decides whether to begin a new trace.
func (d Draft) SetTrace(root trace.SpanContext) {
	h := d.header()
	h.trace.Release()
	h.trace, h.set = nil, h.set|hasTrace
	if root.IsValid() {
		h.trace = d.output.env.Recorder().Continue(root, 0)
		h.trace.Queue(tracing.Now(), nil, nil)
	}
}

// Inherit copies a frame's identity, times, flags, metadata and trace. It also copies the lengths of its parts, if
// the output has the same parts, and its items, if the output declares as many. A draft claimed with a handler's
// context has already inherited from the handler's frame.
func (d Draft) Inherit(from Frame) {
	h, parent := d.header(), from.live()
	parent.trace.Retain()
	h.trace.Release()
	h.inheritable, h.linked = parent.inheritable, append(h.linked[:0], parent.linked...)
	h.set = hasSequence | hasCaptured | hasIngested | hasTrace
	h.side.reset()
	if !parent.side.empty() {
		h.ownSide().inherit(parent, d.format())
	}
}

// Send passes the slot's first n bytes to the next stages, and does not wait for them. If the stage has a CUDA
// stream, the frame counts as written once the work enqueued so far has finished. The draft cannot be used again,
// even after an error.
func (d Draft) Send(n int) error {
	h, o := d.header(), d.output
	port := o.port.Load()
	if n < 0 || n > port.Format.Size {
		d.Discard()
		return fmt.Errorf("send a frame of %d bytes: its format allows %d", n, port.Format.Size)
	}
	if o.closed.Load() {
		d.Discard()
		return errOutputClosed
	}
	if !h.side.empty() {
		if _, err := h.side.check(&port.Format); err != nil {
			d.Discard()
			return fmt.Errorf("send %w", err)
		}
	}
	s := o.env.stage
	h.format = &port.Format
	if h.epoch == 0 {
		h.epoch = s.epoch
	}
	if h.set&hasSequence == 0 {
		h.sequence = s.sequence.Add(1) - 1
	} else if s.source != nil {
		s.sequence.Store(h.sequence + 1)
	}
	if o.neverWaits && d.sendLive(h) {
		return nil
	}
	if h.origin.Sent == 0 {
		s.noteSend(h, port.hostTimed)
	}
	if s.source != nil {
		h.origin.Source, h.origin.Lost, h.source, h.linked = &s.node, s.losses(), s.ledger.send(n), h.linked[:0]
	}
	s.emit(Frame{lease: d.claim.Lease(n, o.env.stream.Load()), header: h})
	return nil
}

// Discard gives the slot back unsent.
func (d Draft) Discard() {
	h := d.header()
	h.trace.Release()
	h.trace = nil
	d.claim.Discard(d.output.env.stream.Load())
	if own := d.output.ring; d.ring != own {
		own.scratch.put(d.ring)
	}
}
