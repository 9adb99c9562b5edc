package locallink

import (
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/penstock-go/penstock/internal/base/fifo"
	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/sock"
)

const maxArrivals = 64

type receiver struct {
	*sock.Conn
	ring       link.Ring
	queue      sharedQueue
	spinner    spinner
	bell       *bell
	early      earlyWait
	gathering  gathering
	mailBuffer uint64 // the mailbox's buffer that this end may write to

	mu     sync.Mutex
	grants fifo.Queue[int]
}

func (r *receiver) Start(events link.ReceiverEvents) {
	r.Conn.Start(events)
	r.Go(func() error { return r.receive(events) })
}

func (r *receiver) Grant(slots []int) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, slot := range slots {
		r.grants.Push(slot)
	}
	return nil
}

func (r *receiver) receive(events link.ReceiverEvents) error {
	receivers.Add(1)
	defer receivers.Add(-1)
	defer r.stopGathering()
	queuer, _ := events.(link.Queuer)
	arrivals, wakeups := make([]link.Transfer, maxArrivals), make([]byte, 64)
	for received := uint64(0); r.Context().Err() == nil; {
		n := r.queue.count() - received
		if n == 0 {
			if err := r.await(received, wakeups); err != nil {
				return err
			}
			continue
		}
		batch := arrivals[:min(n, maxArrivals)]
		if !r.takeGrants(n, batch) {
			return fmt.Errorf("%w: it posted %d frames, more than it was granted", flow.ErrProtocol, n)
		}
		for i := range batch {
			record := r.queue.record(received)
			if err := batch[i].DecodeRecord(record, &r.ring); err != nil {
				if i > 0 {
					events.Arrived(batch[:i]) // the frames before a protocol error are valid
				}
				return err
			}
			if at := stampOf(record).Load(); at > unfinished {
				batch[i].Descriptor.Finished(at)
			}
			received++
		}
		r.followRate(received)
		events.Arrived(batch)
		r.gathering.queued = queuer != nil && queuer.Queued()
	}
	return nil
}

// takeGrants assigns the oldest granted slots to the batch. It returns false if fewer than n grants are open.
func (r *receiver) takeGrants(n uint64, batch []link.Transfer) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if n > uint64(r.grants.Len()) {
		return false
	}
	for i := range batch {
		batch[i].Slot = r.grants.Pop()
	}
	return true
}

// await returns when the producer may have posted more frames than have been received.
func (r *receiver) await(received uint64, wakeups []byte) error {
	if r.awaitBatch(received) || r.early.poll(&r.queue, received, &r.spinner) || r.spinner.spin(r.queue.posted, received, received) {
		return nil
	}
	// Set the flag before the last check of the count. The producer reads the flag after it posts, so at least one side sees
	// the other's write, and no wake-up is lost.
	atomic.StoreUint64(r.queue.sleeping, r.early.wakeWhen(received))
	if r.queue.count() != received {
		atomic.StoreUint64(r.queue.sleeping, 0)
		return nil
	}
	_, err := r.Sockets[1].Read(wakeups)
	return err
}
