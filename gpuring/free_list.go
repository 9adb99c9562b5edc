package gpuring

import "sync/atomic"

// A freeList holds the slots that are ready to be claimed, oldest first. That keeps neighbouring slots in order, so that
// their copies can be merged. Taking a slot is one atomic operation. All else needs the ring's lock.
type freeList struct {
	cursor  atomic.Uint64
	indexes []atomic.Uint64 // of 16 bits each, four to a word, as each atomic store is slow
}

// A cursor says which entries of the list are left. From its low bits up, it holds the next entry and the end, in 13 bits
// each, then the bit that says that the list is stopped, and then how often it has been filled.
type cursor uint64

const (
	entryBits = 13 // enough for MaxSlots
	entryMask = 1<<entryBits - 1
	stopped   = 1 << (2 * entryBits)
	oneFill   = stopped << 1
)

func (c cursor) next() int     { return int(c & entryMask) }
func (c cursor) left() int     { return int(c>>entryBits&entryMask) - c.next() }
func (c cursor) canTake() bool { return c.left() > 0 && c&stopped == 0 }

func (l *freeList) load() cursor { return cursor(l.cursor.Load()) }

// take returns the oldest slot's index, unless the list is empty or stopped.
func (l *freeList) take() (index int, ok bool) {
	for c := l.load(); c.canTake(); c = l.load() {
		next := uint(c.next())
		word := l.indexes[next/4].Load() // first, because the list may be filled again as soon as the cursor moves
		if l.cursor.CompareAndSwap(uint64(c), uint64(c)+1) {
			return int(uint16(word >> (next % 4 * 16))), true
		}
	}
	return 0, false
}

// fill gives an empty list the slots of a stack, which has the newest on top. So it writes the entries from the last back.
func (l *freeList) fill(slots []slot, top uint32) {
	end := uint64(4 * len(l.indexes))
	next, word := end, uint64(0)
	for top != 0 {
		s := &slots[top-1]
		top = s.next
		s.claimEnd = s.first.number.Load() + 1
		next--
		word |= uint64(s.index) << (next % 4 * 16)
		if next%4 == 0 || top == 0 {
			l.indexes[next/4].Store(word)
			word = 0
		}
	}
	l.cursor.Store(l.cursor.Load()&^(stopped-1) + oneFill + end<<entryBits + next)
}

// stop makes every later take fail.
func (l *freeList) stop() { l.cursor.Or(stopped) }
