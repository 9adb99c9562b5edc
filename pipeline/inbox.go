package pipeline

import (
	"sync"
	"sync/atomic"
)

// An item is either a frame or a control message. For a control message, only frame.input is set.
type item struct {
	frame   Frame
	control *control
}

type controlKind int

const (
	controlOpen  controlKind = iota // the input has a new format
	controlEnd                      // the input has ended
	controlFlush                    // pass this on, and answer
	controlFail                     // one of the stage's goroutines has failed
)

// A control is a message that travels in order with the frames.
type control struct {
	kind   controlKind
	port   *port
	signal *signal // nil if nobody waits for the answer
	err    error
}

// A signal collects the answers of all the stages that were sent a control message.
type signal struct {
	awaited atomic.Int32
	err     atomic.Pointer[error]
	done    chan error
	control control
}

func newSignal() *signal { return &signal{done: make(chan error, 1)} }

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
// all the queued items at once, so a busy stage locks once for each batch.
type inbox struct {
	mu       sync.Mutex
	items    []item
	sleeping bool
	wake     chan struct{} // of capacity 1
}

func (b *inbox) put(it item) {
	b.mu.Lock()
	b.items = append(b.items, it)
	sleeping := b.sleeping
	b.sleeping = false
	b.mu.Unlock()
	if sleeping {
		b.wake <- struct{}{}
	}
}

// take waits for items and returns them all. It reuses the memory of spent, which is the caller's previous batch.
func (b *inbox) take(spent []item) []item {
	b.mu.Lock()
	if len(b.items) == 0 {
		b.sleeping = true
		b.mu.Unlock()
		<-b.wake
		b.mu.Lock()
	}
	items := b.items
	b.items = spent[:0]
	b.mu.Unlock()
	return items
}
