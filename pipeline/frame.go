package pipeline

import (
	"fmt"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/pipeline/tracing"
)

// MaxMetadata is the most bytes of metadata that a frame carries.
const MaxMetadata = 64

// Flags mark a frame. The low 16 bits are Penstock's, and the rest are the user's.
type Flags uint32

// Penstock's flags.
const (
	Incomplete    Flags = 1 << iota // parts of the frame are missing
	Discontinuity                   // its samples do not follow on from those of the frame before
	Invalid                         // the sensor says that its samples are not valid
	OverRange                       // the sensor says that some of its samples were clipped
	Padded                          // it is a batch in which a short frame was filled up with zeros
)

// A header is what travels with a slot. Its draft's holder writes it; after Send it is constant.
type header struct {
	sequence uint64
	captured int64
	claimed  int64 // set only with a weight
	flags    Flags
	set      fields
	metaLen  uint8
	weight   uint8 // how many frames it stands for, if its source is timed by it
	ingested int64
	origin   Origin
	trace    *tracing.Trace // nil for most frames
	source   sourceFrame    // the frame that it is, or inherits from
	linked   []sourceFrame  // the others that it was made from; the array stays with the slot
	meta     [MaxMetadata]byte
}

// fields lists the parts of a header that have been given a value, and so take no default.
type fields uint8

const (
	hasSequence fields = 1 << iota
	hasCaptured
	hasIngested
	hasTrace
)

// stamp fills in the times that the frame's source has left out. A capture time in the future, or over a
// minute ago, is from a sensor whose clock is not set or from a recording, whatever the output declares.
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

func (f Frame) live() *header {
	f.lease.Slot()
	return f.header
}

// Data returns the frame's bytes, which are valid until the frame is released.
func (f Frame) Data() gpu.Span { return f.lease.Data() }

// Sequence returns the number that the frame's source gave it.
func (f Frame) Sequence() uint64 { return f.live().sequence }

// Captured returns when the frame was captured, by the clock that its format declares. A recording's
// frames have the recording's own times, which count from 1970 if it has no date.
func (f Frame) Captured() time.Time { return time.Unix(0, f.live().captured) }

// Ingested returns the time, by this host's clock, from which the frame's latency, age and trace count.
// For a live frame that is its capture. For a recording, or a sensor with a clock of its own, it is
// when the frame was read, or when [Node.Pace] made it due.
func (f Frame) Ingested() time.Time { return time.Unix(0, f.live().ingested) }

// Flags returns the frame's flags.
func (f Frame) Flags() Flags { return f.live().flags }

// Metadata returns the bytes from [Draft.SetMetadata]: read-only, and valid until the release.
func (f Frame) Metadata() []byte {
	h := f.live()
	return h.meta[:h.metaLen:h.metaLen]
}

// Trace returns the span under which this process's work on the frame lies: "frame" where its trace
// began, and else "hold". It is not valid for a frame that is not traced.
func (f Frame) Trace() trace.SpanContext {
	if t := f.live().trace; t != nil {
		return t.Context()
	}
	return trace.SpanContext{}
}

// Input returns the index, in [Env.Inputs], of the input by which the frame came.
func (f Frame) Input() int { return int(f.input) }

// Retain returns a handle that keeps the slot until its own Release, even after Run has returned.
func (f Frame) Retain() Frame {
	f.lease = f.lease.Retain()
	f.header.trace.Retain()
	return f
}

// Release gives up a handle from Retain. If work enqueued on a stream still reads the frame, name
// the stream; else pass nil. It does not wait. The frame that a handler is given is not its to release.
func (f Frame) Release(after *gpu.Stream) {
	var t *tracing.Trace
	if f.header != nil {
		t = f.header.trace // the header is the next claim's as soon as the slot is free
	}
	f.lease.Release(after)
	t.Release()
}

// A Draft is a slot being filled. Send or Discard spends it; any use after that panics with
// [gpuring.ErrStale]. It may be passed between goroutines, but not used by two at once.
type Draft struct {
	claim  gpuring.Claim
	output *Output
	ring   *outputRing // the output's, unless the draft is scratch memory: see [Node.Live]
}

func (d Draft) header() *header {
	index := d.claim.Slot()
	return &d.ring.headers[index]
}

// Slot returns the slot's number in the output's ring. It means nothing after [Node.Live].
func (d Draft) Slot() int { return d.claim.Slot() }

// Data returns the slot, which still holds whatever was last written to it, in any format. It is as
// long as the output's [Format.Size], or the whole slot of a caller's ring.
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

// SetMetadata copies up to [MaxMetadata] bytes to travel with the frame.
func (d Draft) SetMetadata(data []byte) error {
	if len(data) > MaxMetadata {
		return fmt.Errorf("%d bytes of metadata: the limit is %d", len(data), MaxMetadata)
	}
	h := d.header()
	h.metaLen = uint8(copy(h.meta[:], data))
	return nil
}

// SetTrace makes the frame continue a trace that began in another process, or, given a root that
// is not valid, go untraced. By default the pipeline decides whether a new trace begins.
func (d Draft) SetTrace(root trace.SpanContext) {
	h := d.header()
	h.trace.Release()
	h.trace, h.set = nil, h.set|hasTrace
	if root.IsValid() {
		h.trace = d.output.env.stage.continueTrace(root)
	}
}

// Inherit copies a frame's sequence number, times, flags, metadata and trace. A draft
// claimed with a handler's context has already inherited from the handler's frame.
func (d Draft) Inherit(from Frame) {
	h, parent := d.header(), from.live()
	parent.trace.Retain()
	h.trace.Release()
	linked := append(h.linked[:0], parent.linked...)
	*h = *parent
	h.linked = linked
	h.set = hasSequence | hasCaptured | hasIngested | hasTrace
}

// Send passes the slot's first n bytes to the next stages, and does not wait for them. If the stage
// has a stream, the frame counts as written when the work enqueued on it so far has finished.
// The draft is spent, even after an error.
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
	s := o.env.stage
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
