// Package pipeline runs graphs of stages that pass frames to each other in ring buffers.
//
//	p := pipeline.New("edge")
//	p.From(camera).Then(stages.ToGPU(0)).To(stages.Publish(nc, "site.cam0"))
//	err := p.Run(ctx)
//
// A stage is a [Source], a [Processor] or a [Sink], and runs on its own goroutine. A stage that makes frames owns a
// ring of slots. It claims a slot as a [Draft], fills it and sends it, and the next stages receive it as a read-only
// [Frame]. When all its slots are in use the stage waits, and that is the only backpressure.
//
// A GPU stage enqueues its work on its own CUDA stream and returns. CUDA events then order the next stage and the
// release of the slot.
package pipeline

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"sync"

	"go.opentelemetry.io/otel/trace"

	"github.com/penstock-go/penstock/pipeline/tracing"
)

// A Handler receives a stage's frames, one at a time and in order. The frame is released when the handler returns, so
// call [Frame.Retain] to keep it. An error ends the pipeline, and the frame counts as "abandoned". The context is
// valid only for this call: give other goroutines [Env.Context] instead.
type Handler func(context.Context, Frame) error

// A Source makes frames. Produce calls [Env.NewOutput], sends frames, and returns nil at the end of its data. It must
// return soon after ctx ends. If [context.Cause] is then [ErrDrain], the frames that it has sent will still be
// handled.
type Source interface {
	Produce(ctx context.Context, env *Env) error
}

// A Processor turns frames into frames. OpenProcessor is called once the formats of all its inputs are known, and
// again whenever one changes. It must call [Env.NewOutput] or [Env.Passthrough]. Its ctx is valid only for the call.
//
// If the processor has a CUDA stream (see [Env.Stream]), its handler may be called while the GPU is still writing the
// frame. Work enqueued on that stream runs after the writing has finished.
type Processor interface {
	OpenProcessor(ctx context.Context, env *Env) (Handler, error)
}

// A Sink consumes frames. It is opened like a [Processor]. Its handler is called only after all GPU work on the frame
// has finished.
type Sink interface {
	OpenSink(ctx context.Context, env *Env) (Handler, error)
}

// SourceFunc adapts a function to a [Source].
type SourceFunc func(context.Context, *Env) error

// Produce calls f.
func (f SourceFunc) Produce(ctx context.Context, env *Env) error { return f(ctx, env) }

// ProcessorFunc adapts an OpenProcessor function to a [Processor].
type ProcessorFunc func(context.Context, *Env) (Handler, error)

// OpenProcessor calls f.
func (f ProcessorFunc) OpenProcessor(ctx context.Context, env *Env) (Handler, error) {
	return f(ctx, env)
}

// SinkFunc adapts a handler that accepts any format to a [Sink].
type SinkFunc func(context.Context, Frame) error

// OpenSink returns f.
func (f SinkFunc) OpenSink(context.Context, *Env) (Handler, error) { return Handler(f), nil }

// ErrDrain is the cause with which a source's context ends when the pipeline stops gracefully.
var ErrDrain = errors.New("the pipeline is draining")

// A StageError is the failure, or the panic, that ended a pipeline.
type StageError struct {
	Stage string
	Err   error
}

// Error escapes control codes, because the text may quote a peer or a file.
func (e *StageError) Error() string { return escapeControls(e.Stage + ": " + e.Err.Error()) }

func (e *StageError) Unwrap() error { return e.Err }

// escapeControls writes unprintable characters as Go escapes. It keeps the newlines and tabs of a stack trace.
func escapeControls(text string) string {
	var escaped strings.Builder
	for _, r := range text {
		if unprintable(r) && r != '\n' && r != '\t' {
			escaped.WriteString(strings.Trim(strconv.QuoteRuneToASCII(r), "'"))
		} else {
			escaped.WriteRune(r)
		}
	}
	return escaped.String()
}

// A Pipeline is a graph of stages. Build it on one goroutine, then run it once.
type Pipeline struct {
	name      string
	logger    *slog.Logger
	tracer    trace.Tracer // nil without tracing
	traceRate float64
	stages    []*stage
	recorder  *tracing.Recorder      // nil without tracing
	observers []func() (stop func()) // Run starts them before the stages, and stops them after
	invalid   error                  // the first error in building the graph

	mu           sync.Mutex
	draining     bool
	stop         context.CancelCauseFunc // ends the context of sources and of stages that are opening; nil before Run
	failure      error
	failureAtEnd error // see Env.FailAtEnd
}

// An Option configures a pipeline.
type Option func(*Pipeline)

// WithLogger sets where stages log. The default is [slog.Default], so that no fallback is silent.
func WithLogger(l *slog.Logger) Option { return func(p *Pipeline) { p.logger = l } }

// New returns an empty pipeline.
func New(name string, with ...Option) *Pipeline {
	p := &Pipeline{name: name, logger: slog.Default(), traceRate: defaultTraceRate}
	for _, o := range with {
		o(p)
	}
	return p
}

// A Node is a stage's place in a pipeline. It may feed any number of stages, each of which sees
// every frame, with no copy.
type Node struct{ stage *stage }

// From adds a source.
func (p *Pipeline) From(source Source) *Node {
	s := p.add(source, "source")
	s.source, s.ledger = source, newLedger()
	return &s.node
}

// Join adds a processor with several inputs. [Frame.Input] says which one a frame came by.
func (p *Pipeline) Join(processor Processor, inputs ...*Node) *Node {
	s := p.add(processor, "processor", inputs...)
	s.processor = processor
	if len(inputs) == 0 {
		p.invalidate("%s joins no inputs", s.name)
	}
	return &s.node
}

// Then adds a processor after n.
func (n *Node) Then(processor Processor) *Node { return n.stage.pipeline.Join(processor, n) }

// To adds a sink after n, and returns the sink's node for [Node.Named].
func (n *Node) To(sink Sink) *Node {
	s := n.stage.pipeline.add(sink, "sink", n)
	s.sink = sink
	return &s.node
}

// Named sets the stage's name in errors and traces. The default is what its Name method returns, if
// it has one, and else the name of its type.
func (n *Node) Named(name string) *Node {
	n.stage.name = name
	return n
}

// Fail ends the pipeline as if the stage had failed with err, unless another stage has failed first. It is for a
// stage that hands its frames to code outside the pipeline. It does not wait, and may be called from any goroutine.
func (n *Node) Fail(err error) {
	n.stage.pipeline.fail(&StageError{n.Name(), err})
}

func (p *Pipeline) add(value any, role string, inputs ...*Node) *stage {
	s := &stage{pipeline: p, name: nameOf(value, role), drops: map[string]uint64{}}
	s.inputs, s.firstOf = make([]*port, len(inputs)), make([]*stage, len(inputs))
	s.node.stage = s
	s.inbox.wake = make(chan struct{}, 1)
	if value == nil {
		p.invalidate("a %s is nil", role)
	}
	for i, n := range inputs {
		switch from := n.stage; {
		case from.pipeline != p:
			p.invalidate("%s cannot feed %s: they belong to different pipelines", from.name, s.name)
		case from.sink != nil:
			p.invalidate("%s cannot feed %s: it is a sink", from.name, s.name)
		default:
			s.connect(from, int32(i))
		}
	}
	p.stages = append(p.stages, s)
	return s
}

func (s *stage) connect(from *stage, input int32) {
	if len(from.next) == 0 {
		s.firstOf[input] = from
	}
	from.next = append(from.next, edge{s, input})
	for _, n := range append(slices.Clip(from.upstream), &from.node) {
		if !slices.Contains(s.upstream, n) {
			s.upstream = append(s.upstream, n)
		}
	}
	s.sources = slices.DeleteFunc(slices.Clone(s.upstream), func(n *Node) bool { return !n.IsSource() })
}

func nameOf(value any, role string) string {
	if named, ok := value.(interface{ Name() string }); ok {
		return named.Name()
	}
	t := reflect.TypeOf(value)
	if t != nil && t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	if t == nil || t.Name() == "" || t.Kind() == reflect.Func {
		return role
	}
	return t.Name()
}

// invalidate records the first error in building the graph, for Run to return.
func (p *Pipeline) invalidate(format string, args ...any) {
	if p.invalid == nil {
		p.invalid = fmt.Errorf("pipeline %s: %s", p.name, fmt.Sprintf(format, args...))
	}
}

// start checks the graph, and gives each stage a unique name. Other goroutines may be reading the names.
func (p *Pipeline) start(stop context.CancelCauseFunc) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.stop != nil {
		return fmt.Errorf("pipeline %s: it has already been run: build another", p.name)
	}
	p.stop = stop
	if p.draining {
		stop(ErrDrain)
	}
	if len(p.stages) == 0 {
		p.invalidate("it has no source: add one with From")
	}
	var names []string
	for _, s := range p.stages {
		if s.sink == nil && len(s.next) == 0 {
			p.invalidate("nothing takes the frames of %s: add a sink with To", s.name)
		}
		for base, n := s.name, 2; slices.Contains(names, s.name); n++ {
			s.name = fmt.Sprintf("%s#%d", base, n)
		}
		names = append(names, s.name)
	}
	return p.invalid
}

// Run runs the pipeline until its sources have ended and their frames have been handled.
//
// If a stage fails, the sources stop, the other stages finish the frames that they have, and Run
// returns a [*StageError]. If ctx ends, frames in flight are abandoned, and Run returns its cause.
func (p *Pipeline) Run(ctx context.Context) error {
	stopping, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	if err := p.start(stop); err != nil {
		return err
	}
	p.startTracing()
	defer p.recorder.Flush()
	var wg sync.WaitGroup
	for _, s := range p.stages {
		s.ctx, s.stopping, s.epoch = ctx, stopping, newEpoch()
	}
	for _, start := range p.observers {
		defer start()()
	}
	for _, s := range p.stages {
		wg.Go(s.run)
	}
	wg.Wait()
	p.mu.Lock()
	defer p.mu.Unlock()
	return cmp.Or(p.failure, context.Cause(ctx), p.failureAtEnd)
}

// Drain stops the sources, and lets Run return when the frames in flight have been handled. It does
// not wait, and may be called from any goroutine, a stage's too.
func (p *Pipeline) Drain() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.drain()
}

// drain needs the lock. It may be called before Run.
func (p *Pipeline) drain() {
	p.draining = true
	if p.stop != nil {
		p.stop(ErrDrain)
	}
}

func (p *Pipeline) fail(err *StageError) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.failure == nil {
		p.failure = p.attributeFault(err)
	}
	p.drain()
}
