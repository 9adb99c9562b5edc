package nvdec

import (
	"slices"

	"github.com/penstock-go/penstock/internal/base/videocodec"
)

// A picture is the content of a decoder's surface.
type picture struct {
	surface int
	tag     int64
	checked bool // its status has been read
}

// A decoding is what the parser says of a picture, or a field, that it has sent to the decoder.
type decoding struct {
	surface            int
	field, secondField bool
	failed             bool
	// For H.264:
	count int // the picture order count
	idr   bool
}

// An order follows pictures from decoding to display. It knows them by their surfaces, because the parser's timestamps do
// not stay with their pictures: it swaps them so that they ascend.
type order struct {
	tag  int64     // of the unit being parsed
	gave bool      // the last packet was decoded
	held []picture // in decoding order
	due  []picture // in display order

	// An H.264 stream need not say that it has no B-frames, and many cameras' do not. The parser then holds as many pictures
	// as the level allows. If early is set, a stream that has shown itself to be in display order does not wait for it.
	early       bool
	count, step int // the last picture order count, and its last increase
	inOrder     int // how many pictures in a row have followed directly on the one before
	reorders    bool
}

func (o *order) decoded(d decoding) {
	if o.gave = !d.failed; d.secondField {
		return
	}
	// What the surface held is gone. That is a picture that is never shown, unless the parser had no other surface free.
	overwritten := func(p picture) bool { return p.surface == d.surface }
	o.held, o.due = slices.DeleteFunc(o.held, overwritten), slices.DeleteFunc(o.due, overwritten)
	if d.failed {
		return
	}
	o.held = append(o.held, picture{surface: d.surface, tag: o.tag})
	if o.early && o.followsDirectly(d) {
		o.due, o.held = append(o.due, o.held...), o.held[:0]
	}
}

// followsDirectly reports whether the stream is in display order, and no picture can still come before this one.
func (o *order) followsDirectly(d decoding) bool {
	step := d.count - o.count
	o.count = d.count
	switch {
	case d.field:
		o.inOrder = 0
	case d.idr:
		o.inOrder++
	case step == 1 || step == 2 && o.step == 2: // encoders count frames in ones or in twos
		o.inOrder, o.step = o.inOrder+1, step
	default:
		o.reorders = o.reorders || step < 0
		o.inOrder, o.step = 0, step
	}
	return o.inOrder > videocodec.MaxReorder && !o.reorders
}

func (o *order) displayed(surface int) {
	if i := slices.IndexFunc(o.held, func(p picture) bool { return p.surface == surface }); i >= 0 {
		o.due = append(o.due, o.held[i])
		o.held = slices.Delete(o.held, i, i+1)
	}
}

// reset is for a new parser.
func (o *order) reset() {
	*o = order{early: o.early, reorders: o.reorders, tag: o.tag, held: o.held[:0], due: o.due[:0]}
}
