package nvdec

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"

	"github.com/penstock-go/penstock/internal/base/size"
	"github.com/penstock-go/penstock/internal/base/videocodec"
	"github.com/penstock-go/penstock/internal/driver/cuda"
)

// An UnsupportedError says why NVDEC cannot decode a stream that another decoder may.
type UnsupportedError struct{ Reason error }

func (e UnsupportedError) Error() string { return e.Reason.Error() }

func unsupported(err error) error {
	if err == nil || errors.Is(err, cuda.ErrSticky) {
		return err
	}
	return UnsupportedError{err}
}

// A Config describes one stream.
type Config struct {
	Context uintptr // a CUcontext
	Kind
	Width, Height int // after cropping
	// Ahead is how many pictures to decode beyond the one that is due. With 0 there is no delay, and with 2 the engine never
	// waits for the host.
	Ahead int
}

// A Client takes a decoder's pictures. Its methods are called from the decoder's, on their goroutine, and their errors are
// returned as they are.
type Client interface {
	// Picture is called for each picture, in display order, with the tag of its unit. It may call [Decoder.Copy], once.
	Picture(tag int64) error
	// Damaged is called for a unit that was not decoded whole, at the latest in Copy for a picture that may depend on it.
	Damaged(tag int64)
	// WaitForCopy waits until the work that Copy last enqueued has finished.
	WaitForCopy() error
	// Reserve is called before the decoder allocates about n bytes of the GPU's memory.
	Reserve(n int) (release func(), err error)
}

// A Decoder decodes one stream. Any goroutine may call its methods, one at a time. After an error, only close it.
type Decoder struct {
	config  Config
	client  Client
	session session
	order   order
	started bool   // the parser has decoded a picture
	copying bool   // a surface may be mapped, and work that reads it enqueued
	release func() // of the reservation, if there is a decoder
	current picture
	damaged []int64
}

const (
	// spareSurfaces keeps the parser from decoding into a surface that it has only just displayed: that picture is copied
	// after the parser returns.
	spareSurfaces  = 2
	outputSurfaces = 1
)

// A sequence is what the parser finds in a sequence parameter set.
type sequence struct {
	Kind
	width, height, chromaDepth int
	codedWidth, codedHeight    int
	surfaces                   int // the fewest that will do
}

// bytes estimates a decoder's memory. The library does not tell. Beside its samples, a surface has motion vectors.
func (q sequence) bytes(surfaces int) int {
	w, h := size.RoundUp(q.codedWidth, 256), size.RoundUp(q.codedHeight, 64)
	rowBytes, rows := q.rows(w, h)
	return (surfaces+outputSurfaces)*(rowBytes*rows+w*h/4) + 16<<20
}

// Open returns a decoder, or an [UnsupportedError]. The GPU's memory is allocated with the first unit.
func Open(c Config, client Client) (*Decoder, error) {
	limits, err := LimitsOf(c.Context, c.Kind)
	if err == nil {
		err = limits.check(c.Kind, c.Width, c.Height)
	}
	if err != nil {
		return nil, unsupported(err)
	}
	return &Decoder{config: c, client: client, session: newSession(), order: order{early: c.Codec == H264 && c.Ahead == 0}}, nil
}

// Decode takes one access unit in Annex B, and gives the client the pictures that are now due. The first unit, and the first
// after Flush, must have its parameter sets, and may give an [UnsupportedError]. Flush before a new sequence parameter set.
// Tags must ascend.
func (d *Decoder) Decode(unit []byte, tag int64) error {
	d.order.tag = tag
	for len(unit) > 0 {
		n := len(unit)
		if d.config.Codec == H264 && d.session.interlaced() { // the parser ignores all of a packet but its first field
			n = firstField(unit)
		}
		if err := d.decode(unit[:n]); err != nil {
			return err
		}
		unit = unit[n:]
	}
	return d.deliver()
}

// firstField returns the length of an H.264 unit's first picture: it ends where a second slice starts at the first macroblock.
func firstField(unit []byte) int {
	for at, seen := 0, false; ; at += 3 {
		i := bytes.Index(unit[at:], []byte{0, 0, 1})
		if at += i; i < 0 || at+4 >= len(unit) {
			return len(unit)
		}
		if kind := unit[at+3] & 31; (kind == 1 || kind == 5) && unit[at+4]&0x80 != 0 {
			if seen {
				return at
			}
			seen = true
		}
	}
}

func (d *Decoder) decode(packet []byte) error {
	err := d.parse(packet)
	if q, refused := d.session.refused(); refused && !d.started {
		// The parser has only described the stream. The decoder is made outside its callback, and a new parser starts over.
		if err := d.create(q); err != nil {
			return err
		}
		err = d.parse(packet)
	}
	q, refused := d.session.refused()
	switch {
	case refused:
		return fmt.Errorf("the stream changes to %v of %d×%d with %d surfaces, but not at an IDR picture", q.Kind, q.width, q.height, q.surfaces)
	case errors.Is(err, cuda.ErrSticky), err != nil && !d.started && !d.order.gave:
		return err
	case d.order.gave: // its status will say whether the parser's error, if any, was in the picture
		d.started = true
	default:
		d.client.Damaged(d.order.tag)
	}
	return nil
}

// parse gives the parser a packet, or ends its stream if that is nil.
func (d *Decoder) parse(packet []byte) error {
	// The parser may choose the mapped surface for the next picture.
	if err := d.waitForCopy(); err != nil {
		return err
	}
	d.order.gave = false
	return parseCalls.run(d.config.Context, func() error {
		err := d.session.unmap()
		if err == nil && !d.session.hasParser() {
			err = d.session.createParser(d.config.Codec, d.config.Ahead)
		}
		if err != nil {
			return err
		}
		const ticks = 400_000 // any rate will do: this is 25 a second on the parser's clock
		return d.session.parse(packet, d.order.tag*ticks, &d.order)
	})
}

func (d *Decoder) waitForCopy() error {
	if !d.copying {
		return nil
	}
	d.copying = false
	return d.client.WaitForCopy()
}

func (d *Decoder) create(q sequence) error {
	if c := d.config; q.Kind != c.Kind || q.chromaDepth != c.Depth || q.width != c.Width || q.height != c.Height {
		return UnsupportedError{fmt.Errorf("NVDEC finds pictures of %d×%d, with chroma format %d and depths of %d and %d, and not %v of %d×%d",
			q.width, q.height, q.Chroma, q.Depth, q.chromaDepth, c.Kind, c.Width, c.Height)}
	}
	limits, err := LimitsOf(d.config.Context, q.Kind)
	if err == nil {
		err = limits.check(q.Kind, q.codedWidth, q.codedHeight) // cropping may hide most of a picture
	}
	if err != nil {
		return unsupported(err)
	}
	if err := d.destroy(); err != nil {
		return err
	}
	surfaces := cmp.Or(q.surfaces, videocodec.MaxReorder+2) + spareSurfaces + d.config.Ahead // old drivers give no minimum
	if d.release, err = d.client.Reserve(q.bytes(surfaces)); err != nil {
		return err
	}
	return unsupported(setupCalls.run(d.config.Context, func() error { return d.session.createDecoder(q, surfaces) }))
}

func (d *Decoder) deliver() error {
	for len(d.order.due) > 0 {
		d.current = d.order.due[0]
		d.order.due = append(d.order.due[:0], d.order.due[1:]...)
		if err := d.client.Picture(d.current.tag); err != nil {
			return err
		}
	}
	return nil
}

// Copy waits until the picture that is due has been decoded, and enqueues its copy to the device memory at dst, with no
// padding. If dst is 0, it only looks for damage, which also enqueues work.
func (d *Decoder) Copy(dst, stream uintptr) error {
	if err := d.waitForCopy(); err != nil {
		return err
	}
	d.copying, d.damaged = true, d.damaged[:0]
	err := mapCalls.run(d.config.Context, func() error {
		if err := d.session.unmap(); err != nil {
			return err
		}
		if err := d.session.copyOut(d.current.surface, dst, stream); err != nil {
			return err
		}
		d.checkStatus(&d.current)
		// A B-frame is due before the later picture that it depends on.
		for _, pictures := range [...][]picture{d.order.due, d.order.held} {
			for i := range pictures {
				if p := &pictures[i]; p.tag < d.current.tag && !p.checked {
					d.checkStatus(p)
				}
			}
		}
		return nil
	})
	for _, tag := range d.damaged {
		d.client.Damaged(tag)
	}
	return err
}

func (d *Decoder) checkStatus(p *picture) {
	if p.checked = true; d.session.isDamaged(p.surface) {
		d.damaged = append(d.damaged, p.tag)
	}
}

// Flush gives the client every picture that is left, and forgets the stream. It keeps the surfaces, which are reused if they
// suit the next unit.
func (d *Decoder) Flush() error {
	if !d.session.hasParser() {
		return nil
	}
	if err := d.parse(nil); errors.Is(err, cuda.ErrSticky) { // any other error costs only pictures, which the client misses
		return err
	}
	if err := d.deliver(); err != nil {
		return err
	}
	d.started = false
	d.order.reset()
	return parseCalls.run(d.config.Context, d.session.destroyParser)
}

// destroy frees the parser and the decoder. Like any freeing of GPU memory, that waits for the GPU's other work.
func (d *Decoder) destroy() error {
	err := cmp.Or(d.waitForCopy(), setupCalls.run(d.config.Context, func() error {
		return cmp.Or(d.session.unmap(), d.session.destroyParser(), d.session.destroyDecoder())
	}))
	if d.release != nil {
		d.release()
		d.release = nil
	}
	return err
}

// Close waits for the last copy, and frees the decoder.
func (d *Decoder) Close() error {
	defer d.session.free()
	return d.destroy()
}
