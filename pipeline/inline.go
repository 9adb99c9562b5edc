package pipeline

// This file runs a stage's handler on the goroutine that sends it a frame, which saves waking the stage's own.
//
// Whoever runs a stage holds its inbox's running lock. The stage's goroutine gives that up only to sleep, and a sender only
// ever tries for it. Control messages, opening and closing all stay with the stage's goroutine.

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

// handleInline handles a frame on the caller's goroutine, if that needs no wait. Otherwise it returns false.
func (s *stage) handleInline(f Frame) bool {
	if !s.inbox.borrow() {
		return false
	}
	defer s.inbox.running.Unlock()
	// Workers send under their pool's lock, which would stop them all.
	if f.via.edge.sender().stage.workers > 1 || !s.envs[0].canCallNow(f) {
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
