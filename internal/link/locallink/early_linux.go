package locallink

import (
	"runtime"
	"sync/atomic"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/link"
)

// This file sends a GPU frame over an idle connection, with no wait for the host on the way. The copy is enqueued while a kernel
// may still be writing the frame, and the GPU orders the two. Meanwhile the consumer wakes, and polls. It posts the frame itself
// if it sees the GPU's signal. The producer posts it in any case, once CUDA says that the copy has succeeded.

// maxEagerCopy is the most that the CPU copies on the goroutine that made a frame. It takes about as long as a wake-up.
const maxEagerCopy = 64 << 10

// A connection needs a lane to copy early. It then has a CUDA stream of its own, as a shared one would make other connections
// wait for the kernel. CUDA maps all streams onto eight hardware queues, so there are few lanes.
const maxLanes = 4 // as in copy.cu

var freeLanes = make(chan int, maxLanes)

func init() {
	for lane := range maxLanes {
		freeLanes <- lane
	}
}

// An earlyCopier is the producer's state for such copies. At most one is in flight.
type earlyCopier struct {
	signaller *signaller  // nil unless the consumer's ring is on the producer's GPU
	stream    *gpu.Stream // nil if the connection has no lane
	lane      int
}

func (s *sender) prepareEarlyCopies() error {
	e := &s.early
	if !s.from.OnDevice() {
		return nil
	}
	select {
	case e.lane = <-freeLanes:
		s.Defer(func() { freeLanes <- e.lane })
	default:
		return nil
	}
	// A copy engine is better for the way over PCIe, as it leaves the multiprocessors free.
	if s.request.GPU == s.from.Device().Info().UUID {
		e.signaller = retainSignaller(s.from)
		s.Defer(func() { _ = e.signaller.release() })
	}
	stream, err := s.from.Device().NewStream()
	if err != nil {
		return err
	}
	s.Defer(func() { _ = stream.Close() }) // waits for the copy
	e.stream = stream
	if e.signaller == nil {
		return nil
	}
	atomic.StoreUint64(s.queue.lane, uint64(e.lane)+1)
	return sendFiles(s.Conn, e.signaller.readOnly)
}

// Eager implements link.EagerSender. CUDA may block in a copy from ordinary host memory.
func (s *sender) Eager(n int, unfinished bool) bool {
	switch {
	case unfinished:
		return s.early.stream != nil
	case s.copying != nil:
		return s.from != gpu.Host
	}
	return n <= maxEagerCopy
}

// canCopyEarly reports whether the transfers are one frame for an idle connection that has a lane.
func (s *sender) canCopyEarly(transfers []link.Transfer) bool {
	return len(transfers) == 1 && s.early.stream != nil && s.posted.Load() == s.written
}

func (s *sender) copyEarly(t *link.Transfer) error {
	e, q, dst := &s.early, &s.queue, s.ring.Slot(t.Slot, t.Data.Len())
	stamp := q.stamp(s.written)
	s.writeRecord(t)
	if t.Ready != (gpu.Event{}) {
		stamp.Store(unfinished)
	}
	var ticket uint64
	if e.signaller.canCopy(dst, t.Data) {
		ticket = e.signaller.tickets.Add(1)
	}
	atomic.StoreUint64(q.ticket, ticket)
	atomic.StoreUint64(q.started, s.written)
	if atomic.CompareAndSwapUint64(q.sleeping, wakeWhenStarted, 0) { // first, as waking takes longest
		s.bell.ring()
	}
	stream := e.stream
	err := stream.AfterAwaited(t.Ready)
	if err == nil && ticket != 0 {
		err = e.signaller.copy(stream, dst, t.Data, e.lane, ticket)
	} else if err == nil {
		err = stream.Copy(dst, t.Data)
	}
	if err != nil {
		return err
	}
	b := batch{upTo: s.written, ready: t.Ready}
	if t.Ready.Done() { // the frame did not hold the copy up
		stamp.CompareAndSwap(unfinished, 0)
		b.ready = gpu.Event{}
	}
	b.copied = stream.Record()
	s.copying <- b // it is empty
	return nil
}

// unfinished is a record's stamp while GPU work may be writing its frame. The end that first sees that work end replaces it with
// the time, and the consumer then moves the descriptor's times there. Any other frame's stamp is 0.
const unfinished = 1

func (q *sharedQueue) noteFinished(transfer uint64) {
	if stamp := q.stamp(transfer); stamp.Load() == unfinished {
		stamp.CompareAndSwap(unfinished, time.Now().UnixNano())
	}
}

const (
	// maxEarlyPoll is how long a consumer polls for a frame that has been started. It covers a switch of the GPU from the
	// consumer's process to the producer's, a short kernel and the copy.
	maxEarlyPoll = 400 * time.Microsecond
	// If that is not enough twice in a row, it is not woken early for the next frame, then for three, and so on up to maxEarlySkip.
	maxEarlySkip = 63
)

// receivers counts the process's running receivers.
var receivers atomic.Int32

// An earlyWait lets a sleeping consumer wake while the GPU works on its next frame, which takes about as long.
type earlyWait struct {
	signal *signal // nil if the producer posts every frame
	from   uint64  // the first transfer for which to wake early
	skip   uint64  // how many to pass over after the next poll that is in vain
}

// worthwhile reports whether to poll for the next frame once it has been started. With many streams, that would take whole cores.
func (w *earlyWait) worthwhile(received uint64) bool {
	return received >= w.from && receivers.Load() <= maxLanes && spareCores.Load() > 0
}

func (w *earlyWait) wakeWhen(received uint64) uint64 {
	if w.worthwhile(received) {
		return wakeWhenStarted
	}
	return wakeWhenPosted
}

// poll waits briefly for the next frame, if that has been started. It returns false if the caller should sleep.
func (w *earlyWait) poll(q *sharedQueue, received uint64, s *spinner) bool {
	if atomic.LoadUint64(q.started) != received+1 {
		return false
	}
	if !s.always {
		if !w.worthwhile(received) {
			return w.arrived(q, received)
		}
		spareCores.Add(-1)
		defer spareCores.Add(1)
	}
	for start := time.Now(); time.Since(start) < maxEarlyPoll; {
		for range pollsPerYield {
			if w.arrived(q, received) {
				w.skip = 0
				return true
			}
		}
		if !s.keepCore {
			runtime.Gosched()
		}
	}
	w.from, w.skip = received+1+w.skip, min(2*w.skip+1, maxEarlySkip)
	return s.always
}

// arrived reports whether the frame that has been started is in its slot. It posts the frame if only the GPU has said so.
func (w *earlyWait) arrived(q *sharedQueue, received uint64) bool {
	// A later frame's ticket does no harm, as that frame is started only after this one has been posted.
	if ticket := atomic.LoadUint64(q.ticket); w.signal != nil && ticket != 0 {
		done := w.signal.done.Load() == ticket
		if done || w.signal.begun.Load() == ticket {
			q.noteFinished(received)
		}
		if done {
			atomic.CompareAndSwapUint64(q.posted, received, received+1)
		}
	}
	return q.count() != received
}
