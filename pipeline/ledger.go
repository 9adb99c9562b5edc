package pipeline

import (
	"maps"
	"math"
	"sync"
	"sync/atomic"
)

// A sourceFrame identifies a frame that a source sent. The sequence number cannot, because a source may repeat one.
type sourceFrame struct {
	ledger *ledger // nil for a frame that a processor made from nothing
	index  uint64  // how many frames the source had sent before
	bytes  int64
}

// A ledger records what happens to one source's frames. A frame counts as delivered when it reaches the first stage
// after the source, and is moved to a drop cause if any stage drops it. A stage on another branch may drop it before
// it has been counted.
type ledger struct {
	source      *Node
	hasMainPath bool     // see chooseCountingEdges
	_           [64]byte // padding: every stage may read the fields above

	sent atomic.Uint64
	_    [64]byte // padding: the source writes sent, and the next stage writes the rest

	// Most frames arrive in order and have the same size, so they need only advance run: see arrive.
	run     atomic.Uint64
	runSize atomic.Int64

	mu            sync.Mutex
	frames, bytes int64           // briefly negative if a drop is counted before its frame
	next          uint64          // one more than the highest index that has arrived
	droppedEarly  map[uint64]bool // the indexes that were dropped before they arrived
	dropped       map[string]uint64
	droppedTotal  uint64
	droppedSet    indexSet
}

func newLedger(source *Node) *ledger {
	return &ledger{source: source, droppedEarly: map[uint64]bool{}, dropped: map[string]uint64{}}
}

func (l *ledger) send(bytes int) sourceFrame { return sourceFrame{l, l.sent.Add(1) - 1, int64(bytes)} }

// sentSince returns how many frames the source has sent after this one.
func (f sourceFrame) sentSince() uint64 { return f.ledger.sent.Load() - 1 - f.index }

// arrive is called once for each frame, when the first stage after the source handles or drops it.
func (l *ledger) arrive(f sourceFrame) {
	if l.run.Load() != f.index || l.runSize.Load() != f.bytes || !l.run.CompareAndSwap(f.index, f.index+1) {
		l.arriveOutOfRun(f)
	}
}

func (l *ledger) arriveOutOfRun(f sourceFrame) {
	l.lock()
	defer l.unlock()
	if f.index >= l.next {
		l.next = f.index + 1
		l.runSize.Store(f.bytes) // only as next advances, which fails any arrival that has read the old size
	}
	if len(l.droppedEarly) > 0 && l.droppedEarly[f.index] {
		delete(l.droppedEarly, f.index)
		return
	}
	l.frames++
	l.bytes += f.bytes
}

// noRun is an index that no frame has.
const noRun = math.MaxUint64

// lock ends the run, and counts its frames.
func (l *ledger) lock() {
	l.mu.Lock()
	if end := l.run.Swap(noRun); end != noRun {
		n := int64(end - l.next)
		l.next, l.frames, l.bytes = end, l.frames+n, l.bytes+n*l.runSize.Load()
	}
}

// unlock begins a run, unless a frame that has been dropped has yet to arrive.
func (l *ledger) unlock() {
	if len(l.droppedEarly) == 0 {
		l.run.Store(l.next)
	}
	l.mu.Unlock()
}

// charges reports whether a stage's drops count against this source. The ledger may be nil.
func (l *ledger) charges(by *stage) bool { return l != nil && (!by.aside || !l.hasMainPath) }

// drop charges the frame to its source, unless it has been dropped before.
func (f sourceFrame) drop(by *stage, cause string) {
	l := f.ledger
	if !l.charges(by) {
		return
	}
	l.lock()
	defer l.unlock()
	if l.droppedTotal == l.sent.Load() || !l.droppedSet.add(f.index) {
		return
	}
	l.dropped[cause]++
	l.droppedTotal++
	if f.index >= l.next {
		l.droppedEarly[f.index] = true
		return
	}
	l.frames--
	l.bytes -= f.bytes
}

// dropUnseen counts drops of frames that the stage did not identify. It assumes that they have the mean size.
func (l *ledger) dropUnseen(cause string, n uint64) {
	l.lock()
	defer l.unlock()
	if n = min(n, l.sent.Load()-l.droppedTotal); n == 0 {
		return
	}
	l.dropped[cause] += n
	l.droppedTotal += n
	if l.frames > 0 {
		l.bytes -= l.bytes / l.frames * int64(n)
	}
	l.frames -= int64(n)
}

func (l *ledger) read(into *Stats) {
	l.lock()
	defer l.unlock()
	into.DroppedLater = maps.Clone(l.dropped)
	if l.frames > 0 {
		into.Frames, into.Bytes = uint64(l.frames), uint64(max(l.bytes, 0))
	}
}

// An indexSet is a fixed-size bitmap. It forgets an index once it is given one that is at least 262,144 higher, which
// is 64 times the depth of the deepest ring.
type indexSet struct{ blocks *[4096]indexBlock }

type indexBlock struct{ number, bits uint64 }

// add reports whether the index is new.
func (s *indexSet) add(index uint64) bool {
	if s.blocks == nil {
		s.blocks = new([4096]indexBlock)
	}
	number, bit := index/64, uint64(1)<<(index%64)
	switch b := &s.blocks[number%uint64(len(s.blocks))]; {
	case b.number < number:
		*b = indexBlock{number, bit}
	case b.number == number:
		seen := b.bits&bit != 0
		b.bits |= bit
		return !seen
	}
	return true
}
