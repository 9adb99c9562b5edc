package stages

import (
	"context"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/trace"

	"github.com/penstock-go/penstock/internal/flow"
)

func traced(d *flow.Descriptor) bool { return d.TraceID != [16]byte{} }

// rootOf returns the root span of a frame's trace, which is not valid if the frame has none.
func rootOf(d *flow.Descriptor) trace.SpanContext {
	return trace.NewSpanContext(trace.SpanContextConfig{
		TraceID: d.TraceID, SpanID: d.SpanID, TraceFlags: trace.TraceFlags(d.TraceFlags), Remote: true,
	})
}

// recordSpan adds a phase that is already over to a frame's trace. Where its start was stamped on a
// host whose clock is ahead, the span is given no length, rather than a negative one.
func recordSpan(tracer trace.Tracer, d *flow.Descriptor, name string, start, end int64, stream string, path *Path) {
	attributes := []attribute.KeyValue{
		attribute.String("messaging.system", "penstock"),
		attribute.String("messaging.destination.name", stream),
		attribute.Int("messaging.message.body.size", int(d.Length)),
		attribute.String("penstock.stream", stream),
		attribute.Int64("penstock.sequence", int64(d.Sequence)),
	}
	if path != nil {
		attributes = append(attributes,
			attribute.String("penstock.link", path.Link), attribute.Bool("penstock.zero_copy", path.ZeroCopy),
			attribute.String("penstock.producer.memory", path.Producer), attribute.String("penstock.consumer.memory", path.Consumer))
	}
	_, span := tracer.Start(trace.ContextWithSpanContext(context.Background(), rootOf(d)), name,
		trace.WithTimestamp(time.Unix(0, min(start, end))), trace.WithAttributes(attributes...))
	span.End(trace.WithTimestamp(time.Unix(0, end)))
}
