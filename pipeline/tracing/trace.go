package tracing

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"
)

// A Trace gathers the times of one traced frame, and of those made from it, in one process. Its
// spans are built after the last Release. It is safe for concurrent use.
type Trace struct {
	recorder *Recorder
	parent   trace.SpanContext
	root     trace.Span // "frame", where the trace began
	offset   int64
	refs     atomic.Int32

	mu       sync.Mutex
	numbered bool
	sequence uint64
	stream   []attribute.KeyValue
	size     int
	own      []attribute.KeyValue // the root's
	steps    []*Step
	inline   [6]*Step
	links    []link
	queued   *Step // while the frame waits for its first stage
	hold     *Step
	latest   int64 // when the root ends
}

// A Step is a span to be.
type Step struct {
	Name       string
	Start, End int64
	Kind       trace.SpanKind
	// Attributes may be shared with other steps. If they begin like the trace's stream's, they replace those.
	Attributes []attribute.KeyValue
	Own        attribute.KeyValue // one more, if it has a key
	Failure    string
	// Parent is nil for a step under the trace's root.
	Parent *Step

	trace *Trace
	span  trace.Span
}

type link struct {
	stage string
	to    trace.SpanContext
}

// maxSteps bounds a trace in which a stage makes very many frames of one.
const maxSteps = 1000

// Retain adds a holder to a trace, which may be nil.
func (t *Trace) Retain() {
	if t != nil {
		t.refs.Add(1)
	}
}

// Release takes one away.
func (t *Trace) Release() {
	if t != nil {
		t.ReleaseAt(0)
	}
}

// ReleaseAt is Release for a frame that was let go at the given time, or with 0, now.
func (t *Trace) ReleaseAt(end int64) {
	if t.refs.Add(-1) > 0 || t.recorder == nil {
		return
	}
	if end == 0 {
		end = Now()
	}
	t.mu.Lock()
	if t.latest = max(t.latest, end); t.hold != nil {
		t.hold.End = end
	}
	t.mu.Unlock()
	t.recorder.submit(t)
}

// Number gives every span the frame's sequence number.
func (t *Trace) Number(sequence uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.numbered, t.sequence = true, sequence
}

// OnStream gives every span the attributes of the first stream that the frame is on, and its size there.
func (t *Trace) OnStream(stream []attribute.KeyValue, size int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.stream == nil {
		t.stream, t.size = stream, size
	}
}

// Annotate adds attributes to the root, if that is in this process.
func (t *Trace) Annotate(attributes ...attribute.KeyValue) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.own = append(t.own, attributes...)
}

// Add adds a step, which is the trace's from then on.
func (t *Trace) Add(s *Step) *Step {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.add(s)
}

func (t *Trace) add(s *Step) *Step {
	if s.trace = t; len(t.steps) < maxSteps {
		t.steps = append(t.steps, s)
	} else if t.recorder != nil {
		t.recorder.lost.Add(1)
	}
	return s
}

// Queue says that the frame came from another process at the given time, and waits for a stage.
// The attributes are for "queue" and "hold".
func (t *Trace) Queue(since int64, queue, hold []attribute.KeyValue) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.queued = t.add(&Step{Name: "queue", Start: since, End: since, Attributes: queue})
	t.hold = &Step{Name: "hold", Kind: trace.SpanKindConsumer, Attributes: hold}
}

// Take ends "queue" and starts "hold", if the frame is waiting.
func (t *Trace) Take(now int64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.take(now)
}

func (t *Trace) take(now int64) {
	if t.queued != nil {
		t.queued.End, t.hold.Start, t.queued = now, now, nil
		t.add(t.hold)
	}
}

// Work adds the step of a stage that starts on the frame now. It lies under "hold", if there is one.
func (t *Trace) Work(stage string, now int64) *Step {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.take(now)
	return t.add(&Step{Name: stage, Start: now, End: now, Parent: t.hold})
}

// Finish gives a step from Work its times.
func (s *Step) Finish(start, end int64, failure error, attributes ...attribute.KeyValue) {
	s.trace.mu.Lock()
	defer s.trace.mu.Unlock()
	if s.Start, s.End, s.Attributes = start, end, attributes; failure != nil {
		s.Failure = failure.Error()
	}
}

// Link makes a stage's span point to another trace.
func (t *Trace) Link(stage string, to trace.SpanContext) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.links) < maxSteps {
		t.links = append(t.links, link{stage, to})
	}
}

// Intended reports whether a cause of drops is one that was asked for, and so no failure.
func Intended(cause string) bool {
	return cause == "filtered" || cause == "superseded" || cause == "no_consumer" || cause == "unmatched"
}

// Drop ends the frame's way, or one branch of it, with a span that gives the cause.
func (t *Trace) Drop(now int64, cause string, attributes ...attribute.KeyValue) {
	s := &Step{Name: "drop", Start: now, End: now, Attributes: append(slices.Clip(attributes), attribute.String("penstock.drop.cause", cause))}
	if !Intended(cause) {
		s.Failure = cause
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.queued != nil { // no stage ever took it
		t.queued.End, t.queued, t.hold = now, nil, nil
	}
	s.Parent = t.hold
	t.add(s)
}

// Context returns the span under which this process's work on the frame lies.
func (t *Trace) Context() trace.SpanContext {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.hold != nil && t.queued == nil {
		return t.hold.start(nil).SpanContext()
	}
	return t.parent
}

func (s *Step) start(attributes []attribute.KeyValue) trace.Span {
	if s.span != nil {
		s.span.SetAttributes(attributes...)
		return s.span
	}
	t, parent := s.trace, s.trace.parent
	if s.Parent != nil {
		parent = s.Parent.start(nil).SpanContext()
	}
	ctx := trace.ContextWithSpanContext(context.Background(), parent)
	if t.recorder == nil {
		return trace.SpanFromContext(ctx)
	}
	_, s.span = t.recorder.tracer.Start(ctx, s.Name, trace.WithTimestamp(t.time(s.Start)), trace.WithSpanKind(s.Kind), trace.WithAttributes(attributes...))
	return s.span
}

func (t *Trace) time(at int64) time.Time { return time.Unix(0, at+t.offset) }

func (t *Trace) spans() uint64 {
	if t.root != nil {
		return uint64(len(t.steps)) + 1
	}
	return uint64(len(t.steps))
}

// build is called with the recorder's building lock held.
func (t *Trace) build() {
	t.mu.Lock()
	defer t.mu.Unlock()
	r := t.recorder
	common := r.scratch[:0]
	if t.numbered {
		common = append(common, attribute.Int64("penstock.sequence", int64(t.sequence)))
	}
	if t.stream != nil {
		common = append(common, attribute.Int("messaging.message.body.size", t.size))
	}
	for _, s := range t.steps {
		all := append(common, s.Attributes...)
		if len(t.stream) > 0 && (len(s.Attributes) == 0 || s.Attributes[0].Key != t.stream[0].Key) {
			all = append(all, t.stream...)
		}
		if s.Own.Key != "" {
			all = append(all, s.Own)
		}
		span := s.start(all)
		t.links = slices.DeleteFunc(t.links, func(l link) bool {
			if l.stage == s.Name {
				span.AddLink(trace.Link{SpanContext: l.to})
			}
			return l.stage == s.Name
		})
		if s.Failure != "" {
			span.SetStatus(codes.Error, s.Failure)
		}
		span.End(trace.WithTimestamp(t.time(max(s.End, s.Start))))
	}
	if t.root != nil {
		t.root.SetAttributes(append(append(append(common, t.stream...), r.pipeline), t.own...)...)
		t.root.End(trace.WithTimestamp(t.time(t.latest)))
	}
}
