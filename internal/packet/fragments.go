package packet

import (
	"net/netip"
	"slices"
)

const (
	maxDatagram = 1 << 16
	maxPending  = 64
	// maxFragmentAge is counted in fragments. IPv4 ids repeat after 65,536 datagrams, and an incomplete datagram must
	// be abandoned before then, or it would be joined to the fragments of a new one.
	maxFragmentAge = 4096
)

// A reassembler joins IP fragments, in bounded memory.
type reassembler struct {
	pending   []*partial // oldest first
	spare     []*partial
	clock     int // fragments seen
	abandoned int // incomplete datagrams, which the caller has yet to report
}

type partial struct {
	from, to netip.Addr
	id       uint32
	started  int                   // the clock at its first fragment
	length   int                   // 0 until the last fragment has arrived
	arrived  [maxDatagram / 8]bool // for each block of 8 bytes
	prefix   int                   // how many blocks at the start have arrived
	body     [maxDatagram]byte
}

// add reports whether a fragment completes its datagram. If so, d becomes that datagram, and is valid until the next call.
func (r *reassembler) add(d *datagram) bool {
	r.clock++
	for len(r.pending) > 0 && r.clock-r.pending[0].started > maxFragmentAge {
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
		p.arrived[block] = true
	}
	for p.prefix < len(p.arrived) && p.arrived[p.prefix] {
		p.prefix++
	}
	if !d.more {
		p.length = end
	}
	if p.length == 0 || p.prefix*8 < p.length {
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
	p.from, p.to, p.id, p.started, p.length, p.prefix = d.from, d.to, d.id, r.clock, 0, 0
	clear(p.arrived[:])
	r.pending = append(r.pending, p)
	return len(r.pending) - 1
}

// abandon discards the oldest datagram.
func (r *reassembler) abandon() {
	r.abandoned++
	r.remove(0)
}

func (r *reassembler) remove(i int) {
	r.spare = append(r.spare, r.pending[i])
	r.pending = slices.Delete(r.pending, i, i+1)
}
