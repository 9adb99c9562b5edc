package tracing

import (
	"context"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"
	"go.opentelemetry.io/otel/trace/noop"
)

// Context returns a context that holds the step's span. The span starts early only if somebody uses it.
func (s *Step) Context(parent context.Context) context.Context {
	return trace.ContextWithSpan(parent, lazySpan{step: s})
}

// A lazySpan starts its step's span on first use. End does nothing, because the recorder ends the span.
type lazySpan struct {
	noop.Span
	step *Step
}

func (l lazySpan) span() trace.Span {
	l.step.trace.mu.Lock()
	defer l.step.trace.mu.Unlock()
	return l.step.start(nil)
}

func (l lazySpan) SpanContext() trace.SpanContext                { return l.span().SpanContext() }
func (l lazySpan) IsRecording() bool                             { return l.span().IsRecording() }
func (l lazySpan) TracerProvider() trace.TracerProvider          { return l.span().TracerProvider() }
func (l lazySpan) SetName(name string)                           { l.span().SetName(name) }
func (l lazySpan) SetStatus(code codes.Code, text string)        { l.span().SetStatus(code, text) }
func (l lazySpan) SetAttributes(a ...attribute.KeyValue)         { l.span().SetAttributes(a...) }
func (l lazySpan) AddLink(link trace.Link)                       { l.span().AddLink(link) }
func (l lazySpan) AddEvent(name string, o ...trace.EventOption)  { l.span().AddEvent(name, o...) }
func (l lazySpan) RecordError(err error, o ...trace.EventOption) { l.span().RecordError(err, o...) }
