package capture

import (
	"cmp"
	"context"
	"fmt"
	"maps"

	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages/radar"
)

// VITA49 returns a receiver for a VITA 49.2 or DIFI stream. It sends [radar.IQ] frames: complex int8 for samples of up
// to 8 bits, and complex int16 for deeper ones. The values are not scaled.
//
// Only context packets state the bit depth. A [File] that can seek is searched for the first one. From other inputs,
// data packets before the first context packet are discarded, unless you give [Bits]. If a context packet changes the
// depth, the sample rate or the frequency, the format changes. The format's frequency is the one at 0 Hz in the frames.
//
// By default a frame holds as many whole packets as fit in both 64 KiB and a tenth of a second. [FrameBytes] sets
// another size. The last frame before a pause may be short.
//
// After a lasting jump in the timestamps, or when the sender reports lost samples, a new frame starts and is flagged
// [pipeline.Discontinuity]. Frames with clipped samples are flagged [pipeline.OverRange]. Samples that the sender marks
// as not valid are dropped, unless you give [KeepIncomplete]. An inverted spectrum is corrected.
func VITA49(from Packets, options ...Option) *Receiver {
	return newReceiver(nameVITA, from, options, func(r *run) protocol {
		v := &vita{run: r, contexts: map[sender]vitaContext{}, littleEndian: r.order != nil && r.order.Uint16([]byte{1, 0}) == 1}
		r.frames.mayBeShort, r.sequencer.deferrer = true, v
		return v
	})
}

const (
	defaultIQBytes = 64 << 10
	maxContexts    = 256
)

// vita is the VITA 49 protocol. Its packet counter has only four bits, so timestamps order the packets where they can.
type vita struct {
	*run
	contexts     map[sender]vitaContext
	fileContexts map[sender]vitaContext // what prepare found, with which each pass over a file starts
	lastSender   sender                 // of the last data packet
	lastContext  vitaContext            // a copy of contexts[lastSender], which saves a lookup for each packet
	difi         bool                   // the last data packet had DIFI's OUI
	littleEndian bool                   // from the ByteOrder option
	rejection    string                 // why data packets were rejected, for messages
	deferred     []dataPacket           // see vita_jump.go

	// The current series.
	formatStale  bool       // the next series needs a new format
	depth        int        // in bits
	rate         float64    // samples a second, from the SampleRate option or the context; 0 if unknown
	measured     timing     // from its first packets
	period       float64    // of a sample, in the units of elapsed; 0 if the timestamps are unusable
	jitter       float64    // by how many samples a timestamp may be off
	coarse       bool       // the jitter is too large for timestamps to order neighbouring packets
	sensorTime   bool       // capture times come from the timestamps
	mixedLengths bool       // its packets differ in length
	origin       dataPacket // its first packet, or the first after a discontinuity
	previous     dataPacket // its newest packet that has been placed
}

// prepare searches a seekable file for the stream's context, so that the data packets before it can be read.
func (v *vita) prepare(ctx context.Context) error {
	if !v.from.seekable {
		return nil
	}
	if v.fileContexts != nil { // the file is looping
		first := v.fileContexts[v.lastSender]
		v.formatStale = v.formatStale || v.lastContext.contradicts(&first)
		v.contexts, v.lastContext = maps.Clone(v.fileContexts), first
		return nil
	}
	in, err := v.from.open(ctx, &v.from)
	if err != nil {
		return err
	}
	defer in.Close()
	var dataSender sender
	for found := false; ctx.Err() == nil && (!found || v.contexts[dataSender].known&fieldPayload == 0); {
		batch, err := in.Read()
		if err != nil {
			break // the main pass reports any error, after it has sent the frames before it
		}
		for _, raw := range batch {
			var vp vitaPacket
			if raw.Skip != 0 || vp.parse(raw.Data) != hasSamples || v.hasStream && vp.stream != v.stream {
				continue
			}
			from := sender{raw.From, raw.Port, vp.stream}
			c := v.contexts[from]
			skip := c.known // the packets at the start of the file need the first value of each field
			if skip&fieldRF != 0 {
				skip |= fieldRFOffset | fieldIFReference
			}
			if vp.isContext() && !c.hasPayloadFormat() && c.update(&vp, skip) {
				c.invalid, c.events = false, 0 // these do not apply to earlier packets
				v.storeContext(from, c)
			} else if vp.isData() && !found {
				dataSender, found = from, true
			}
		}
	}
	v.fileContexts = maps.Clone(v.contexts)
	return nil
}

func (v *vita) storeContext(from sender, c vitaContext) {
	if _, known := v.contexts[from]; !known && len(v.contexts) >= maxContexts {
		clear(v.contexts)
		v.contexts[v.lastSender] = v.lastContext
	}
	v.contexts[from] = c
	if from == v.lastSender {
		v.lastContext = c
	}
}

// changeContext stores a sender's new context. If that contradicts the context of the current series, the series ends first.
func (v *vita) changeContext(from sender, c vitaContext) {
	old, s := v.contexts[from], &v.sequencer
	if c.contradicts(&old) && (s.active && from == s.newest.sender || !s.active && from == v.lastSender) {
		s.finish()
		v.formatStale = true
	}
	v.storeContext(from, c)
}

// sampleBytes returns the size in a frame of one complex sample.
func sampleBytes(bits int) int64 { return 2 * int64((bits+7)/8) }

func (v *vita) parse(data []byte, p *dataPacket) outcome {
	var vp vitaPacket
	if result := vp.parse(data); result != hasSamples {
		return result
	}
	p.sender.id = vp.stream
	switch {
	case v.hasStream && vp.stream != v.stream:
		if vp.isData() && v.outcomes[foreign] == 0 {
			v.log.Info("there are several VITA 49 streams", "reading", v.stream, "ignoring", vp.stream)
		}
		return foreign
	case vp.isContext():
		return v.handleContext(&vp, p.sender)
	case vp.spectrum:
		v.rejection = cmp.Or(v.rejection, "the packets hold spectrum data, which is not supported: have the sender send IQ samples")
		return notData
	case !vp.isData():
		return notData
	}
	v.stream, v.hasStream, v.difi = vp.stream, true, vp.oui == difiOUI
	if p.sender != v.lastSender {
		v.lastSender, v.lastContext = p.sender, v.contexts[p.sender]
	}
	bits, problem := v.lastContext.depth()
	switch bits = cmp.Or(v.bits, bits); {
	case bits == 0 && v.depth != 0 && p.sender != v.origin.sender:
		return foreign
	case bits == 0 && problem != "":
		if v.outcomes[unsupported] == 0 {
			v.rejection = v.lastContext.explainUnsupported(problem)
		}
		if v.from.live {
			v.warnOnce(v.rejection)
		}
		return unsupported
	case bits == 0:
		return noContext
	}
	samples := (8*len(vp.body) - vp.padding) / (2 * bits)
	if samples < 1 {
		return short
	}
	p.payload, p.counter, p.stamp, p.length = vp.body, int64(vp.counter), vp.stamp, int64(samples)*sampleBytes(bits)
	p.bits, p.flags = bits, v.handleTrailer(vp.trailer)
	return hasSamples
}

// handleTrailer returns the flags for a data packet from lastSender. They include the events that its context has reported.
func (v *vita) handleTrailer(trailer indicators) pipeline.Flags {
	flags := trailer.events() | v.lastContext.events
	if !trailer.value(validData, !v.lastContext.invalid) {
		flags |= pipeline.Invalid
	}
	if inverted := trailer.value(spectralInversion, v.lastContext.inverted); inverted != v.lastContext.inverted || v.lastContext.events != 0 {
		c := v.lastContext
		c.inverted, c.events = inverted, 0
		v.changeContext(v.lastSender, c)
	}
	return flags
}

func (v *vita) handleContext(vp *vitaPacket, from sender) outcome {
	c := v.contexts[from]
	if !c.update(vp, 0) {
		return short
	}
	v.changeContext(from, c)
	if bits, problem := c.depth(); v.bits != 0 && c.hasPayloadFormat() && bits != v.bits {
		v.warnOnce("the context packets contradict the depth that was set, which is kept", "set", v.bits, "context", c.payloadFormat>>32&63+1, "with", problem)
	}
	return used
}

func (v *vita) begin(p *dataPacket) (int64, error) {
	p.seq, p.pos = 0, 0
	if v.littleEndian && p.bits != 8 && p.bits != 16 {
		return 0, fmt.Errorf("the samples have %d bits, and only those of 16 can be little-endian: leave out the byte order", p.bits)
	}
	if err := v.checkRate(p); err != nil {
		return 0, err
	}
	usableStamps := !v.measured.frozen && (!v.measured.wrongRate || v.period != 0)
	// A context that only fills in unknown fields does not change the format, because a file sink could not follow the change.
	if v.formatStale || v.sensorTime && !usableStamps || p.bits != v.depth || p.sender != v.origin.sender || !p.stamp.sameKind(&v.origin.stamp) {
		v.sensorTime = usableStamps && (p.stamp.fractionKind == fractionPicoseconds || p.stamp.fractionKind != 0 && v.rate != 0)
		if err := v.chooseFormat(p); err != nil {
			return 0, err
		}
	}
	if last := &v.previous; last.length != 0 && (p.sender != last.sender || (p.counter-last.counter)&15 != 1 || v.isDiscontinuous(last, p, 1)) {
		v.noteDiscontinuity()
	}
	v.formatStale = v.measured.wrongRate && v.sampleRate == 0 // the next series may have a known rate again
	v.mixedLengths, v.depth, v.origin, v.previous = false, p.bits, *p, dataPacket{}
	return 0, nil
}

// chooseFormat sets the format for a series that starts with p.
func (v *vita) chooseFormat(p *dataPacket) (err error) {
	c, size := v.contexts[p.sender], int(sampleBytes(p.bits))
	if v.frameBytes%size != 0 {
		return fmt.Errorf("frames of %d bytes: give a multiple of %d, the size of a %d-bit sample in a frame", v.frameBytes, size, p.bits)
	}
	q := radar.IQ{Type: pipeline.ComplexInt8, Samples: v.frameBytes / size, SampleRate: v.rate, Frequency: c.frequency()}
	if p.bits > 8 {
		q.Type = pipeline.ComplexInt16
	}
	if q.Samples == 0 {
		perPacket, limit := int(p.length)/size, defaultIQBytes/size
		if v.rate != 0 {
			limit = int(min(float64(limit), v.rate/10))
		}
		q.Samples = max(limit/perPacket, 1) * perPacket
	}
	if v.format, err = q.Format(); err != nil {
		return err
	}
	v.setTimeSource(v.clock(&p.stamp), v.sensorTime)
	v.format.Attrs["bits"] = fmt.Sprint(p.bits)
	v.log.Info("VITA 49 stream", "id", p.sender.id, "bits", p.bits, "sample_rate", q.SampleRate, "frequency", q.Frequency, "frame_bytes", v.format.Size)
	return nil
}

func (v *vita) noteDiscontinuity() {
	v.frames.discontinuity = true
	v.Discontinuities++
}

// splitFrameAt moves the newest packet to the start of a new frame if it follows a discontinuity, or if it is valid and
// the previous packet is not, or the reverse.
func (v *vita) splitFrameAt(p *dataPacket) {
	last := &v.previous
	if last.length == 0 {
		return
	}
	if gap := v.isDiscontinuous(last, p, p.seq-last.seq); gap || (p.flags^last.flags)&pipeline.Invalid != 0 {
		p.pos = v.frames.skipToNewFrame(p.pos)
		v.sequencer.newest.pos = p.pos
		if gap {
			v.noteDiscontinuity()
			v.origin = *p
		}
	}
}

func (v *vita) place(p *dataPacket) outcome {
	size, c := sampleBytes(v.depth), v.lastContext
	if p.sender != v.lastSender {
		c = v.contexts[p.sender]
	}
	v.mixedLengths = v.mixedLengths || p.length != v.origin.length
	if p.seq == v.sequencer.newest.seq {
		v.splitFrameAt(p)
		v.previous = *p
	}
	// The length of a long gap depends on the period, so the period is refined over a growing number of packets.
	if n := p.seq - v.origin.seq; n >= 256 && n%256 == 0 && v.period != 0 && !v.mixedLengths && p.stamp.fractionKind == fractionPicoseconds {
		if elapsed, ok := v.elapsed(&v.origin.stamp, &p.stamp); ok && elapsed > 0 && (!v.coarse || float64(n)*samplesIn(p) > 1000*v.jitter) {
			v.period = elapsed / float64(n*p.length/size)
		}
	}
	if p.flags&pipeline.Invalid != 0 {
		v.Invalid++
	}
	if p.flags&pipeline.OverRange != 0 {
		v.OverRange++
	}
	littleEndian := v.depth == 16 && (v.littleEndian || v.order == nil && c.grDIFI)
	write := func(dst []byte, offset int64) {
		if littleEndian {
			copy(dst, p.payload[offset:])
		} else {
			unpack(dst, p.payload, int(offset/(size/2)), v.depth)
		}
		if c.inverted {
			conjugate(dst, v.depth)
		}
	}
	return v.frames.placeSamples(p, write, func(offset int64) int64 { return v.captureTime(p, offset/size, c.adjustment) })
}

func (v *vita) checkFile() error {
	if n := v.outcomes[unsupported]; n > 0 && v.frames.sent > 0 {
		return fmt.Errorf("%d packets of the stream were not read: %s", n, v.rejection)
	}
	return nil
}

func (v *vita) hint() string {
	switch {
	case v.Invalid > 0:
		return "the sender marks its samples as not valid, so check the sender"
	case v.frames.dropped > 0:
		return "check the depth, or choose smaller frames"
	case v.outcomes[noContext] > 0 && v.outcomes[unsupported] == 0:
		return "no context packet has given the depth of the samples before they came: set it (--bits)"
	case v.rejection != "":
		return v.rejection
	case v.hasStream && v.outcomes[foreign] > 0:
		return fmt.Sprintf("no VITA 49 data packet has the stream id %d (%#[1]x)", v.stream)
	}
	return "no packet is VITA 49 signal data"
}
