package locallink

import (
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/internal/base/fifo"
	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/sock"
)

const maxArrivals = 64

type receiver struct {
	*sock.Conn
	layout   gpuring.Layout
	board    board
	busyPoll bool

	mu  sync.Mutex
	log fifo.Queue[int]
}

func (r *receiver) Start(events link.ReceiverEvents) {
	r.Conn.Start(events)
	r.Go(func() error { return r.receive(events) })
}

func (r *receiver) Grant(slots []int) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, slot := range slots {
		r.log.Push(slot)
	}
	return nil
}

func (r *receiver) receive(events link.ReceiverEvents) error {
	arrivals, bell := make([]link.Transfer, maxArrivals), make([]byte, 64)
	for received := uint64(0); r.Context().Err() == nil; {
		n := r.board.count() - received
		if n == 0 {
			if err := r.await(received, bell); err != nil {
				return err
			}
			continue
		}
		batch := arrivals[:min(n, maxArrivals)]
		if !r.spend(n, batch) {
			return fmt.Errorf("%w: it posted %d frames, more than it was granted", flow.ErrProtocol, n)
		}
		for i := range batch {
			if err := batch[i].Descriptor.Decode(r.board.descriptor(received), r.layout.SlotSize); err != nil {
				return err
			}
			received++
		}
		events.Arrived(batch)
	}
	return nil
}

// spend gives the batch the slots of the oldest grants, provided that n are open.
func (r *receiver) spend(n uint64, batch []link.Transfer) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if n > uint64(r.log.Len()) {
		return false
	}
	for i := range batch {
		batch[i].Slot = r.log.Pop()
	}
	return true
}

// await returns when there may be more than the given count of frames.
func (r *receiver) await(received uint64, bell []byte) error {
	if r.busyPoll {
		runtime.Gosched()
		return nil
	}
	// The flag goes up before the last look, and the producer reads it after posting: one of the
	// two must see the other.
	atomic.StoreUint64(r.board.sleeping, 1)
	if r.board.count() != received {
		return nil
	}
	_, err := r.Sockets[1].Read(bell)
	return err
}
