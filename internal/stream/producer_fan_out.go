package stream

import (
	"runtime"
	"sync/atomic"
	"time"
)

// This file serves the consumers of a shared ring from one goroutine, if there are several. Lending a frame costs less than waking
// a goroutine, so with one for each connection the producer would do little but wake them and pass its lock between them. While
// frames flow fast, the goroutine also polls the mailboxes, and no consumer has to wake the producer.

const (
	// A stream is fast if it has had fanOutFrames in the last fanOutWindow.
	fanOutWindow = time.Millisecond
	fanOutFrames = 10
	// fanOutSpin is how long the goroutine of a fast stream polls before it sleeps.
	fanOutSpin = 100 * time.Microsecond
	// fanOutPolls is how often it looks for frames between two looks at the mailboxes, which need the session's lock.
	fanOutPolls = 2048
)

// fanOutSpinners counts the sessions that are polling. They may take a quarter of the cores.
var fanOutSpinners atomic.Int32

// A fanOut is the part of a producerSession that serves its borrowers.
type fanOut struct {
	wake   chan struct{} // nil until fanOutLoop has started
	hasDue atomic.Bool

	// Under the session's lock.
	borrowers int             // those whose mailboxes are open
	due       []*producerConn // those that the protocol has woken
	polling   bool            // so nobody else need look at a mailbox, or ask for a wake-up
}

// addBorrower is called with the lock held, from one of the session's workers.
func (s *producerSession) addBorrower() {
	f := &s.fanOut
	if f.borrowers++; f.borrowers > 1 && f.wake == nil {
		f.wake = make(chan struct{}, 1)
		s.workers.Go(s.fanOutLoop)
	}
}

// fansOut leaves a connection that the protocol has woken to fanOutLoop, and reports whether it could. A producer that polls
// writes a lone frame on the goroutine that offers it. The caller holds the lock.
func (s *producerSession) fansOut(c *producerConn) bool {
	f := &s.fanOut
	if !c.join.Borrows || f.borrowers < 2 || s.offering && s.config.Options.BusyPoll && !f.polling {
		return false
	}
	if f.due = append(f.due, c); len(f.due) == 1 {
		f.hasDue.Store(true)
		signal(f.wake)
	}
	return true
}

func (s *producerSession) fanOutLoop() {
	var conns []*producerConn
	var since time.Time
	var frames uint64
	for fast := false; ; {
		select {
		case <-s.fanOut.wake:
		case <-s.ctx.Done():
			return
		}
		var offered uint64
		conns, offered = s.lendDue(conns, false)
		if elapsed := time.Since(since); elapsed >= fanOutWindow {
			fast = offered-frames >= uint64(elapsed/(fanOutWindow/fanOutFrames))
			since, frames = time.Now(), offered
		}
		if fast {
			conns = s.pollBorrowers(conns)
		}
	}
}

// pollBorrowers lends frames and takes credits until the stream pauses, if there is a core to spare.
func (s *producerSession) pollBorrowers(conns []*producerConn) []*producerConn {
	defer fanOutSpinners.Add(-1)
	if int(fanOutSpinners.Add(1)) > runtime.GOMAXPROCS(0)/4 {
		return conns
	}
	for last := time.Now(); time.Since(last) < fanOutSpin; {
		runtime.Gosched() // a credit may have woken the source, which waits for this thread
		for i := 0; i < fanOutPolls && !s.fanOut.hasDue.Load(); i++ {
		}
		if conns, _ = s.lendDue(conns, true); len(conns) > 0 {
			last = time.Now()
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.fanOut.polling = false
	s.collectCredits(true)
	return conns
}

// lendDue writes to the connections that are due, and returns them in the storage of spare, with the stream's count of frames.
func (s *producerSession) lendDue(spare []*producerConn, poll bool) (conns []*producerConn, frames uint64) {
	f := &s.fanOut
	clear(spare)
	conns = spare[:0]
	s.mu.Lock()
	if poll {
		f.polling = true
		s.collectCredits(false)
	}
	for _, c := range f.due {
		if c.writing.TryLock() {
			c.take(maxBatch)
			c.take(0) // so that the protocol wakes the connection for the next frame
			conns = append(conns, c)
		} else {
			signal(c.wake)
		}
	}
	if len(f.due) > 0 {
		clear(f.due)
		f.due = f.due[:0]
		f.hasDue.Store(false)
	}
	frames = s.frames
	s.mu.Unlock()
	for _, c := range conns {
		var err error
		leave := len(c.formats) > 0 || len(c.batch) >= maxBatch // sending a format can block
		if !leave {
			err = c.write(false)
		}
		c.writing.Unlock()
		if err != nil {
			c.Broken(err)
		} else if leave {
			signal(c.wake)
		}
	}
	return conns, frames
}
