package capture

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/penstock-go/penstock/internal/stagekit"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages/radar"
)

const dcaPort = 4098

// DCA1000 returns a receiver for TI's DCA1000 capture card. It only listens, and does not configure or start the card.
// Frames have the format that [radar.ReadADC] gives. For frames of plain bytes, pass the zero Profile and [FrameBytes].
//
// The packets do not mark where frames end, so a wrong frame size cannot be detected. Samples that are not in the
// profile's [radar.Encoding] are an error. A frame's capture time is the arrival of its first packet. From a [File]
// with no address, the receiver reads port 4098.
func DCA1000(from Packets, profile radar.Profile, options ...Option) *Receiver {
	if !from.live && from.flow.Port == 0 {
		from.flow.Port = dcaPort
	}
	return newReceiver(nameDCA, from, options, func(r *run) protocol {
		r.frameTimeout = 3 * time.Second // the card waits two seconds before it sends a partly filled packet
		return &dca{run: r, profile: profile}
	})
}

// dca is the DCA1000 protocol. Positions and lengths refer to decoded samples, but a payload is decoded only when placed.
type dca struct {
	*run
	profile   radar.Profile
	maxLength int64 // of the packets so far
	decoder   *radar.Decoder
	decoded   []byte
}

func (d *dca) prepare(context.Context) (err error) {
	profile := d.profile
	switch given := profile != (radar.Profile{}); {
	case !given && d.frameBytes == 0:
		return errors.New("the packets do not say where frames end: give a chirp profile or a frame size")
	case !given:
		d.format, profile.Encoding = pipeline.Format{Size: d.frameBytes}, radar.TwosComplement // which accepts any bytes
	case d.frameBytes != 0:
		return fmt.Errorf("FrameBytes(%d) does not apply with a chirp profile, which gives the size: give one or the other", d.frameBytes)
	default:
		if d.format, err = profile.Format(); err != nil {
			return err
		}
	}
	if d.decoder, err = profile.NewDecoder(); err != nil {
		return err
	}
	d.maxLength = max(d.maxLength, int64(stagekit.DCAFullPayload/d.decoder.Expansion()))
	d.setTimeSource(pipeline.Realtime, false)
	return nil
}

func (d *dca) parse(data []byte, p *dataPacket) outcome {
	if len(data) == 8 && string(data[:2]) == "\x5a\xa5" && string(data[6:]) == "\xaa\xee" {
		return notData // a reply on the control port
	} else if len(data) <= stagekit.DCAHeaderBytes {
		return short
	}
	counter, bytesBefore := stagekit.DCAPosition(data[:stagekit.DCAHeaderBytes])
	p.payload = data[stagekit.DCAHeaderBytes:]
	if unit := d.decoder.Unit(); bytesBefore%int64(unit) != 0 || len(p.payload)%unit != 0 {
		return outOfRange
	}
	expansion := int64(d.decoder.Expansion())
	p.counter, p.offset, p.length = int64(counter), bytesBefore/expansion, int64(len(p.payload))/expansion
	// The 32-bit counter wraps after a day at full rate. The 48-bit byte count shows how many times it has.
	const wrap = 1 << 32
	if excess := bytesBefore/stagekit.DCAFullPayload - p.counter; excess > wrap/2 {
		wrapped := (excess + wrap/2) / wrap * wrap
		if max(excess-wrapped, wrapped-excess) > 1<<20 {
			return outOfRange
		}
		p.counter += wrapped
	}
	if bytesBefore < p.counter-1 || bytesBefore > p.counter<<16 { // each earlier datagram held from 1 byte to 64 KiB
		return outOfRange
	}
	return hasSamples
}

// distance accepts two packets if the bytes between them could fill the packets between them.
func (d *dca) distance(ref, p *dataPacket) (packets, bytes int64, ok bool) {
	packets, bytes = p.counter-ref.counter, p.offset-ref.offset
	n, span, earlier := packets, bytes, ref
	if packets < 0 {
		n, span, earlier = -packets, -bytes, p
	}
	return packets, bytes, n == 0 && span == 0 || n > 0 && span >= earlier.length+n-1 && span <= n*max(d.maxLength, ref.length, p.length)
}

func (*dca) calibrate([]dataPacket) {}
func (*dca) checkFile() error       { return nil }

func (d *dca) begin(p *dataPacket) (int64, error) {
	d.decoder.Restart()
	p.seq, p.pos = p.counter, p.offset
	if p.seq <= int64(d.window) { // the card has only just started, so any earlier packets are late or lost
		return min(p.seq, 1), nil
	}
	return p.seq, nil
}

func (d *dca) place(p *dataPacket) outcome {
	if err := d.decoder.Check(p.payload, p.offset*int64(d.decoder.Expansion())); err != nil {
		d.frames.fail(err)
		return stopped
	}
	d.maxLength, d.decoded = max(d.maxLength, p.length), slices.Grow(d.decoded[:0], int(p.length))[:p.length]
	samples := d.decoder.Decode(d.decoded, p.payload)
	return d.frames.placeSamples(p, func(dst []byte, offset int64) { copy(dst, samples[offset:]) }, func(int64) int64 { return p.arrived })
}

func (d *dca) hint() string {
	if d.frames.dropped > 0 {
		return "check that the chirp profile or the frame size is the radar's"
	}
	return "a DCA1000 sends its samples to port 4098, and only control replies to 4096"
}
