package pipeline

import (
	"context"
	"math"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"
	"go.opentelemetry.io/otel/trace/noop"
)

const defaultTraceRate = 250

// WithTracerProvider turns tracing on. A traced frame is one trace, across processes too, and a
// handler finds its stage's span in its context.
func WithTracerProvider(provider trace.TracerProvider) Option {
	return func(p *Pipeline) { p.tracer = provider.Tracer("github.com/penstock-go/penstock") }
}

// WithTraceRate sets how many frames a second, from each source, are offered to the provider's
// sampler. The default is 250. The other frames cost nothing. [math.Inf] offers them all.
func WithTraceRate(perSecond float64) Option { return func(p *Pipeline) { p.traceRate = perSecond } }

// Tracer returns the pipeline's tracer, and whether tracing is on. If it is not, the tracer does nothing.
func (e *Env) Tracer() (tracer trace.Tracer, on bool) {
	if t := e.stage.pipeline.tracer; t != nil {
		return t, true
	}
	return noop.Tracer{}, false
}

// A frameTrace is shared by a traced frame and those made from it. Its span ends when the last of
// them is released. Untraced frames have a nil one.
type frameTrace struct {
	root trace.SpanContext
	span trace.Span // "frame" where the trace began, and "hold" where it continues
	refs atomic.Int32
}

func newFrameTrace(root trace.SpanContext, span trace.Span) *frameTrace {
	t := &frameTrace{root: root, span: span}
	t.refs.Store(1)
	return t
}

func (t *frameTrace) retain() {
	if t != nil {
		t.refs.Add(1)
	}
}

func (t *frameTrace) release() {
	if t != nil && t.refs.Add(-1) == 0 && t.span != nil {
		t.span.End()
	}
}

// hold starts this process's share of a trace that began elsewhere. Only one stage calls it.
func (t *frameTrace) hold(tracer trace.Tracer) {
	if t != nil && t.span == nil && tracer != nil {
		_, t.span = tracer.Start(trace.ContextWithSpanContext(context.Background(), t.root), "hold")
	}
}

// A sampler admits frames at a steady rate, after a burst of up to one second's worth.
type sampler struct{ due atomic.Int64 }

func (s *sampler) admit(now int64, rate float64) bool {
	if math.IsInf(rate, 1) {
		return true
	}
	due := s.due.Load()
	if due > now || !(rate > 0) {
		return false
	}
	return s.due.CompareAndSwap(due, max(due, now-int64(time.Second))+int64(min(float64(time.Second)/rate, 1e18)))
}

// beginTrace decides whether a new frame is traced, and if so starts its root span.
func (s *stage) beginTrace(h *header) *frameTrace {
	p := s.pipeline
	if !s.sampler.admit(h.claimed, p.traceRate) {
		return nil
	}
	start := trace.WithTimestamp(time.Unix(0, h.claimed))
	ctx, root := p.tracer.Start(context.Background(), "frame", start, trace.WithAttributes(
		attribute.String("penstock.pipeline", p.name),
		attribute.Int64("penstock.sequence", int64(h.sequence))))
	if !root.SpanContext().IsSampled() {
		root.End()
		return nil
	}
	_, capture := p.tracer.Start(ctx, "capture", start, trace.WithAttributes(attribute.String("penstock.stage", s.name)))
	capture.End()
	return newFrameTrace(root.SpanContext(), root)
}

func (s *stage) callTraced(f Frame) error {
	tracer, _ := s.env.Tracer()
	ctx, span := tracer.Start(trace.ContextWithSpanContext(s.context, f.header.trace.root), s.name)
	defer span.End()
	err := s.handler(ctx, f)
	if err != nil {
		span.SetStatus(codes.Error, err.Error())
	}
	return err
}
