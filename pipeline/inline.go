package pipeline

import (
	"context"
	"slices"

	"github.com/penstock-go/penstock/gpu"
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
// a lock that an earlier stage holds while it sends. If it does wait for a slot or a flush, the runtime logs a warning, and
// queues all later frames.
//
// A frame is queued as usual if the stage is busy, if an output has no free slot, if the handler would have to wait for the
// GPU, or while the calls would take much of the sender's time. Inline has no effect on a stage that is lossy, is paced or has
// workers, nor on the stage after one with workers or after a live sensor: see [OutputConfig.AlwaysQueue].
func (e *Env) Inline() { e.inline.Store(true) }

// InlineIf is [Env.Inline] for a handler that blocks only for some frames. The runtime asks accepts just before an inline
// call, and queues the frame if it returns false. A frame that it accepts is handled at once, as with [Env.TakesUnfinished],
// so it should look at [Frame.Ready]. accepts must not block, and its calls never overlap the handler's.
func (e *Env) InlineIf(accepts func(Frame) bool) {
	e.inlineIf = accepts
	e.Inline()
}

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
	if len(s.envs) != 1 || s.pool != nil || s.lossyQueue > 0 || s.waitedInline.Load() || !s.inline && !s.envs[0].inline.Load() {
		return false
	}
	outputs := s.envs[0].outputList()
	if len(outputs) == 0 { // a processor's handler is going to call NewOutput, which waits for the later stages
		return s.sink != nil
	}
	return !slices.ContainsFunc(outputs, func(o *Output) bool { return o.port.pacer != nil })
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

// callInline handles a frame on the caller's goroutine, if that needs no wait. Otherwise it returns false.
func (e *edge) callInline(f Frame) bool {
	s := e.to
	if !s.inbox.borrow() {
		return false
	}
	defer s.inbox.giveBack()
	env := s.envs[0]
	if e.queues || s.load.heavy || !env.canCallNow(f) {
		return false
	}
	s.caughtUp, s.calledInline, env.inlined = true, true, true
	err := s.offer(f)
	env.inlined = false
	if err != nil {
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
	for _, o := range e.outputList() {
		if !o.passthrough && !o.ring().CanClaim() {
			return false
		}
	}
	if e.background.Err() != nil || e.stream.Load() != nil && (!e.lastCall.Done() || !e.backlog.short()) {
		return false
	}
	if e.inlineIf != nil {
		return e.accepts(f)
	}
	ready := f.lease.Ready()
	return ready == (gpu.Event{}) || !e.waitsOnHost() || ready.Done()
}

// accepts asks the function given to InlineIf. If that panics, the stage fails, and not its sender.
func (e *Env) accepts(f Frame) bool {
	defer func() {
		if r := recover(); r != nil {
			err := panicError(r)
			e.stage.report(e.stage.ctx, err)
			e.stage.die(err) // the frame is queued, which has the stage's goroutine close it
		}
	}()
	return e.inlineIf(f)
}

// checkMayWait is called before a wait. If that is within an inline call, it is too late to spare the sender, but no later call
// is inline.
func (e *Env) checkMayWait(ctx context.Context, what string) {
	if s := e.stage; e.handling(ctx) != nil && s.inbox.loan.Load()&borrowed != 0 && !s.waitedInline.Swap(true) {
		s.inbox.interrupt() // its goroutine does not offer it again
		e.Logger().Warn("an inline stage has waited for "+what+", which holds up its sender, so it runs on its own goroutine from now on: "+
			"leave out Inline", "stage", s.name)
	}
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
