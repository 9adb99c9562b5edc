package rdma

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"syscall"
	"time"

	"github.com/penstock-go/penstock/internal/driver/verbs"
)

// A Kind says what a [Completion] reports.
type Kind uint8

// The kinds of completion.
const (
	Written  Kind = iota + 1 // a batch from [Conn.Write] is in the peer's memory, and its sources may be reused
	Sent                     // a message from [Conn.Send] or [Conn.SendFrom] has reached the peer
	Notified                 // the peer's write with Notify, and all its earlier writes, are in local memory
	Received                 // a message from the peer has arrived
)

// A Completion reports a request that succeeded. [Conn.Wait] reports a failed request as its error.
//
// GPU work that is enqueued after a completion sees its bytes. On some GPUs, work that was enqueued earlier sees them only after
// a flush: see [ConnConfig.Flush].
type Completion struct {
	Kind Kind
	Imm  uint32 // Notified, Received: the peer's immediate, or 0 for a message from [Conn.Send]
	ID   uint64 // the id that was posted, or 0 for a receive from [Conn.Expect]
	Len  int    // Received: the message's length
	// Data is a copy of a message that a receive from [Conn.Expect] took. Wait reuses the slice's capacity, so a loop need not allocate.
	Data []byte
}

const (
	pollBatch = 64
	// spinTime is about the cost of sleeping and waking, so spinning first at most doubles that cost.
	spinTime = 30 * time.Microsecond
	// After a sleep of longSleep, the next Wait does not spin. Hundreds of cameras would take a core for nothing.
	longSleep = time.Millisecond
)

type waitState struct {
	mu    sync.Mutex
	wcs   []verbs.WC
	spin  time.Duration // how long to poll before sleeping; negative to poll forever
	quiet bool          // the last Wait slept for long
	armed bool          // a completion event has been requested, and not yet consumed
	// flushErr withheld some completions. No later one is returned, as that would leave a gap.
	flushErr error

	// The context of the last Wait stays watched, so that a loop on one context allocates nothing.
	done <-chan struct{}
	stop func() bool
}

func (w *waitState) init(config ConnConfig, emulated bool) {
	w.wcs = make([]verbs.WC, min(pollBatch, config.SendDepth+config.RecvDepth))
	// With one CPU, spinning only delays the work that it waits for. An emulated NIC needs the CPU too.
	switch {
	case min(runtime.NumCPU(), runtime.GOMAXPROCS(0)) == 1:
	case config.BusyPoll:
		w.spin = -1
	case !emulated:
		w.spin = spinTime
	}
}

func (w *waitState) unwatch() {
	if w.stop != nil {
		w.stop()
	}
	w.done, w.stop = nil, nil
}

// Wait stores completions in into, in order, and returns how many. It returns at least one, or an error. On a busy connection
// it polls for a few microseconds. It then sleeps without holding a thread. After a failure it first returns the earlier successes. If ctx ends,
// Wait returns the context's cause, and the connection remains usable.
//
// Concurrent calls of Wait are serialized, so call it from one goroutine.
func (c *Conn) Wait(ctx context.Context, into []Completion) (int, error) {
	if len(into) == 0 {
		return 0, errors.New("rdma: Wait needs room for a completion")
	}
	w := &c.wait
	w.mu.Lock()
	defer w.mu.Unlock()

	var idleSince time.Time
	spin := w.spin
	if spin > 0 && w.quiet {
		spin = 0
	}
	w.quiet = false
	for tries := 1; ; tries++ {
		if c.closed.Load() {
			return 0, ErrClosed
		}
		if w.flushErr != nil {
			return 0, w.flushErr
		}
		if n, inRegion := c.reap(into); n > 0 {
			if inRegion && c.config.Flush != nil {
				if err := c.config.Flush(); err != nil {
					w.flushErr = wrap("flush the received data", err)
					c.fail(w.flushErr)
					c.reported.Store(true)
					return 0, w.flushErr
				}
			}
			return n, nil
		}
		if err := c.usable(); err != nil {
			return 0, err
		}
		if ctx.Err() != nil {
			return 0, context.Cause(ctx)
		}

		if w.spin > 0 && tries == 1 {
			idleSince = time.Now()
		}
		if spin < 0 || spin > 0 && time.Since(idleSince) < spin {
			if tries%16 == 0 {
				runtime.Gosched() // the goroutine that will post may be queued behind this one
			}
			continue
		}

		if done := ctx.Done(); done != w.done {
			w.unwatch()
			w.done, w.stop = done, context.AfterFunc(ctx, c.cq.Wake)
		}
		// Arming reports only later completions, so the loop polls once more between arming and sleeping.
		var err error
		w.armed = !w.armed
		if w.armed {
			err = c.cq.Arm()
		} else {
			err = c.cq.Sleep()
			w.quiet = w.spin > 0 && time.Since(idleSince) > longSleep
		}
		if errors.Is(err, syscall.EIO) { // the kernel has closed the completion channel, which all the NIC's connections share
			c.domain.port.nic.fail()
		}
		if err != nil {
			c.fail(wrap("wait for a completion", err))
		}
	}
}

// reap polls once. It stores the successes in into, and records any failure. inRegion says that one of them is for data that
// has arrived in a region. The caller must hold wait.mu.
func (c *Conn) reap(into []Completion) (count int, inRegion bool) {
	wcs := c.wait.wcs[:min(len(into), len(c.wait.wcs))]
	n, err := c.cq.Poll(wcs)
	if err != nil {
		c.fail(wrap("poll for completions", err))
	}
	for i := range wcs[:n] {
		wc, out := &wcs[i], &into[count]
		number, receive := wc.ID>>1, wc.ID&receiveBit != 0
		if wc.Status != verbs.Success {
			c.fail(c.failed(wc, receive))
			continue
		}
		*out = Completion{Data: out.Data[:0]}
		if receive {
			inRegion = c.received(wc, number, out) || inRegion
		} else {
			c.send.posted.Load() // orders the read of entries after the poster's write
			entry := c.send.entries[number%uint64(len(c.send.entries))]
			out.Kind, out.ID = entry.kind, entry.id
			c.send.retired.Store(number + 1)
		}
		count++
	}
	return count, inRegion
}

// received fills in the completion of a receive, and reports whether it is for data in a region.
func (c *Conn) received(wc *verbs.WC, number uint64, out *Completion) (inRegion bool) {
	q := &c.recv
	var entry recvEntry
	if q.entries != nil {
		q.posted.Load() // as in reap
		entry = q.entries[number%uint64(len(q.entries))]
	}
	out.Kind, out.ID, out.Imm = Notified, entry.id, wc.Imm
	if wc.Opcode != verbs.WCRecvWImm {
		out.Kind, out.Len = Received, int(wc.ByteLen)
		if size := min(out.Len, c.config.MaxReceive); size > 0 && !entry.direct {
			out.Data = append(out.Data, c.cells[c.receiveCell(number):][:size]...)
		}
	}
	q.retired.Store(number + 1)
	return entry.direct || out.Kind == Notified
}

func (c *Conn) failed(wc *verbs.WC, receive bool) error {
	what, vendor := "a request", ""
	if receive {
		what = "a receive"
	}
	if wc.VendorErr != 0 {
		vendor = fmt.Sprintf(" with vendor code %#x", wc.VendorErr)
	}
	return fmt.Errorf("rdma: %s on %s failed%s: %w", what, c.domain.port.Name(), vendor, Status(wc.Status))
}
