package packet

import (
	"net/netip"
	"slices"
)

const (
	maxDatagram = 1 << 16
	maxPending  = 64
	// An IPv4 id comes round again after 65,536 datagrams. What is left of an old datagram must be
	// gone by then, or it would be joined to the fragments of a new one.
	maxFragmentAge = 4096
)

// A reassembler joins IP fragments, in bounded memory.
type reassembler struct {
	pending   []*partial // oldest first
	spare     []*partial
	clock     int // fragments seen
	abandoned int // datagrams given up, which the caller has yet to report
}

type partial struct {
	from, to netip.Addr
	id       uint32
	born     int
	length   int // 0 until the last fragment has come
	have     [maxDatagram / 8]bool
	whole    int // leading entries of have that are set
	body     [maxDatagram]byte
}

// add takes a fragment. If that completes its datagram, it makes d the whole, valid until the next call.
func (r *reassembler) add(d *datagram) bool {
	r.clock++
	for len(r.pending) > 0 && r.clock-r.pending[0].born > maxFragmentAge {
		r.abandon()
	}
	i := slices.IndexFunc(r.pending, func(p *partial) bool { return p.id == d.id && p.from == d.from && p.to == d.to })
	if i < 0 {
		i = r.begin(d)
	}
	p, end := r.pending[i], d.offset+len(d.body)
	if d.short || end > maxDatagram || d.more && end%8 != 0 || !d.more && p.length != 0 || p.length != 0 && end > p.length {
		return false
	}
	copy(p.body[d.offset:], d.body)
	for block := d.offset / 8; block*8 < end; block++ {
		p.have[block] = true
	}
	for p.whole < len(p.have) && p.have[p.whole] {
		p.whole++
	}
	if !d.more {
		p.length = end
	}
	if p.length == 0 || p.whole*8 < p.length {
		return false
	}
	d.body, d.offset, d.more = p.body[:p.length], 0, false
	r.remove(i)
	return true
}

func (r *reassembler) begin(d *datagram) int {
	if len(r.pending) == maxPending {
		r.abandon()
	}
	if len(r.spare) == 0 {
		r.spare = append(r.spare, new(partial))
	}
	p := r.spare[len(r.spare)-1]
	r.spare = r.spare[:len(r.spare)-1]
	p.from, p.to, p.id, p.born, p.length, p.whole = d.from, d.to, d.id, r.clock, 0, 0
	clear(p.have[:])
	r.pending = append(r.pending, p)
	return len(r.pending) - 1
}

// abandon gives up the oldest datagram.
func (r *reassembler) abandon() {
	r.abandoned++
	r.remove(0)
}

func (r *reassembler) remove(i int) {
	r.spare = append(r.spare, r.pending[i])
	r.pending = slices.Delete(r.pending, i, i+1)
}
