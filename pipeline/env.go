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

// An Env is a stage's view of its pipeline, from when it opens until it closes. A stage that is
// opened again gets a new one. Its methods are safe for concurrent use.
//
// A stage closes in this order: the OnEnd functions run, the goroutines from Go are stopped, the
// stream's work is awaited, and the deferred functions run.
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
	// Err is the failure of another stage that is ending the pipeline, if one has failed.
	Err error
}

func newEnv(s *stage) *Env {
	e := &Env{stage: s}
	s.note(func(seen *graphInfo) { seen.copies = nil })
	e.background, e.cancel = context.WithCancel(s.ctx)
	for _, p := range s.inputs {
		e.inputs = append(e.inputs, p.Input)
	}
	return e
}

// Inputs describes the stage's inputs, in the order in which they were joined. A source has none.
// Their formats are shared with other stages, and must not be changed.
func (e *Env) Inputs() []Input { return slices.Clone(e.inputs) }

// Context ends when the stage closes or fails, or the pipeline is cancelled. A drain does not end
// it, so a source can use it to wind down.
func (e *Env) Context() context.Context { return e.background }

// Node returns the stage's place in the pipeline, from which it can read its own counts and those of other stages.
// The graph cannot be changed while it runs.
func (e *Env) Node() *Node { return &e.stage.node }

// Stats returns the stage's own counts so far.
func (e *Env) Stats() Stats { return e.Node().Stats() }

// Logger returns the pipeline's logger.
func (e *Env) Logger() *slog.Logger { return e.stage.pipeline.logger }

// Err returns the failure that is ending the pipeline, or nil. It may be called after the stage has closed.
func (e *Env) Err() error { return e.stage.pipeline.err() }

// FailAtEnd lets the pipeline run on, and has [Pipeline.Run] return err if nothing else fails and its
// context does not end. Other stages do not see it. Of several such errors, the first is kept.
func (e *Env) FailAtEnd(err error) {
	p := e.stage.pipeline
	p.mu.Lock()
	defer p.mu.Unlock()
	if err != nil && p.failureAtEnd == nil {
		p.failureAtEnd = &StageError{e.stage.name, err}
	}
}

// Stream returns the stage's CUDA stream, which the first call makes on the device. From then on,
// what the stage sends is ordered after the work on the stream, and so is the release of its inputs.
// The pipeline closes it.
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

// OnEnd has f called after the stage's last frame, while it can still send: the place to flush. It
// is not called if the stage has failed or the pipeline has been cancelled.
func (e *Env) OnEnd(f func(context.Context, End) error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.onEnd = append(e.onEnd, f)
}

// OnInputEnd has f called, between frames, for each input that has ended: the place for a join to
// stop waiting for it. A stage that is opened again is told again. A second call replaces the first.
func (e *Env) OnInputEnd(f func(ctx context.Context, input int) error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.inputEnd = f
}

// Defer has f called when the stage closes, for whatever reason, a failed opening too: the place to
// free things, and to release retained frames. Like deferred calls, they run last first.
func (e *Env) Defer(f func() error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.deferred = append(e.deferred, f)
}

// Go runs f beside the stage. Its context ends when the stage closes. An error fails the stage, and
// ends the context of a handler that is running.
func (e *Env) Go(f func(context.Context) error) {
	e.goroutines.Go(func() {
		err := guard(func() error { return f(e.background) })
		if e.stage.report(e.background, err) {
			e.cancel() // the handler may be waiting for f
			e.stage.inbox.put(item{control: &control{kind: controlFail, err: err}})
		}
	})
}

// close ends this opening of the stage. With a nil end, the OnEnd functions are skipped. It returns
// the first error, which it has already reported.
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
			end.Err = s.pipeline.err()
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
