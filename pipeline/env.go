package pipeline

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/penstock-go/penstock/gpu"
)

// An Env is a stage's access to its pipeline, from when the stage opens until it closes. A stage that is reopened for
// a new format gets a new Env. Its methods are safe for concurrent use.
//
// A stage closes in this order: the [Env.OnEnd] functions run, the goroutines from [Env.Go] are stopped, the work on
// its CUDA stream is awaited, and the [Env.Defer] functions run.
type Env struct {
	stage  *stage
	inputs []Input
	output atomic.Pointer[Output]
	stream atomic.Pointer[gpu.Stream]
	timers timers

	background context.Context
	cancel     context.CancelFunc
	goroutines sync.WaitGroup

	mu       sync.Mutex
	onEnd    []func(context.Context, End) error
	deferred []func() error
	inputEnd func(context.Context, int) error
}

// End says why a stage is getting no more frames.
type End struct {
	// Reopening says that a format has changed, and that the stage will be opened again.
	Reopening bool
	// Err is the failure that is ending the pipeline, if another stage has failed.
	Err error
}

func newEnv(s *stage) *Env {
	e := &Env{stage: s}
	s.updateGraphInfo(func(info *graphInfo) { info.copies = nil })
	e.background, e.cancel = context.WithCancel(s.ctx)
	for _, p := range s.inputs {
		e.inputs = append(e.inputs, p.Input)
	}
	return e
}

// Inputs describes the stage's inputs, in the order in which they were joined. A source has none.
// Their formats are shared with other stages, and must not be changed.
func (e *Env) Inputs() []Input { return slices.Clone(e.inputs) }

// Context ends when the stage closes or fails, or the pipeline is cancelled. [Pipeline.Drain] does not end it, so a
// source can use it while it shuts down.
func (e *Env) Context() context.Context { return e.background }

// Node returns the stage's place in the pipeline, from which it can read its own counts and those of other stages.
// The graph cannot be changed while it runs.
func (e *Env) Node() *Node { return &e.stage.node }

// Stats returns the stage's own counts so far.
func (e *Env) Stats() Stats { return e.Node().Stats() }

// Logger returns the pipeline's logger.
func (e *Env) Logger() *slog.Logger { return e.stage.pipeline.logger }

// Err returns the failure that is ending the pipeline, or nil. It may be called after the stage has closed.
func (e *Env) Err() error {
	p := e.stage.pipeline
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.failure
}

// FailAtEnd lets the pipeline keep running, but makes [Pipeline.Run] return err in the end, unless a stage fails or
// Run's context ends. Other stages do not see the error. Only the first such error is kept.
func (e *Env) FailAtEnd(err error) {
	p := e.stage.pipeline
	p.mu.Lock()
	defer p.mu.Unlock()
	if err != nil && p.failureAtEnd == nil {
		p.failureAtEnd = &StageError{e.stage.name, err}
	}
}

// Stream returns the stage's CUDA stream, which the first call creates on the device. From then on, sending a frame
// and releasing an input are both ordered after the work on that stream. The pipeline closes the stream.
func (e *Env) Stream(device *gpu.Device) (*gpu.Stream, error) {
	if device == nil {
		return nil, errors.New("a stream needs a GPU, and host memory has none")
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if s := e.stream.Load(); s != nil {
		if s.Device() != device {
			return nil, fmt.Errorf("a stage has one stream, and this one's is on %s, not %s", s.Device(), device)
		}
		return s, nil
	}
	s, err := device.NewStream()
	e.stream.Store(s)
	e.stage.stream.Store(s)
	return s, err
}

// OnEnd registers f to be called after the stage's last frame, while the stage can still send. Use it to flush. It is
// not called if the stage has failed or the pipeline has been cancelled.
func (e *Env) OnEnd(f func(context.Context, End) error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.onEnd = append(e.onEnd, f)
}

// OnInputEnd registers f to be called, between frames, for each input that has ended, so that a join can stop waiting
// for that input. A reopened stage is told again. A second call replaces the first.
func (e *Env) OnInputEnd(f func(ctx context.Context, input int) error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.inputEnd = f
}

// Defer registers f to be called when the stage closes for any reason, even if it failed to open. Use it to free
// resources and release retained frames. Like Go's deferred calls, the functions run in reverse order.
func (e *Env) Defer(f func() error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.deferred = append(e.deferred, f)
}

// Go runs f on a new goroutine, with a context that ends when the stage closes. If f returns an error, the stage
// fails, and the context of a running handler ends.
func (e *Env) Go(f func(context.Context) error) {
	e.goroutines.Go(func() {
		err := guard(func() error { return f(e.background) })
		if e.stage.report(e.background, err) {
			e.cancel() // the handler may be waiting for f
			e.stage.inbox.put(item{control: &control{kind: controlFail, err: err}})
		}
	})
}

// close closes the stage. With a nil end, it skips the OnEnd functions. It returns the first error, which it has
// already reported to the pipeline.
func (e *Env) close(end *End) (first error) {
	s := e.stage
	note := func(err error) {
		if s.report(s.ctx, err) && first == nil {
			first = err
		}
	}
	e.mu.Lock()
	onEnd := e.onEnd
	e.mu.Unlock()
	for _, f := range onEnd {
		if end != nil && first == nil && e.background.Err() == nil {
			end.Err = e.Err()
			note(guard(func() error { return f(e.background, *end) }))
		}
	}
	e.cancel()
	e.goroutines.Wait()
	stream := e.stream.Load()
	note(stream.Record().Wait(context.Background()))
	for _, f := range slices.Backward(e.deferred) {
		note(guard(f))
	}
	e.output.Swap(nil).retire()
	if stream != nil {
		note(stream.Close())
	}
	return first
}
