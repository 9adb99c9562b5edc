package capture

import (
	"encoding/binary"
	"fmt"
)

var be = binary.BigEndian

// The kinds of timestamp: of the whole seconds (TSI), and of the fraction (TSF).
const (
	secondsUTC, secondsGPS, secondsOther                = 1, 2, 3
	fractionSamples, fractionPicoseconds, fractionCount = 1, 2, 3
)

// A stamp is a packet's timestamp. RTP's has only a fraction, of 32 bits, and the field.
type stamp struct {
	seconds, fraction     int64
	secondsIn, fractionIn uint8 // 0 if that part is absent
	field                 uint8
}

const difiOUI = 0x6a621e

// A vitaPacket is the prologue of a VITA 49.2 packet, and what follows it.
type vitaPacket struct {
	kind    uint8
	count   uint8
	stream  uint32
	oui     uint32
	class   uint16 // of the packet
	padding int    // bits at the end of the body
	stamp   stamp
	body    []byte // without the trailer
}

func (p *vitaPacket) isData() bool { return p.kind <= 1 }

// isContext is false for DIFI's version packets, which newer senders give the same type.
func (p *vitaPacket) isContext() bool { return p.kind == 4 && (p.oui != difiOUI || p.class != 4) }

// parse returns placeable for a packet of any type that is well formed.
func (p *vitaPacket) parse(data []byte) fate {
	if len(data) < 4 {
		return short
	}
	word := be.Uint32(data)
	*p = vitaPacket{kind: uint8(word >> 28), count: uint8(word >> 16 & 15)}
	p.stamp.secondsIn, p.stamp.fractionIn = uint8(word>>22&3), uint8(word>>20&3)
	length := 4 * int(word&0xffff)
	switch {
	case p.kind > 7 || length < len(data):
		return foreign
	case length > len(data):
		return short
	}
	b, ok := data[4:], true
	next := func() uint32 {
		if ok = ok && len(b) >= 4; !ok {
			return 0
		}
		w := be.Uint32(b)
		b = b[4:]
		return w
	}
	if p.kind != 0 && p.kind != 2 {
		p.stream = next()
	}
	if word>>27&1 != 0 {
		w := next()
		p.oui, p.padding, p.class = w&0xffffff, int(w>>27), uint16(next())
	}
	if p.stamp.secondsIn != 0 {
		p.stamp.seconds = int64(next())
	}
	if p.stamp.fractionIn != 0 {
		p.stamp.fraction = int64(next())<<32 | int64(next())
	}
	trailer := 0
	if p.kind <= 3 && word>>26&1 != 0 {
		trailer = 4
	}
	if !ok || len(b) < trailer {
		return short
	}
	p.body = b[:len(b)-trailer]
	return placeable
}

// A signal is what context packets have said of a stream. A zero field is unknown.
type signal struct {
	sampleRate, frequency float64
	payload               uint32 // the first word of the payload format
	hasPayload            bool
}

// contextWords gives the size of the fields of CIF0, from bit 30 down to the payload format at bit 15.
var contextWords = [...]int{1, 2, 2, 2, 2, 2, 1, 1, 1, 2, 2, 1, 1, 2, 1, 2}

// update reads a context packet's body, and reports whether that holds what its indicators promise.
func (s *signal) update(p *vitaPacket) bool {
	const frequencyBit, rateBit, payloadBit, attributesBit = 27, 21, 15, 7
	b := p.body
	if len(b) < 4 {
		return false
	}
	present, at := be.Uint32(b), 4
	for _, bit := range []int{1, 2, 3, attributesBit} { // further indicator words come before any field
		at += 4 * int(present>>bit&1)
	}
	if present>>attributesBit&1 != 0 && (at > len(b) || be.Uint32(b[at-4:]) != 1<<31) {
		return at <= len(b) // each field comes with statistics, which are not read
	}
	updated := *s
	for i, words := range contextWords {
		bit := 30 - i
		if present>>bit&1 == 0 {
			continue
		}
		if at+4*words > len(b) {
			return false
		}
		hertz := func() float64 { return float64(int64(be.Uint64(b[at:]))) / (1 << 20) }
		switch bit {
		case frequencyBit:
			updated.frequency = hertz()
		case rateBit:
			updated.sampleRate = max(hertz(), 0)
		case payloadBit:
			updated.payload, updated.hasPayload = be.Uint32(b[at:]), true
		}
		at += 4 * words
	}
	*s = updated
	return true
}

// contradicts reports whether something that was known has changed.
func (s signal) contradicts(old signal) bool {
	return old.sampleRate != 0 && s.sampleRate != old.sampleRate || old.frequency != 0 && s.frequency != old.frequency ||
		old.hasPayload && s.payload != old.payload
}

const (
	minBits, maxBits = 4, 16
	maxSampleRate    = 1e13
)

// bits returns the depth of I and Q, or 0 if the samples are not of a kind that is read.
func (s signal) bits() int {
	w := s.payload
	bits, field, linkEfficient := int(w&63)+1, int(w>>6&63)+1, w>>31 != 0
	const complexSigned = 1 << 6 // Cartesian, signed fixed point, no repeats
	if w>>23&0xff != complexSigned || field != bits || bits < minBits || bits > maxBits || !linkEfficient && 32%bits != 0 {
		return 0
	}
	return bits
}

func (s signal) explainUnsupported() string {
	return fmt.Sprintf("the context gives the payload format %08x, and only complex signed integers of %d to %d bits, packed without gaps, are read",
		s.payload, minBits, maxBits)
}

// unpack fills dst with the values of src from the first on. They are packed from the most significant
// bit, and come out as int8, or as little-endian int16 if they have over 8 bits.
func unpack(dst, src []byte, first, bits int) {
	le := binary.LittleEndian
	switch bits {
	case 8:
		copy(dst, src[first:])
		return
	case 16:
		const low = 0x00ff00ff00ff00ff
		for ; len(dst) >= 8; dst, first = dst[8:], first+4 {
			v := le.Uint64(src[2*first:])
			le.PutUint64(dst, v&low<<8|v>>8&low)
		}
	}
	at, down := first*bits, uint(64-bits)&63
	for bits < 15 && len(dst) >= 8 && at/8+8 <= len(src) { // four values from one load
		v := int64(be.Uint64(src[at/8:]) << (at & 7))
		a, b, c, d := v>>down, v<<(bits&63)>>down, v<<(2*bits&63)>>down, v<<(3*bits&63)>>down
		if at += 4 * bits; bits > 8 {
			le.PutUint64(dst, uint64(uint16(a))|uint64(uint16(b))<<16|uint64(uint16(c))<<32|uint64(d)<<48)
			dst = dst[8:]
		} else {
			dst[0], dst[1], dst[2], dst[3] = byte(a), byte(b), byte(c), byte(d)
			dst = dst[4:]
		}
	}
	for ; len(dst) > 0; at += bits {
		var window [8]byte
		copy(window[:], src[at/8:])
		v := int64(be.Uint64(window[:])<<(at&7)) >> down
		if dst[0], dst = byte(v), dst[1:]; bits > 8 {
			dst[0], dst = byte(v>>8), dst[1:]
		}
	}
}
