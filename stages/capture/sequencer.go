package capture

import (
	"hash/crc32"
	"math"
	"slices"
	"time"

	"golang.org/x/time/rate"
)

const (
	history        = 1 << 14                       // how many packets' checksums are kept, to detect duplicates
	settleTime     = int64(100 * time.Millisecond) // how long to wait for more evidence before acting on buffered packets
	silenceTimeout = int64(time.Second)            // after this much silence, no packet is assumed to be a delayed one
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func checksum(data []byte) uint32 { return crc32.Checksum(data[:min(len(data), 64)], castagnoli) | 1 }

// A sequencer gives each data packet its number and position, and detects duplicates, strays, outages and restarts.
//
// A series is a stretch of packets from one sender with one continuous numbering. A packet that does not fit the
// current series becomes pending. If the series goes on, the pending packets were strays, and are discarded. If they
// form a series of their own, the sequencer follows them. This is like the probation of a new source in RFC 3550.
type sequencer struct {
	*run
	deferrer   *vita // buffers the packets after a jump in their timestamps; nil for other protocols
	restartLog rate.Sometimes

	// The current series.
	active      bool       // false before the first series, and between two
	newest      dataPacket // the packet with the highest seq, without its payload
	firstSeq    int64      // the lowest seq expected
	lowestSeq   int64      // the lowest seq accepted
	accepted    int64
	lastArrival int64           // of an accepted packet
	checksums   [history]uint32 // by seq; 0 for a packet that has not arrived

	// Pending packets and those in the retry stack own their payloads, which come from buffers.
	pending      []dataPacket
	pendingBytes int
	streak       int  // how many of the last pending packets are neighbours
	replaying    bool // the streak consists of exact duplicates of the current series
	twoSenders   bool // a second sender has been seen while the first was sending
	retry        []dataPacket
	retrying     dataPacket // the top of the stack while it is classified; a local variable would be allocated
	buffers      [][]byte
}

// add handles a packet from the input.
func (s *sequencer) add(p *dataPacket) {
	s.classify(p)
	s.retryAll()
}

// requeue makes retryAll classify the packets again, in their order and before any that were requeued earlier.
func (s *sequencer) requeue(packets ...dataPacket) {
	for _, p := range slices.Backward(packets) {
		s.retry = append(s.retry, p)
	}
}

func (s *sequencer) retryAll() {
	for n := len(s.retry); n > 0; n = len(s.retry) {
		s.retrying, s.retry = s.retry[n-1], s.retry[:n-1]
		s.classify(&s.retrying)
		s.recycle(s.retrying.payload)
	}
}

// clone returns a copy of p that owns its payload.
func (s *sequencer) clone(p *dataPacket) dataPacket {
	var buffer []byte
	if n := len(s.buffers); n > 0 {
		buffer, s.buffers = s.buffers[n-1][:0], s.buffers[:n-1]
	}
	c := *p
	c.payload = append(buffer, p.payload...)
	return c
}

// recycle keeps a clone's payload for reuse, up to the number that the start of a series needs.
func (s *sequencer) recycle(buffer []byte) {
	if len(s.buffers) <= s.pendingLimit() {
		s.buffers = append(s.buffers, buffer)
	}
}

// classify accepts a packet, discards it, or makes it pending.
func (s *sequencer) classify(p *dataPacket) {
	switch {
	case s.frames.done():
		s.outcomes[stopped]++
		return
	case !s.active:
		s.addPending(p, outOfRange, false)
		return
	case s.deferrer != nil && s.deferrer.tryDefer(p):
		return
	case p.sender != s.newest.sender:
		s.addPending(p, foreign, false)
		return
	}
	window := int64(s.window)
	ahead, bytes, ok := s.protocol.distance(&s.newest, p)
	p.seq, p.pos = s.newest.seq+ahead, s.newest.pos+bytes
	continuesPending := false
	if len(s.pending) > 0 {
		gap, near := s.neighbours(&s.pending[len(s.pending)-1], p)
		continuesPending = near && (gap == 1 || !s.replaying)
	}
	seen := s.checksums[p.seq&(history-1)]
	switch {
	case continuesPending && s.pendingIsSeries(): // a new series may reach numbers that would also fit the old one
		s.addPending(p, outOfRange, s.replaying)
	case !ok || ahead > window:
		s.addPending(p, outOfRange, false)
	case ahead <= -history || p.seq < s.firstSeq-window:
		s.addPending(p, late, false)
	case p.seq < s.firstSeq:
		s.outcomes[late]++
	case ahead > 0 || seen == 0:
		if ahead > 0 && len(s.pending) > 0 {
			s.discardPending()
		}
		s.accept(p)
	case seen != p.checksum || p.arrived-s.lastArrival >= silenceTimeout: // the sensor may have restarted
		s.addPending(p, repeated, false)
	case p.seq == s.lowestSeq || continuesPending && s.replaying: // it may be sending the same recording again
		s.addPending(p, repeated, true)
	default:
		s.outcomes[repeated]++
	}
}

// accept places a packet that has its seq and pos, and is not a duplicate. Skipped numbers count as lost until they arrive.
func (s *sequencer) accept(p *dataPacket) {
	if ahead := p.seq - s.newest.seq; ahead > 0 {
		for i := range min(ahead-1, history) {
			s.checksums[(p.seq-1-i)&(history-1)] = 0
		}
		s.Lost += uint64(ahead)
		s.newest = *p
		s.newest.payload = nil
	}
	s.Lost--
	s.accepted++
	s.checksums[p.seq&(history-1)], s.lastArrival, s.lowestSeq = p.checksum, p.arrived, min(s.lowestSeq, p.seq)
	s.outcomes[s.protocol.place(p)]++
	s.frames.closeReady()
}

// acceptFirst accepts the first of some cloned packets, and requeues the rest.
func (s *sequencer) acceptFirst(packets []dataPacket) {
	s.accept(&packets[0])
	s.recycle(packets[0].payload)
	s.requeue(packets[1:]...)
}

func (s *sequencer) endSeries() {
	s.frames.flush()
	s.active = false
}

func (s *sequencer) expireDeferred(deadline int64) {
	for s.deferrer != nil && s.deferrer.expire(deadline) {
		s.retryAll()
	}
}

// idle applies the timeouts while a live input has no packets.
func (s *sequencer) idle(now int64) {
	s.expireDeferred(now - silenceTimeout)
	for len(s.pending) > 0 && (s.pendingIsDue(now) || !s.active && now-s.pending[0].arrived >= silenceTimeout) {
		s.resolvePending()
		s.retryAll()
	}
	switch silence := now - s.lastArrival; {
	case !s.active:
	case silence >= int64(s.frameTimeout):
		s.newest.pos += s.frames.flush() // the next packet starts a new frame
	case silence >= settleTime:
		s.frames.closeAfterPause()
	}
}

// finish places or discards every buffered packet, and ends the series.
func (s *sequencer) finish() {
	s.expireDeferred(math.MaxInt64)
	for len(s.pending) > 0 {
		if !s.frames.done() && (!s.active || s.pendingIsSeries() && !s.sendersCompete()) {
			s.resolvePending()
		} else {
			s.discardPending()
		}
		s.retryAll()
		s.expireDeferred(math.MaxInt64)
	}
	s.endSeries()
}
