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
// a new format gets a new Env, and so does each worker. Its methods are safe for concurrent use.
//
// A stage closes in this order: the [Env.OnEnd] functions run, the goroutines from [Env.Go] are stopped, the work on
// its CUDA stream is awaited, and the [Env.Defer] functions run.
type Env struct {
	stage  *stage
	inputs []Input

	stream atomic.Pointer[gpu.Stream]
	timers timers

	handler     Handler
	onFeed      func(Feed) (Handler, func(), error)
	context     handlerContext
	blocked     atomic.Int64           // nanoseconds spent waiting for slots
	timedCall   atomic.Bool            // the call that is running is timed
	lent        atomic.Int64           // nanoseconds that timed calls have spent in later, inline stages
	dice        dice                   // for sampling its calls
	failedOn    atomic.Pointer[header] // the frame that the handler failed on, already counted as dropped
	lastCall    gpu.Event              // see limitGPUQueue
	worker      worker
	firstWorker *Env        // nil in the first worker itself
	opened      atomic.Bool // its ports have been checked

	takesUnfinished atomic.Bool
	outputs         atomic.Pointer[[]*Output] // replaced under mu, and never changed

	// See inline.go.
	inline   atomic.Bool
	inlineIf func(Frame) bool
	inlined  bool // the call that is running is on its sender's goroutine
	backlog  gpuBacklog

	background context.Context
	cancel     context.CancelFunc
	goroutines sync.WaitGroup

	mu       sync.Mutex
	openings []*signal // see dueOpenings
	onEnd    []func(context.Context, End) error
	deferred []func() error
	inputEnd func(context.Context, int) error
}

// End says why a stage is getting no more frames.
type End struct {
	// Reopening says that a format has changed, and that the stage will be opened again.
	Reopening bool
	// Err is the failure that is ending the pipeline, or the stage's branch, if another stage has failed.
	Err error
}

// addEnv adds the Env of a worker that is about to open.
func (s *stage) addEnv() *Env {
	e := &Env{stage: s, worker: worker{pool: s.pool}, dice: newDice()}
	if len(s.envs) > 0 {
		e.firstWorker, e.inputs = s.envs[0], s.envs[0].inputs
	} else {
		for i, edge := range s.edges {
			e.inputs = append(e.inputs, edge.describe(s.inputs[i]))
		}
		s.pipeline.mu.Lock()
		s.copies, s.streams = nil, nil
		s.pipeline.mu.Unlock()
	}
	e.background, e.cancel = context.WithCancel(s.ctx)
	e.context = handlerContext{Context: e.background, env: e}
	s.envs = append(s.envs, e)
	return e
}

// open gets the handler of a processor or a sink.
func (e *Env) open() (err error) {
	if s := e.stage; s.sink != nil {
		e.handler, err = s.sink.OpenSink(s.stopping, e)
	} else {
		e.handler, err = s.processor.OpenProcessor(s.stopping, e)
	}
	e.opened.Store(true)
	if err != nil {
		return err
	}
	if e.onFeed != nil && e.inputs[0].Set {
		if e.stage.workers > 1 {
			return errors.New("it keeps track of each feed, so it cannot have workers: leave out Node.Workers")
		}
		e.handler = func(ctx context.Context, f Frame) error { return f.via.edge.lane.handler(ctx, f) }
	}
	if e.handler == nil {
		return errors.New("it opened, but returned no handler")
	}
	e.handler = e.stage.guardWrites(e.inputs, e.handler)
	return e.checkPorts()
}

func (e *Env) outputList() []*Output {
	if list := e.outputs.Load(); list != nil {
		return *list
	}
	return nil
}

// output returns the Env's output for a port, or nil.
func (e *Env) output(p *port) *Output {
	for _, o := range e.outputList() {
		if o.port == p {
			return o
		}
	}
	return nil
}

// setOutput closes the output that the port had before, if any.
func (e *Env) setOutput(o *Output) {
	e.mu.Lock()
	old, outputs := e.output(o.port), slices.Clone(e.outputList())
	if old != nil {
		outputs[slices.Index(outputs, old)] = o
	} else {
		outputs = append(outputs, o)
	}
	e.outputs.Store(&outputs)
	e.mu.Unlock()
	if old != nil {
		old.close()
	}
}

func (e *Env) closeOutputs() {
	e.mu.Lock()
	outputs := e.outputList()
	e.outputs.Store(nil)
	e.mu.Unlock()
	for _, o := range outputs {
		o.close()
	}
}

// Inputs describes the stage's inputs, in the order in which they were joined. A source has none.
// Their formats are shared with other stages, and must not be changed.
func (e *Env) Inputs() []Input { return slices.Clone(e.inputs) }

// Context ends when the stage closes or fails, or the pipeline is cancelled. [Pipeline.Drain] does not end it, so a
// source can use it while it shuts down.
func (e *Env) Context() context.Context { return e.background }

// Node returns the stage's place in the pipeline, from which it can read its own counts and those of other stages.
// The graph cannot be changed while it runs.
func (e *Env) Node() *Node { return e.stage.node }

// Stats returns the stage's own counts so far.
func (e *Env) Stats() Stats { return e.Node().Stats() }

// Logger returns the pipeline's logger.
func (e *Env) Logger() *slog.Logger { return e.stage.pipeline.logger }

// Stream returns the stage's CUDA stream, which the first call creates on the device. From then on, sending a frame
// and releasing an input are both ordered after the work on that stream. The pipeline closes the stream.
func (e *Env) Stream(device *gpu.Device) (*gpu.Stream, error) {
	return e.streamFrom(device, device.NewStream)
}

// SharedStream is like [Env.Stream], but creates the stream with [gpu.Device.SharedStream], so that hundreds of stages
// need only a few CUDA streams. Use it for short work on frames that no other GPU stage has written.
func (e *Env) SharedStream(device *gpu.Device) (*gpu.Stream, error) {
	return e.streamFrom(device, device.SharedStream)
}

func (e *Env) streamFrom(device *gpu.Device, create func() (*gpu.Stream, error)) (*gpu.Stream, error) {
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
	s, err := create()
	if err != nil {
		return nil, err
	}
	e.stream.Store(s)
	e.stage.pipeline.mu.Lock()
	defer e.stage.pipeline.mu.Unlock()
	e.stage.streams = append(e.stage.streams, s)
	return s, nil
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
	e.stage.goroutines.Add(1)
	e.goroutines.Go(func() {
		defer e.stage.goroutines.Add(-1)
		err := guard(func() error { return f(e.background) })
		if e.stage.report(e.background, err) {
			e.cancel() // the handler may be waiting for f
			e.stage.inbox.put(Frame{}, &control{kind: controlFail, err: err})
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
		if end != nil && !s.failed.Load() && e.background.Err() == nil {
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

	if stream != nil {
		note(stream.Close())
	}
	return first
}
