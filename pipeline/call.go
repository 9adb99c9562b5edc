package pipeline

import (
	"context"
	"errors"

	"github.com/penstock-go/penstock/pipeline/tracing"
)

type handlerKey struct{}

// A handlerContext tells Output.Claim which frame is being handled. Each Env has one, so workers never see each other's.
type handlerContext struct {
	context.Context
	env    *Env
	frame  Frame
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
	if c, ok := ctx.Value(handlerKey{}).(*handlerContext); ok && c.env == e {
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
	return !e.takesUnfinished.Load() && (e.stage.sink != nil || e.stream.Load() == nil)
}

// call runs the handler, and releases the frame.
func (e *Env) call(f Frame) (err error) {
	s := e.stage
	defer recoverTo(&err) // catches the second release, if the handler has released the frame itself
	defer func() {
		e.context.frame = Frame{}
		h, stream := f.live(), e.stream.Load()
		if err != nil {
			s.dropFrame(h, causeAbandoned, 1)
			e.failedOn.Store(h)
		}
		limit := stream != nil && (h.freshness != nil || s.maxAge > 0) && s.timer.slowOnGPU.Load()
		f.Release(stream)
		if limit {
			e.limitGPUQueue(stream)
		}
	}()
	defer recoverTo(&err)

	if e.waitsOnHost() {
		err = f.lease.Ready().Wait(s.ctx)
	} else if stream := e.stream.Load(); stream != nil {
		err = stream.After(f.lease.Ready())
	}
	if err != nil {
		if errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) {
			return err
		}
		return &StageError{f.via.edge.sender().stage.name, err} // name the stage whose GPU work failed, not the one that waited for it
	}
	e.context.frame = f
	if side := f.header.side; side != nil && len(side.items) > 0 && s.pipeline.recorder != nil {
		side.taken.Store(tracing.Now())
	}
	if weight := s.timer.sample(); weight > 0 || f.header.trace != nil {
		return e.callTimed(f, weight)
	}
	return e.handler(&e.context, f)
}
