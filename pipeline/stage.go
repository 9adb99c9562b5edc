package pipeline

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"slices"
	"sync/atomic"

	"go.opentelemetry.io/otel/attribute"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/host/pace"
	"github.com/penstock-go/penstock/pipeline/tracing"
)

type edge struct {
	to    *stage
	input int32
}

// A stage is one goroutine of a running pipeline. It ends only when all its inputs have ended. A failed stage keeps
// releasing the frames that it receives, so that no stage before it waits for ever.
type stage struct {
	pipeline *Pipeline
	name     string
	node     Node
	epoch    uint64
	next     []edge
	upstream []*Node
	sources  []*Node // those of upstream that are sources

	// One of these is set.
	source    Source
	processor Processor
	sink      Sink

	ctx           context.Context // Run's
	stopping      context.Context // also ends on a drain or a failure
	inbox         inbox
	sequence      atomic.Uint64
	stream        atomic.Pointer[gpu.Stream] // the newest
	sampler       tracing.Limiter
	timer         stageTimer
	nameAttribute []attribute.KeyValue
	pacer         *pace.Pacer                // nil unless paced
	graphInfo     graphInfo                  // under the pipeline's lock
	kept          atomic.Pointer[outputRing] // the ring that its next output may reuse

	live         bool // see Node.Live
	paceByFormat bool
	warnedNoRate atomic.Bool

	ledger   *ledger                      // a source's
	lost     [len(Losses{})]atomic.Uint32 // a source's
	firstOf  []*stage                     // by input: the stage that feeds it, if this is the first stage after that one; else nil
	drops    map[string]uint64            // under the pipeline's lock
	failedOn atomic.Pointer[header]       // the frame that the handler failed on, already counted as dropped

	// The rest belongs to the stage's goroutine.
	inputs  []*port // nil until that input has a format
	early   []Frame // frames that arrived before every input had a format
	ended   []int32 // the inputs that have ended
	env     *Env    // nil while closed
	handler Handler
	context *handlerContext
	dead    error // why the stage will not open again
}

type handlerKey struct{}

// A handlerContext tells Output.Claim which frame is being handled.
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

func (s *stage) run() {
	defer s.broadcast(&control{kind: controlEnd})
	defer s.pacer.Close()
	defer s.keep(nil)
	if s.source != nil {
		env, end := newEnv(s), &End{}
		if s.report(s.stopping, guard(func() error { return s.source.Produce(s.stopping, env) })) {
			end = nil
		}
		_ = env.close(end) // it reports its own errors
		return
	}
	var batch []item
	for open := len(s.inputs); open > 0; {
		batch = s.inbox.take(batch)
		for _, it := range batch {
			switch c := it.control; {
			case c == nil:
				s.handle(it.frame)
			case c.kind == controlOpen:
				if err := s.reopen(it.frame.input, c.port); c.signal != nil {
					c.signal.answer(err)
				}
			case c.kind == controlFlush:
				s.broadcast(c)
				c.signal.answer(nil)
			case c.kind == controlFail:
				s.closeForGood(c.err)
			case c.kind == controlEnd:
				open--
				s.endInput(it.frame.input)
			}
		}
	}
	s.close(&End{})
	s.dropEarly(func(Frame) bool { return true })
	for _, p := range s.inputs {
		p.release()
	}
}

func (s *stage) emit(f Frame) {
	last := len(s.next) - 1
	for i, e := range s.next {
		copied := f
		if i < last {
			copied = f.Retain()
		}
		copied.input = e.input
		e.to.inbox.put(item{frame: copied})
	}
}

func (s *stage) broadcast(c *control) {
	if c.signal != nil {
		c.signal.awaited.Add(int32(len(s.next)))
	}
	for _, e := range s.next {
		e.to.inbox.put(item{frame: Frame{input: e.input}, control: c})
	}
}

// reopen gives an input a new format, and opens the stage if all of them now have one.
func (s *stage) reopen(input int32, p *port) error {
	s.close(&End{Reopening: true})
	s.dropEarly(func(f Frame) bool { return f.input == input })
	s.inputs[input].release()
	s.inputs[input] = p
	if s.dead != nil || slices.Contains(s.inputs, nil) {
		return s.dead
	}
	s.env = newEnv(s)
	s.context = &handlerContext{Context: s.env.background, env: s.env}
	err := guard(func() (err error) {
		if s.sink != nil {
			s.handler, err = s.sink.OpenSink(s.stopping, s.env)
		} else {
			s.handler, err = s.processor.OpenProcessor(s.stopping, s.env)
		}
		if err == nil && s.handler == nil {
			err = errors.New("it opened, but returned no handler")
		}
		return err
	})
	if err != nil {
		if !s.report(s.stopping, err) && s.stopping.Err() != nil {
			err = context.Cause(s.stopping) // so that the stage before does not take it for a failure
		}
		s.closeForGood(err)
	}
	early := s.early
	s.early = nil
	for _, f := range early {
		s.handle(f)
	}
	for _, ended := range s.ended {
		s.tellEnded(ended)
	}
	return err
}

func (s *stage) endInput(input int32) {
	s.ended = append(s.ended, input)
	s.tellEnded(input)
	if s.neverOpens() {
		s.dropEarly(func(Frame) bool { return true })
	}
}

// neverOpens reports whether an input has ended without a format. The stage must then drop the other inputs' frames.
func (s *stage) neverOpens() bool {
	return slices.ContainsFunc(s.ended, func(input int32) bool { return s.inputs[input] == nil })
}

func (s *stage) tellEnded(input int32) {
	if s.env == nil || s.ctx.Err() != nil {
		return
	}
	s.env.mu.Lock()
	f := s.env.inputEnd
	s.env.mu.Unlock()
	if f == nil {
		return
	}
	if err := guard(func() error { return f(s.env.background, int(input)) }); err != nil {
		s.report(s.ctx, err)
		s.closeForGood(err)
	}
}

func (s *stage) dropEarly(match func(Frame) bool) {
	s.early = slices.DeleteFunc(s.early, func(f Frame) bool {
		if !match(f) {
			return false
		}
		s.dropUnhandled(f, causeNotJoined)
		return true
	})
}

func (s *stage) close(end *End) {
	if env := s.env; env != nil {
		s.env = nil
		if err := env.close(end); err != nil && s.dead == nil {
			s.dead = err
		}
	}
}

// closeForGood closes the stage at once, so that it releases the frames that it has retained. It will not reopen.
func (s *stage) closeForGood(err error) {
	if s.dead == nil {
		s.dead = err
	}
	s.close(nil)
	s.keep(nil)
}

func (s *stage) handle(f Frame) {
	if s.dead == nil {
		ctx := s.ctx
		if s.env != nil {
			ctx = s.env.background
		}
		if err := ctx.Err(); err != nil {
			s.closeForGood(err)
		}
	}
	switch {
	case s.dead != nil:
		s.dropUnhandled(f, causeAbandoned)
	case s.env == nil && s.neverOpens():
		s.dropUnhandled(f, causeNotJoined)
	case s.env == nil:
		s.early = append(s.early, f)
	default:
		if err := s.call(f); err != nil {
			s.report(s.ctx, err)
			s.closeForGood(err)
		}
	}
}

// call runs the handler, and releases the frame.
func (s *stage) call(f Frame) (err error) {
	defer recoverTo(&err) // catches the second release, if the handler has released the frame itself
	defer func() {
		s.context.frame = Frame{}
		if err != nil {
			s.dropFrame(f.live(), causeAbandoned, 1)
			s.failedOn.Store(f.header)
		}
		f.Release(s.env.stream.Load())
	}()
	defer recoverTo(&err)

	if ready, stream := f.lease.Ready(), s.env.stream.Load(); stream != nil && s.sink == nil {
		err = stream.After(ready)
	} else {
		err = ready.Wait(s.ctx)
	}
	from := s.inputs[f.input]
	s.arrive(f)
	if err != nil {
		if errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) {
			return err
		}
		return &StageError{from.From, err} // name the stage whose GPU work failed, not the one that waited for it
	}
	if from.onTake != nil && s.firstOf[f.input] != nil {
		from.onTake(f)
	}
	s.context.frame = f
	if weight := s.timer.sample(); weight > 0 || f.header.trace != nil {
		return s.callTimed(f, weight)
	}
	return s.handler(s.context, f)
}

// report records err as the pipeline's failure, and returns true. It returns false if err is nil, or says only that
// the stage's context has ended.
func (s *stage) report(ctx context.Context, err error) bool {
	if err == nil {
		return false
	}
	if ctx.Err() != nil && (errors.Is(err, ctx.Err()) || errors.Is(err, context.Cause(ctx))) {
		return false
	}
	if s.stopping.Err() != nil && errors.Is(err, ErrDrain) { // a later stage gave up opening
		return false
	}
	failure, ok := err.(*StageError) //nolint:errorlint // a wrapped one is from some other pipeline
	if !ok {
		failure = &StageError{s.name, err}
	}
	s.pipeline.fail(failure)
	return true
}

func guard(f func() error) (err error) {
	defer recoverTo(&err)
	return f()
}

// A misuse is a panic whose text says all that the stage's author needs, so it is reported without a stack trace.
type misuse struct{ error }

// recoverTo turns a panic into an error, unless there is an error already.
func recoverTo(err *error) {
	r := recover()
	if r == nil || *err != nil {
		return
	}
	if m, ok := r.(misuse); ok {
		*err = m.error
		return
	}
	cause, ok := r.(error)
	if !ok {
		cause = fmt.Errorf("%v", r)
	}
	*err = fmt.Errorf("panic: %w\n\n%s", cause, debug.Stack())
}
