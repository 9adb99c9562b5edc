package stream

import (
	"slices"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/trace"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/observe/clock"
	"github.com/penstock-go/penstock/internal/stream/control"
	"github.com/penstock-go/penstock/internal/stream/status"
	"github.com/penstock-go/penstock/pipeline/tracing"
)

func traced(d *flow.Descriptor) bool { return d.TraceID != [16]byte{} }

func streamAttributes(stream string) []attribute.KeyValue {
	return []attribute.KeyValue{
		attribute.String("messaging.system", "penstock"),
		attribute.String("messaging.destination.name", stream),
		attribute.String("penstock.stream", stream),
	}
}

func operation(kind string, more ...attribute.KeyValue) []attribute.KeyValue {
	return append(slices.Clip(more), attribute.String("messaging.operation.type", kind), attribute.String("messaging.operation.name", kind))
}

func gpuOf(m gpu.Memory) string {
	if !m.OnDevice() {
		return ""
	}
	return m.Device().Info().UUID
}

// spanAttributes holds the attributes of one connection's spans.
type spanAttributes struct {
	stream, consumer, credit, transfer, hold []attribute.KeyValue
}

func newSpanAttributes(stream string, consumer control.Process, group string, policy flow.Policy) *spanAttributes {
	b := &spanAttributes{stream: streamAttributes(stream)}
	// Repeat the stream's attributes, because a frame that is published twice has the first stream's on all its spans.
	b.consumer = append(slices.Clip(b.stream), attribute.String("penstock.consumer.process", consumer.String()), attribute.String("penstock.policy", string(policy)))
	if group != "" {
		b.consumer = append(b.consumer, attribute.String("messaging.consumer.group.name", group))
	}
	b.credit, b.hold = operation("send", b.consumer...), operation("process", b.consumer...)
	return b
}

// addPath adds the link, memory modes, NICs and GPUs to the attributes of the transfer span.
func (b *spanAttributes) addPath(path link.Path, producerGPU, consumerGPU string) {
	b.transfer = append(operation("receive", b.consumer...), attribute.Bool("penstock.zero_copy", path.ZeroCopy()))
	for _, a := range [][2]string{
		{"penstock.link", path.Link},
		{"penstock.producer.memory", path.Producer}, {"penstock.producer.card", path.ProducerNIC}, {"penstock.producer.gpu", producerGPU},
		{"penstock.consumer.memory", path.Consumer}, {"penstock.consumer.card", path.ConsumerNIC}, {"penstock.consumer.gpu", consumerGPU},
	} {
		if a[1] != "" {
			b.transfer = append(b.transfer, attribute.String(a[0], control.Printable(a[1], 64)))
		}
	}
}

// continueTrace returns this process's part of a traced frame's trace. The caller must release it.
func continueTrace(r *tracing.Recorder, d *flow.Descriptor, offset int64, stream []attribute.KeyValue) *tracing.Trace {
	root := trace.SpanContextConfig{TraceID: d.TraceID, SpanID: d.SpanID, TraceFlags: trace.TraceFlags(d.TraceFlags), Remote: true}
	t := r.Continue(trace.NewSpanContext(root), offset)
	t.SetSequence(d.Sequence)
	t.SetStream(stream, int(d.Length))
	return t
}

// tracePosted adds the producer's spans for a traced frame that is going to the link.
func (c *producerConn) tracePosted(transfer *link.Transfer) {
	r, d := c.session.recorder, transfer.Descriptor
	if r == nil || c.attributes == nil {
		return
	}
	add := func(s *tracing.Step) {
		t := continueTrace(r, &d, d.Skew, c.attributes.stream)
		t.Add(s)
		t.Release()
	}
	add(&tracing.Step{Name: "credit", Start: d.Published, End: d.Posted, Kind: trace.SpanKindProducer, Attributes: c.attributes.credit})
	transfer.CopiedOut = func() {
		add(&tracing.Step{Name: "staging-out", Start: d.Posted, End: tracing.Now(), Attributes: c.attributes.consumer})
	}
}

// Dropped implements flow.Host. It ends a branch of the frame's trace at the producer.
func (s *producerSession) Dropped(d *flow.Descriptor, member uint64, cause flow.Cause) {
	r := s.recorder
	if r == nil {
		return
	}
	who := s.peers[member]
	if who == nil || who.attributes == nil || !traced(d) && !r.SampleDrop(d.Published) {
		return
	}
	var t *tracing.Trace
	if traced(d) {
		t = continueTrace(r, d, d.Skew, who.attributes.stream)
	} else {
		times := frameTimes{sequence: d.Sequence, size: d.Length, attributes: who.attributes}
		times.begin(d, clock.Skew{})
		if t = times.rebuild(r, "dropped", status.Credit); t == nil {
			return
		}
	}
	t.Drop(tracing.Now(), cause.String(), who.attributes.consumer...)
	t.Release()
}
