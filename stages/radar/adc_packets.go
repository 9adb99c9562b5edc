package radar

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"slices"

	"github.com/penstock-go/penstock/internal/packet/dca1000"
)

// The packets of a DCA1000, as recordings keep them. Their numbers start at 1, and each says how many bytes
// of samples were sent before it.
const (
	studioHeader  = 14                  // number (4 bytes), length (4), bytes before (6)
	wireHeader    = dca1000.HeaderBytes // number, bytes before; every packet but the last is full
	fullPacket    = dca1000.FullPayload
	maxPacket     = 1472
	sniffBytes    = 2*studioHeader + maxPacket
	reorderWindow = 64                            // packets
	lateBytes     = 2 * reorderWindow * maxPacket // a packet that is further behind is not merely late
)

// parsePacket returns where a packet's samples belong, and their length.
func parsePacket(header []byte) (at int64, length int, ok bool) {
	n, at := dca1000.Position(header)
	number, length := int64(n), fullPacket
	if len(header) == studioHeader {
		length = int(binary.LittleEndian.Uint32(header[4:]))
	}
	ok = number > 0 && length > 0 && length <= maxPacket && at >= (number-1)*int64(length) && at <= (number-1)*maxPacket
	return at, length, ok
}

// packetHeader returns the size of the headers of a recording that starts with these bytes, or 0. Samples that
// happen to look like one header are told apart by the second.
func packetHeader(start []byte) int {
	for _, size := range []int{studioHeader, wireHeader} {
		if len(start) < size {
			continue
		}
		_, length, ok := parsePacket(start[:size])
		if !ok {
			continue
		}
		if second := start[min(size+length, len(start)):]; len(second) >= size {
			_, _, ok = parsePacket(second[:size])
		} else {
			ok = size == studioHeader && length >= 1024
		}
		if ok {
			return size
		}
	}
	return 0
}

type packet struct {
	at   int64
	data []byte // what has not been used yet
	room *[maxPacket]byte
}

// packets is the frameReader of a recording with headers. It places samples by their byte count, so that a lost
// packet shifts nothing.
type packets struct {
	in      *bufio.Reader
	decoder *Decoder
	header  []byte
	offset  int64    // in the recording
	queue   []packet // read ahead, by position
	spare   []*[maxPacket]byte
	at      int64 // the position of the next byte to fill
	err     error // why nothing more can be read
	refused bool  // for their encoding, so that even those in the queue are of no use

	furthest int64  // the greatest position read, before decoding
	behind   int    // the packets in a row that were lateBytes before it
	opening  uint32 // the checksum of the packet at position 0, or 0
}

func newPackets(in *bufio.Reader, header int, decoder *Decoder) *packets {
	p := &packets{in: in, decoder: decoder, header: make([]byte, header)}
	for range reorderWindow {
		p.spare = append(p.spare, new([maxPacket]byte))
	}
	return p
}

func (p *packets) read() error {
	if _, err := io.ReadFull(p.in, p.header); err != nil {
		return eofIfShort(err)
	}
	at, length, ok := parsePacket(p.header)
	if !ok {
		return fmt.Errorf("the packet header at byte %d is damaged: it reads %x", p.offset, p.header)
	}
	if unit := p.decoder.Unit(); at%int64(unit) != 0 {
		return fmt.Errorf("the packet at byte %d starts at position %d, but its encoding needs a multiple of %d", p.offset, at, unit)
	}
	room := p.spare[len(p.spare)-1]
	n, err := io.ReadFull(p.in, room[:length])
	stored := room[:n]
	if p.restarts(at, stored) {
		return fmt.Errorf("by byte %d the packets are counted from the start again: split the file into its recordings", p.offset)
	}
	if err := p.decoder.Check(stored, at); err != nil {
		p.refused = true
		return err
	}
	p.spare, p.offset = p.spare[:len(p.spare)-1], p.offset+int64(len(p.header)+n)
	at /= int64(p.decoder.Expansion())
	i := len(p.queue)
	for i > 0 && p.queue[i-1].at > at {
		i--
	}
	p.queue = slices.Insert(p.queue, i, packet{at, p.decoder.Decode(stored, stored), room})
	return eofIfShort(err)
}

// restarts reports whether a packet is of another recording, which would otherwise be passed over as late.
func (p *packets) restarts(at int64, stored []byte) bool {
	if p.furthest = max(p.furthest, at); p.furthest-at > lateBytes {
		p.behind++
	} else {
		p.behind = 0
	}
	if at != 0 {
		return p.behind >= reorderWindow
	}
	before := p.opening
	p.opening = crc32.ChecksumIEEE(stored) | 1
	return p.behind > 0 || before != 0 && before != p.opening
}

func eofIfShort(err error) error {
	if errors.Is(err, io.ErrUnexpectedEOF) {
		return io.EOF
	}
	return err
}

// head returns the first packet with samples from p.at on. Repeated and late ones are passed over.
func (p *packets) head() (*packet, error) {
	for {
		for p.err == nil && len(p.spare) > 0 {
			p.err = p.read()
		}
		if len(p.queue) == 0 || p.refused {
			return nil, p.err
		}
		h := &p.queue[0]
		if past := p.at - h.at; len(h.data) > 0 && past < int64(len(h.data)) {
			if past > 0 {
				h.at, h.data = p.at, h.data[past:]
			}
			return h, nil
		}
		p.spare = append(p.spare, h.room)
		p.queue = slices.Delete(p.queue, 0, 1)
	}
}

func (p *packets) next(size int) (int, error) {
	h, err := p.head()
	if err != nil {
		return 0, err
	}
	lost := (h.at - p.at) / int64(size)
	p.at += lost * int64(size)
	return int(lost), nil
}

func (p *packets) fill(frame []byte) (n int, holes bool, err error) {
	for n < len(frame) {
		h, err := p.head()
		if err != nil {
			return n, holes, err
		}
		step := int(min(h.at-p.at, int64(len(frame)-n)))
		if step > 0 {
			holes = true
			clear(frame[n : n+step])
		} else {
			step = copy(frame[n:], h.data)
			h.at, h.data = h.at+int64(step), h.data[step:]
		}
		n, p.at = n+step, p.at+int64(step)
	}
	return n, holes, nil
}

// packetsLength returns where the stored samples of a recording end, from its last packets. It returns 0 if those
// are not where packets of one size would be.
func packetsLength(file *extent, header int) (end int64, err error) {
	if err := file.seek(max((file.length-1)/int64(header+fullPacket)-reorderWindow+1, 0) * int64(header+fullPacket)); err != nil {
		return 0, err
	}
	asStored, err := Profile{Encoding: TwosComplement}.NewDecoder()
	if err != nil {
		return 0, err
	}
	p := newPackets(bufio.NewReader(file), header, asStored)
	for p.err == nil && len(p.spare) > 0 {
		p.err = p.read()
	}
	if _, err := p.in.Peek(1); !errors.Is(err, io.EOF) || p.err != nil && !errors.Is(p.err, io.EOF) {
		return 0, nil
	}
	for _, q := range p.queue {
		end = max(end, q.at+int64(len(q.data)))
	}
	return end, nil
}
