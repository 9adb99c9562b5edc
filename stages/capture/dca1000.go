package capture

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/penstock-go/penstock/internal/packet/dca1000"
	"github.com/penstock-go/penstock/internal/stagekit/adcwords"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages/radar"
)

const dcaPort = 4098

// DCA1000 returns a receiver of the frames that TI's DCA1000 sends, in the format of [radar.ReadADC].
// With the zero Profile and [FrameBytes], they are plain bytes. It does not configure or start the board.
//
// The packets do not mark frames, so a wrong frame size cannot be detected. Samples that are not in the profile's
// [radar.Encoding] end the run. A frame's capture time is the arrival of its first packet. In a [File] with no
// address, it reads port 4098.
func DCA1000(from Packets, profile radar.Profile, options ...Option) *Receiver {
	if !from.live && from.flow.Port == 0 {
		from.flow.Port = dcaPort
	}
	return newReceiver(nameDCA, from, options, func(n *run) protocol {
		n.patience = 3 * time.Second // the board keeps a packet that is not full for two
		return &dca{run: n, profile: profile}
	})
}

// Positions and lengths are those of the decoded samples. A payload stays as it came until it is placed.
type dca struct {
	*run
	profile radar.Profile
	format  pipeline.Format
	longest int64 // payload
	decoder *adcwords.Decoder
	decoded []byte
}

func (d *dca) prepare(context.Context) (_ *pipeline.Format, err error) {
	p := d.profile
	switch given := p != (radar.Profile{}); {
	case !given && d.frameBytes == 0:
		err = errors.New("the packets do not say where frames end: give a chirp profile or a frame size")
	case !given:
		d.format, p.Encoding = pipeline.Format{Size: d.frameBytes}, radar.TwosComplement // any bytes will do
	case d.frameBytes != 0:
		err = fmt.Errorf("FrameBytes(%d) does not apply with a chirp profile, which gives the size: give one or the other", d.frameBytes)
	default:
		d.format, err = p.Format()
	}
	if err == nil {
		d.decoder, err = p.NewDecoder()
	}
	if err != nil {
		return nil, err
	}
	d.longest = max(d.longest, int64(dca1000.FullPayload/d.decoder.Expansion()))
	d.format = d.describe(d.format, pipeline.Realtime, false)
	return &d.format, nil
}

func (d *dca) parse(data []byte, h *header) fate {
	if len(data) <= dca1000.HeaderBytes {
		if len(data) == 8 && string(data[:2]) == "\x5a\xa5" && string(data[6:]) == "\xaa\xee" {
			return notData // a reply on the control port
		}
		return short
	}
	number, at := dca1000.Position(data[:dca1000.HeaderBytes])
	h.payload = data[dca1000.HeaderBytes:]
	if unit := d.decoder.Unit(); at%int64(unit) != 0 || len(h.payload)%unit != 0 {
		return outOfRange
	}
	expansion := int64(d.decoder.Expansion())
	h.count, h.offset, h.length = int64(number), at/expansion, int64(len(h.payload))/expansion
	// The number wraps after a day at full rate, and the count of bytes says how often it has.
	const wrap = 1 << 32
	if excess := at/dca1000.FullPayload - h.count; excess > wrap/2 {
		wraps := (excess + wrap/2) / wrap
		if h.count += wraps * wrap; max(excess-wraps*wrap, wraps*wrap-excess) > 1<<20 {
			return outOfRange
		}
	}
	if at < h.count-1 || at > h.count<<16 { // no series of datagrams leads there
		return outOfRange
	}
	return placeable
}

func (d *dca) step(ref, h *header) (packets, bytes int64, ok bool) {
	packets, bytes = h.count-ref.count, h.offset-ref.offset
	n, span, earlier := packets, bytes, ref
	if packets < 0 {
		n, span, earlier = -packets, -bytes, h
	}
	return packets, bytes, n == 0 && span == 0 || n > 0 && span >= earlier.length+n-1 && span <= n*max(d.longest, ref.length, h.length)
}

func (*dca) learn([]held) {}

func (d *dca) begin(h *header) (pipeline.Format, int64, error) {
	d.decoder.Restart()
	h.number, h.at = h.count, h.offset
	if h.number <= int64(d.window) { // the recording has only just begun, so what came before is lost
		return d.format, min(h.number, 1), nil
	}
	return d.format, h.number, nil
}

func (d *dca) place(h *header) fate {
	if err := d.decoder.Check(h.payload, h.offset*int64(d.decoder.Expansion())); err != nil {
		d.frames.fail(err)
		return stopped
	}
	d.longest, d.decoded = max(d.longest, h.length), slices.Grow(d.decoded[:0], int(h.length))[:h.length]
	samples := d.decoder.Decode(d.decoded, h.payload)
	return d.frames.spread(h, func(dst []byte, from int64) { copy(dst, samples[from:]) }, func(int64) int64 { return h.arrived })
}

func (d *dca) hint() string {
	if d.frames.dropped > 0 {
		return "check that the chirp profile or the frame size is the radar's"
	}
	return "a DCA1000 sends its samples to port 4098, and only control replies to 4096"
}
