package pipeline

import (
	"context"
	"slices"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/trace"

	"github.com/penstock-go/penstock/pipeline/tracing"
)

const defaultTraceRate = 250

// WithTracerProvider turns tracing on. A traced frame is one trace, across processes too, and a
// handler finds its stage's span in its context. The spans are made after the frame's release, on
// another goroutine; when Run returns, the provider has those of every frame released so far.
func WithTracerProvider(provider trace.TracerProvider) Option {
	return func(o *options) { o.tracer = provider.Tracer("github.com/penstock-go/penstock") }
}

// WithTraceRate sets how many frames a second, from each source, are offered to the provider's
// sampler. The default is 250, and a few of the other frames follow if they are dropped or slow.
// [math.Inf] offers them all.
func WithTraceRate(perSecond float64) Option { return func(o *options) { o.traceRate = perSecond } }

// Link says that the draft is made from a frame other than the one that it inherits from. If the draft's
// frame is dropped, so is that one. If both are traced, the stage's span in the draft's trace points to
// the other. Call it after Inherit.
func (d Draft) Link(from Frame) {
	h, other := d.header(), from.live()
	if other.source != h.source {
		h.linked = append(h.linked, other.source)
	}
	if other.source != h.source || !slices.Equal(h.linked, other.linked) {
		h.linked = append(h.linked, other.linked...)
	}
	if h.trace != nil && other.trace != nil && h.trace != other.trace {
		h.trace.Link(d.output.env.stage.name, other.trace.Context())
	}
}

// startTracing prepares the stages to be timed and traced.
func (p *Pipeline) startTracing() {
	if p.tracer != nil {
		p.recorder = tracing.NewRecorder(p.tracer, p.name, p.traceRate)
	}
	for _, s := range p.stages {
		s.nameAttribute = []attribute.KeyValue{attribute.String("penstock.stage", s.name)}
		s.timer.rate = defaultTraceRate
		if s.source != nil && p.recorder != nil && 2*p.traceRate > defaultTraceRate {
			s.timer.rate = 2 * p.traceRate // so that most traced frames are timed too, and show the source's work
		}
	}
}

// claim waits for a slot. The wait is not the stage's own time.
func (o *Output) claim(ctx context.Context) (Draft, error) {
	if claim, ok := o.ring.TryClaim(); ok {
		return o.draft(o.ring, claim), nil
	}
	if o.neverWaits {
		return o.claimScratch(ctx)
	}
	start, timer := time.Now(), &o.env.stage.timer
	timer.waiting.Add(1)
	claim, err := o.ring.Claim(ctx)
	timer.waiting.Add(-1)
	timer.blocked.Add(int64(time.Since(start)))
	if hc, ok := ctx.Value(handlerKey{}).(*handlerContext); ok && hc.env == o.env && hc.timing != nil {
		hc.timing.restart()
	}
	if err != nil {
		return Draft{}, err
	}
	return o.draft(o.ring, claim), nil
}

// noteClaim stamps the drafts that a source is timed by.
func (s *stage) noteClaim(h *header) {
	h.ingested, h.origin, h.trace, h.weight = 0, Origin{}, nil, 0
	if s.source == nil {
		return
	}
	if h.weight = uint8(s.timer.sample()); h.weight > 0 {
		h.claimed = tracing.Now()
		s.timer.adapt(h.claimed)
	}
}

// noteSend stamps a frame that was made from no other, and decides whether it is traced.
func (s *stage) noteSend(h *header, hostTimed bool) {
	now := tracing.Now()
	h.stamp(now, hostTimed)
	asOf := now
	if h.weight > 0 {
		s.timer.add(time.Duration(now-h.claimed), uint32(h.weight), false)
	} else if h.claimed = now; s.source != nil {
		asOf -= int64(20 * time.Millisecond) // so it gets a trace only if the timed frames leave some over
	}
	if h.set&hasTrace != 0 || !s.pipeline.recorder.Sample(&s.sampler, asOf) {
		return
	}
	if h.weight == 0 {
		s.timer.adapt(now) // the odds are too long
	}
	start := h.ingested
	if start == now {
		start = h.claimed // the span shows the source's work
	}
	if h.trace = s.pipeline.recorder.Begin(start, 0); h.trace != nil {
		h.trace.Number(h.sequence)
		h.trace.Add(&tracing.Step{Name: "capture", Start: start, End: now, Attributes: s.nameAttribute})
	}
}

// continueTrace returns this process's share of a trace whose frame has just come.
func (s *stage) continueTrace(root trace.SpanContext) *tracing.Trace {
	t := s.pipeline.recorder.Continue(root, 0)
	t.Queue(tracing.Now(), nil, nil)
	return t
}

func (s *stage) traceFrameDrop(h *header, cause string) {
	if h.trace != nil {
		h.trace.Drop(tracing.Now(), cause, s.nameAttribute...)
	} else if t := s.traceDrop(h.origin.Sent, h.origin.Skew.Offset, cause); t != nil {
		t.Number(h.sequence)
		t.Release()
	}
}

// traceUnseenDrops makes one trace for n frames of which the stage has no handle.
func (s *stage) traceUnseenDrops(cause string, n int) {
	if t := s.traceDrop(0, 0, cause); t != nil {
		t.Annotate(attribute.Int("penstock.drop.frames", n))
		t.Release()
	}
}

// traceDrop begins a trace for a dropped frame that has none, now and then. Its start may be 0 for now.
func (s *stage) traceDrop(start, offset int64, cause string) *tracing.Trace {
	r := s.pipeline.recorder
	if !r.Rebuilds() {
		return nil
	}
	now := tracing.Now()
	if !r.SampleDrop(now) {
		return nil
	}
	if start == 0 {
		start = now
	}
	t := r.Begin(start, offset)
	if t != nil {
		t.Annotate(attribute.String("penstock.rebuilt", "dropped"))
		t.Drop(now, cause, s.nameAttribute...)
	}
	return t
}
