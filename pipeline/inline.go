package pipeline

import (
	"time"

	"github.com/penstock-go/penstock/pipeline/tracing"
)

// This file runs a stage's handler on the goroutine that sends it a frame, which saves waking the stage's own.
//
// The stage's goroutine offers the stage on loan while it sleeps, and one sender at a time borrows it. Queueing anything
// recalls the loan, so nothing is overtaken. Opening and closing, which may block, stay with the stage's goroutine.

// Inline says that the stage's handler is quick and never blocks, so that the runtime may call it on the goroutine that sends
// the frame, from within [Draft.Send] or [Output.Forward]. Calls still never overlap, and keep their order. Call it while
// the stage opens.
//
// The handler may claim one slot of each output. It must not wait for anything else, nor call NewOutput or Flush, nor take
// a lock that an earlier stage holds while it sends.
//
// A frame is queued as usual if the stage is busy, if an output has no free slot or is paced, or if the handler would have to
// wait for the GPU. Inline has no effect on a lossy stage, on one with workers, or on the stage after that.
func (e *Env) Inline() { e.inline.Store(true) }

// Inline is [Env.Inline] for a stage that does not call that itself, such as a [SinkFunc].
func (n *Node) Inline() *Node {
	if n.stage.source != nil {
		n.stage.pipeline.invalidate("%s is a source, so it has no handler to call inline: call Inline on a later stage", n.stage.name)
	}
	n.stage.inline = true
	return n
}

// mayLend reports whether senders may run the stage until its goroutine next wakes.
func (s *stage) mayLend() bool {
	if len(s.envs) != 1 || s.pool != nil || s.lossyQueue > 0 {
		return false
	}
	return s.inline || s.envs[0].inline.Load()
}

// The bits of inbox.loan. Only a loan that is offered, and has neither other bit, can be borrowed.
const (
	offered = 1 << iota
	borrowed
	recalled
)

// offerLoan is called, with the lock, as the stage's goroutine goes to sleep.
func (b *inbox) offerLoan(lend bool) {
	if lend {
		b.loan.Store(offered)
	} else if b.loan.Load() != 0 {
		b.loan.Store(0)
	}
}

// recall ends the offer, and reports whether to wake the stage's goroutine. If not, the borrower will. It is called once for
// each sleep, with the lock.
func (b *inbox) recall() bool { return b.loan.Load() == 0 || b.loan.Add(recalled)&borrowed == 0 }

func (b *inbox) onOffer() bool { return b.loan.Load() == offered }

func (b *inbox) borrow() bool { return b.onOffer() && b.loan.CompareAndSwap(offered, offered|borrowed) }

func (b *inbox) giveBack() {
	if b.loan.Add(-borrowed)&recalled != 0 {
		b.wake <- struct{}{}
	}
}

// handleInline handles a frame on the caller's goroutine, if that needs no wait. Otherwise it returns false.
func (s *stage) handleInline(f Frame) bool {
	if !s.inbox.borrow() {
		return false
	}
	defer s.inbox.giveBack()
	// Workers send under their pool's lock, which would stop them all.
	if s.load.heavy || f.via.edge.sender().stage.workers > 1 || !s.envs[0].canCallNow(f) {
		return false
	}
	s.caughtUp, s.calledInline = true, true
	if err := s.offer(f); err != nil {
		s.die(err)
		s.inbox.interrupt() // closing may block
	} else if !s.watching && s.retained() > 0 {
		s.inbox.interrupt() // see checkHeld
	}
	return true
}

// flushInline passes a flush on from an idle stage without waking it, which would have the next frame queued.
func (s *stage) flushInline(c *control) bool {
	if !s.inbox.borrow() {
		return false
	}
	defer s.inbox.giveBack()
	s.passFlush(c)
	return true
}

// canCallNow reports whether the runtime would make a call of the handler wait for nothing.
func (e *Env) canCallNow(f Frame) bool {
	outputs := e.outputList()
	if e.background.Err() != nil || len(outputs) == 0 && e.stage.sink == nil { // NewOutput waits for the later stages
		return false
	}
	for _, o := range outputs {
		if o.port.pacer != nil || !o.passthrough && !o.ring().CanClaim() {
			return false
		}
	}
	return e.lastCall.Done() && (!e.waitsOnHost() || f.lease.Ready().Done())
}

// Inline calls use the sender's core, so a busy chain of them is slower than the same stages on a core each. A stage is
// therefore called inline only while its calls are trivial, or are short and leave the sender most of its time.
const (
	trivialCall = time.Microsecond
	longCall    = 500 * time.Microsecond
	busyShare   = 0.25
)

// A load follows the calls that are timed, including the later stages that they call inline. Its means are moving ones.
type load struct {
	call, period float64 // nanoseconds: a call's length, and the time from one call to the next
	lastStart    int64
	heavy        bool
}

// add notes a call that stands for weight frames.
func (l *load) add(start int64, took time.Duration, weight uint32) {
	// One call that the system interrupts must not have many of the next ones queued.
	call := min(float64(took), 4*max(l.call, float64(trivialCall)))
	period := min(max(float64(start-l.lastStart)/float64(weight), 0), float64(longCall)/busyShare)
	l.call, l.period, l.lastStart = l.call+(call-l.call)/8, l.period+(period-l.period)/8, start
	l.heavy = l.call > max(float64(trivialCall), busyShare*l.period)
}

// emit sends a frame on. The time that later stages take inline does not count as the sender's work.
func (e *Env) emit(p *port, f Frame) {
	if !e.timedCall.Load() || !p.mayCallInline() {
		p.emit(f)
		return
	}
	e.timers.pause()
	start := tracing.Now()
	p.emit(f)
	e.lent.Add(tracing.Now() - start)
}

func (p *port) mayCallInline() bool {
	for _, e := range p.edges {
		if e.to.inbox.onOffer() || e.to.dormant() && e.to.node.port.mayCallInline() {
			return true
		}
	}
	return false
}
