package pipeline

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/penstock-go/penstock/internal/base/fifo"
)

// An item is either a frame or a control message. For a control message, only frame.via is set, if it came by an edge.
type item struct {
	frame   Frame
	control *control
}

type controlKind int

const (
	controlOpen  controlKind = iota // the input has a new format
	controlEnd                      // the input has ended
	controlFlush                    // pass this on, and answer
	controlCut                      // the branch that the stage heads has failed
	controlFail                     // one of the stage's goroutines has failed
)

// A control is a message that travels in order with the frames.
type control struct {
	kind    controlKind
	binding *binding
	signal  *signal // nil if nobody waits for the answer
	err     error
}

// A signal collects the answers of all the stages that were sent a control message.
type signal struct {
	awaited atomic.Int32
	err     atomic.Pointer[error]
	done    chan error
	control control
}

func newSignal() *signal { return &signal{done: make(chan error, 1)} }

// send broadcasts a message whose answers the signal collects. The sender counts as one answer, in case no stage does.
func (s *signal) send(p *port, c *control) {
	s.awaited.Add(1)
	p.broadcast(c)
	s.answer(nil)
}

func (s *signal) answer(err error) {
	if err != nil {
		first := err // a copy, so that only a failure allocates
		s.err.CompareAndSwap(nil, &first)
	}
	if s.awaited.Add(-1) > 0 {
		return
	}
	if first := s.err.Load(); first != nil {
		err = *first
	}
	s.done <- err
}

// An inbox is a stage's queue. It needs no bound, because every frame in it holds a slot of a ring. The stage takes
// all the queued items at once, so a busy stage locks once for each batch. A stage after Each instead takes one item from
// each feed's lane in turn, so that a fast feed with a deep ring cannot crowd out the others.
type inbox struct {
	oneByOne bool // the stage is lossy, so frames must stay where a sender can drop them

	mu       sync.Mutex
	items    []item
	turns    fifo.Queue[*lane] // the lanes that have items, but for the current one
	current  *lane             // the one whose turn it is
	sleeping bool
	wake     chan struct{} // of capacity 1

	timer *time.Timer // only for take

	loan atomic.Int32 // see inline.go
}

// interrupt wakes the stage's goroutine, with no item.
func (b *inbox) interrupt() {
	b.mu.Lock()
	b.wakeAndUnlock()
}

func (b *inbox) put(f Frame, c *control) {
	b.mu.Lock()
	b.pushAndUnlock(f, c)
}

func (b *inbox) pushAndUnlock(f Frame, c *control) {
	b.items = append(b.items, item{})
	added := &b.items[len(b.items)-1] // filled in place, as copying a whole item stalls the processor
	added.frame, added.control = f, c
	b.wakeAndUnlock()
}

func (b *inbox) putInLane(l *lane, f Frame, c *control) {
	b.mu.Lock()
	if l.queue.Push(item{f, c}); !l.waiting {
		l.waiting = true
		b.turns.Push(l)
	}
	b.wakeAndUnlock()
}

func (b *inbox) wakeAndUnlock() {
	wake := b.sleeping && b.recall()
	b.sleeping = false
	b.mu.Unlock()
	if wake {
		b.wake <- struct{}{}
	}
}

// putLossy queues a frame. If its edge already has limit frames queued, or holds more than its share of the ring, it
// removes the edge's oldest frame for the caller to drop. With none queued, or if the new frame needs the older ones, that
// is the new frame.
func (b *inbox) putLossy(f Frame, limit int, overShare bool) (dropped Frame, ok bool) {
	e := f.via.edge
	b.mu.Lock()
	switch {
	case !overShare && e.queued < limit:
		e.queued++
	case e.queued == 0 || f.header.dependent():
		b.mu.Unlock()
		return f, true
	default:
		i := slices.IndexFunc(b.items, func(it item) bool { return it.control == nil && it.frame.via.edge == e })
		dropped, ok = b.items[i].frame, true
		b.items = slices.Delete(b.items, i, i+1)
	}
	b.pushAndUnlock(f, nil)
	return dropped, ok
}

// putLossyFormat queues a change of format, and removes the edge's earlier ones that have no frame left. Otherwise a
// stage that is stuck would keep every ring that its input has had. The caller releases the bindings returned.
func (b *inbox) putLossyFormat(from Frame, change *control) (unused []*binding) {
	b.mu.Lock()
	used := false // a frame follows, before the next change
	for i, it := range slices.Backward(b.items) {
		switch {
		case it.frame.via == nil || it.frame.via.edge != from.via.edge:
		case it.control == nil:
			used = true
		case used:
			used = false
		default:
			unused = append(unused, it.control.binding)
			b.items = slices.Delete(b.items, i, i+1)
		}
	}
	b.pushAndUnlock(from, change)
	return unused
}

// take waits for items and returns them, and says whether it had to wait. It returns none if a timeout that is not 0
// passes first. It reuses the memory of spent, which is the caller's previous batch. With lend, senders may run the
// stage while it waits.
func (b *inbox) take(spent []item, timeout time.Duration, lend bool) (items []item, waited bool) {
	b.mu.Lock()
	if b.current != nil {
		b.endTurn()
	}
	if waited = len(b.items) == 0 && b.current == nil && b.turns.Len() == 0; waited {
		b.sleep(timeout, lend)
	}
	switch {
	case len(b.items) == 0 && (b.current != nil || b.turns.Len() > 0):
		if b.current == nil {
			b.current = b.turns.Pop()
		}
		items = append(spent[:0], b.current.queue.Pop())
	case b.oneByOne && len(b.items) > 0:
		items, b.items = append(spent[:0], b.items[0]), slices.Delete(b.items, 0, 1)
		if items[0].control == nil {
			items[0].frame.via.edge.queued--
		}
	default:
		items, b.items = b.items, spent[:0]
	}
	b.mu.Unlock()
	return items, waited
}

// endTurn sends the lane that was last taken from to the back, if it has more. It needs the lock.
func (b *inbox) endTurn() {
	l := b.current
	if l.waiting = l.queue.Len() > 0; l.waiting && l.keepsTurn {
		l.keepsTurn = false
		return
	}
	if b.current, l.keepsTurn = nil, false; l.waiting {
		b.turns.Push(l)
	}
}

// sleep releases mu until there is an item, or the timeout has passed. With lend, senders may run the stage meanwhile.
func (b *inbox) sleep(timeout time.Duration, lend bool) {
	b.sleeping = true
	b.offerLoan(lend)
	b.mu.Unlock()
	if timeout == 0 {
		<-b.wake
	} else {
		b.awaitWake(timeout)
	}
	b.mu.Lock()
}

func (b *inbox) awaitWake(timeout time.Duration) {
	if b.timer == nil {
		b.timer = time.NewTimer(timeout)
	}
	b.timer.Reset(timeout)
	defer b.timer.Stop()
	select {
	case <-b.wake:
	case <-b.timer.C:
		b.interrupt() // unless a sender has just done so
		<-b.wake
	}
}

// asleep reports whether nobody is running the stage.
func (b *inbox) asleep() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.sleeping && b.loan.Load()&borrowed == 0
}
