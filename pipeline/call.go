package pipeline

import (
	"cmp"
	"context"
	"errors"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/pipeline/tracing"
)

type handlerKey struct{}

// A handlerContext tells Output.Claim which frame is being handled. Each Env has one, so workers never see each other's.
type handlerContext struct {
	context.Context
	env    *Env
	frame  Frame   // its header is nil between calls
	timing *timing // while a call is timed on a GPU
}

func (c *handlerContext) Value(key any) any {
	if _, ok := key.(handlerKey); ok {
		return c
	}
	return c.Context.Value(key)
}

// handling returns the state of the call that ctx belongs to, or nil if it is not from this Env's handler.
func (e *Env) handling(ctx context.Context) *handlerContext {
	c, ok := ctx.(*handlerContext)
	if !ok {
		c, ok = ctx.Value(handlerKey{}).(*handlerContext)
	}
	if ok && c.env == e {
		return c
	}
	return nil
}

// TakesUnfinished has the handler called for each frame at once, although GPU work may still be writing it. The stage must
// order its use of the data after [Frame.Ready], and report that work's failure. Work on the stage's own [Env.Stream] is
// ordered already, and so is a frame that it forwards. Call it while the stage opens.
func (e *Env) TakesUnfinished() { e.takesUnfinished.Store(true) }

// waitsOnHost reports whether a frame's GPU work must finish before the handler is called.
func (e *Env) waitsOnHost() bool {
	return !e.takesUnfinished.Load() && (e.stage.sink != nil || e.stream.Load() == nil) && (!e.inlined || e.inlineIf == nil)
}

var errGoexit = errors.New("the handler ended its goroutine with runtime.Goexit: return an error instead")

// call runs the handler, and releases the frame. It reports the error that it returns.
func (e *Env) call(f Frame) (err error) {
	finished := false
	defer func() {
		if !finished {
			err = cmp.Or(err, panicError(recover()), errGoexit)
			_ = guard(func() error { e.finish(f, err); return nil }) // it fails if the handler has released the frame itself
			e.stage.report(e.stage.ctx, err)
		}
	}()
	e.context.frame = f
	h, weight := f.header, e.stage.timer.sample(e.dice.roll())
	if weight > 0 || h.trace != nil || h.side != nil || f.lease.Ready() != (gpu.Event{}) {
		err = e.handle(f, weight)
	} else { // as most are
		err = e.handler(&e.context, f)
	}
	e.context.frame.header = nil
	if err != nil || e.stream.Load() != nil {
		e.finish(f, err)
		e.stage.report(e.stage.ctx, err)
	} else {
		f.Release(nil)
	}
	finished = true
	return err
}

// handle calls the handler for a frame that it may have to wait for, time or trace.
func (e *Env) handle(f Frame, weight uint32) error {
	if ready := f.lease.Ready(); ready != (gpu.Event{}) {
		if err := e.follow(ready); errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) {
			return err
		} else if err != nil {
			return &StageError{f.via.edge.sender().stage.name, err} // name the stage whose GPU work failed, not the one that waited for it
		}
	}
	if side := f.header.side; side != nil && len(side.items) > 0 && e.stage.pipeline.recorder != nil {
		side.taken.Store(tracing.Now())
	}
	if weight > 0 || f.header.trace != nil {
		return e.callTimed(f, weight)
	}
	return e.handler(&e.context, f)
}

// follow orders the call after the GPU work that writes its frame.
func (e *Env) follow(ready gpu.Event) error {
	if e.waitsOnHost() {
		return ready.Wait(e.stage.ctx)
	} else if stream := e.stream.Load(); stream != nil {
		return stream.After(ready)
	}
	return nil
}

// finish releases the frame of a call that has returned err.
func (e *Env) finish(f Frame, err error) {
	e.context.frame.header = nil
	s, h, stream := e.stage, f.live(), e.stream.Load()
	if err != nil {
		s.dropFrame(h, causeAbandoned, 1)
		e.failedOn.Store(h)
	}
	limit := stream != nil && (h.freshness != nil || s.maxAge > 0) && s.timer.slowOnGPU.Load()
	f.Release(stream)
	e.backlog.add(stream)
	if limit {
		e.limitGPUQueue(stream)
	}
}
