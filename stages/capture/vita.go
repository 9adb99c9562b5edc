package capture

import (
	"cmp"
	"context"
	"fmt"
	"maps"

	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages/radar"
)

// VITA49 returns a receiver of the samples of a VITA 49.2 or DIFI stream, as a [radar.IQ] stream: complex
// int8 up to 8 bits, and else complex int16, with their values unscaled.
//
// Only context packets give the depth. A [File] that can seek is searched for the first. Otherwise
// the packets before it are discarded, unless [Bits] is given. A context that changes the depth, the
// sample rate or the frequency changes the format.
//
// A frame holds as many whole packets as fit in 64 KiB and a tenth of a second, unless [FrameBytes]
// says otherwise. The last before a pause may be short.
func VITA49(from Packets, options ...Option) *Receiver {
	return newReceiver(nameVITA, from, options, func(n *run) protocol {
		n.frames.mayBeShort = true
		return &vita{run: n, signals: map[sender]signal{}}
	})
}

const (
	defaultIQBytes = 64 << 10
	maxSignals     = 256
)

type vita struct {
	*run
	signals, searched map[sender]signal
	// The sender of the last data packet, and its entry in signals.
	last   sender
	signal signal
	difi   bool

	format pipeline.Format
	stale  bool    // a context has contradicted the format
	depth  int     // of the run
	rate   float64 // samples a second; 0 if unknown
	period float64 // of a sample, in the units of elapsed; 0 if the timestamps are of no use
	timed  bool    // capture times come from the timestamps
	varied bool    // packets differ in length
	origin header  // the run's first packet
}

// prepare searches a file for the context of the stream.
func (v *vita) prepare(ctx context.Context) (*pipeline.Format, error) {
	if v.from.rewind == nil {
		return nil, nil
	}
	if v.searched != nil { // the file is looping
		v.stale = v.stale || v.signal.contradicts(v.searched[v.last])
		v.signals, v.signal = maps.Clone(v.searched), v.searched[v.last]
		return nil, nil
	}
	in, err := v.open(ctx)
	if err != nil {
		return nil, err
	}
	defer in.Close()
	var data sender
	for found := false; ctx.Err() == nil && (!found || !v.signals[data].hasPayload); {
		batch, err := in.Read()
		if err != nil {
			break // the pass itself comes to any fault, after the frames before it
		}
		for _, raw := range batch {
			var p vitaPacket
			if raw.Skip != 0 || p.parse(raw.Data) != placeable || v.hasStream && p.stream != v.stream {
				continue
			}
			from := sender{raw.From, raw.Port, p.stream}
			if s := v.signals[from]; p.isContext() && !s.hasPayload && s.update(&p) {
				v.remember(from, s)
			} else if p.isData() && !found {
				data, found = from, true
			}
		}
	}
	v.searched = maps.Clone(v.signals)
	return nil, nil
}

func (v *vita) remember(from sender, s signal) {
	if _, known := v.signals[from]; !known && len(v.signals) >= maxSignals {
		clear(v.signals)
		v.signals[v.last] = v.signal
	}
	if v.signals[from] = s; from == v.last {
		v.signal = s
	}
}

// sampleBytes is the size of a sample in a frame.
func sampleBytes(bits int) int64 { return 2 * int64((bits+7)/8) }

func (v *vita) parse(data []byte, h *header) fate {
	var p vitaPacket
	if f := p.parse(data); f != placeable {
		return f
	}
	h.sender.id = p.stream
	switch {
	case v.hasStream && p.stream != v.stream:
		if p.isData() && v.fates[foreign] == 0 {
			v.log.Info("there are several VITA 49 streams", "reading", v.stream, "ignoring", p.stream)
		}
		return foreign
	case p.isContext():
		return v.takeContext(&p, h.sender)
	case !p.isData():
		return notData
	}
	if v.stream, v.hasStream = p.stream, true; h.sender != v.last {
		v.last, v.signal = h.sender, v.signals[h.sender]
	}
	v.difi = p.oui == difiOUI
	bits := cmp.Or(v.bits, v.signal.bits())
	switch {
	case bits == 0 && v.depth != 0 && h.sender != v.origin.sender:
		return foreign
	case bits == 0 && v.signal.hasPayload:
		return unsupported
	case bits == 0:
		return noContext
	}
	samples := (8*len(p.body) - p.padding) / (2 * bits)
	if samples < 1 {
		return short
	}
	h.payload, h.count, h.stamp, h.length = p.body, int64(p.count), p.stamp, int64(samples)*sampleBytes(bits)
	h.bits = bits
	return placeable
}

func (v *vita) takeContext(p *vitaPacket, from sender) fate {
	old := v.signals[from]
	s := old
	if !s.update(p) {
		return short
	}
	if current := &v.tracker; s.contradicts(old) && (current.running && from == current.newest.sender || !current.running && from == v.last) {
		current.end()
		v.stale = true
	}
	if v.remember(from, s); v.bits != 0 && s.hasPayload && s.bits() != v.bits {
		v.warnOnce("the context packets give another depth than the one that was set, which is kept", "set", v.bits, "context", s.payload&63+1)
	}
	return used
}

func (v *vita) begin(h *header) (_ pipeline.Format, _ int64, err error) {
	h.number, h.at = 0, 0
	bits := h.bits
	// A context that only adds what was unknown leaves the format alone: a file being written could not follow it.
	if v.stale || bits != v.depth || h.sender != v.origin.sender || h.stamp.secondsIn != v.origin.stamp.secondsIn || h.stamp.fractionIn != v.origin.stamp.fractionIn {
		q := radar.IQ{Type: pipeline.ComplexInt8, SampleRate: v.rate, Frequency: v.signals[h.sender].frequency}
		if bits > 8 {
			q.Type = pipeline.ComplexInt16
		}
		size := int(sampleBytes(bits))
		if v.frameBytes%size != 0 {
			return v.format, 0, fmt.Errorf("frames of %d bytes: give a multiple of %d, the size of a %d-bit sample in a frame", v.frameBytes, size, bits)
		}
		if q.Samples = v.frameBytes / size; q.Samples == 0 {
			samples, most := int(h.length)/size, defaultIQBytes/size
			if v.rate != 0 {
				most = int(min(float64(most), v.rate/10))
			}
			q.Samples = max(most/samples, 1) * samples
		}
		if v.format, err = q.Format(); err != nil {
			return v.format, 0, err
		}
		v.timed = h.stamp.fractionIn == fractionPicoseconds || h.stamp.fractionIn != 0 && v.rate != 0
		v.format = v.describe(v.format, v.clock(&h.stamp), v.timed)
		v.format.Attrs["bits"] = fmt.Sprint(bits)
		v.log.Info("VITA 49 stream", "id", h.sender.id, "bits", bits, "sample_rate", q.SampleRate, "frequency", q.Frequency, "frame_bytes", v.format.Size)
	}
	v.stale, v.varied, v.depth, v.origin = false, false, bits, *h
	return v.format, 0, nil
}

func (v *vita) place(h *header) fate {
	size := sampleBytes(v.depth)
	v.varied = v.varied || h.length != v.origin.length
	// The period sizes long gaps, so it is measured over ever more packets.
	if h.number >= 256 && h.number%256 == 0 && v.period != 0 && !v.varied && h.stamp.fractionIn == fractionPicoseconds {
		if elapsed, ok := v.elapsed(&v.origin.stamp, &h.stamp); ok && elapsed > 0 {
			v.period = elapsed / float64(h.number*h.length/size)
		}
	}
	return v.frames.spread(h,
		func(dst []byte, from int64) { unpack(dst, h.payload, int(from/(size/2)), v.depth) },
		func(offset int64) int64 { return v.captured(h, offset/size) })
}

func (v *vita) hint() string {
	switch {
	case v.frames.dropped > 0:
		return "check the depth, or choose smaller frames"
	case v.fates[unsupported] > 0:
		return v.signal.explainUnsupported()
	case v.fates[noContext] > 0:
		return "no context packet has given the depth of the samples before they came: set it (--bits)"
	case v.hasStream && v.fates[foreign] > 0:
		return fmt.Sprintf("no VITA 49 data packet has the stream id %d (%#[1]x)", v.stream)
	}
	return "no packet is VITA 49 signal data"
}
