package tracing_test

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"go.opentelemetry.io/otel/attribute"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/stream/control"
	"github.com/penstock-go/penstock/internal/stream/status"
	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/pipeline"
)

// A rig runs pipelines that share a NATS server, and keeps their spans.
type rig struct {
	t     testing.TB
	nc    *nats.Conn
	spans *tracetest.SpanRecorder
	runs  []chan error
}

func newRig(t testing.TB) *rig {
	nc := proctest.Connect(t, proctest.NATS(t))
	return &rig{t: t, nc: nc, spans: tracetest.NewSpanRecorder()}
}

func (r *rig) traced() pipeline.Option {
	return pipeline.WithTracerProvider(sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(r.spans)))
}

func (r *rig) start(build func(*pipeline.Pipeline), options ...pipeline.Option) *pipeline.Pipeline {
	p := pipeline.New("test", append(options, pipeline.WithLogger(slog.New(slog.DiscardHandler)))...)
	build(p)
	ctx, cancel := context.WithTimeout(context.Background(), proctest.Patience)
	done := make(chan error, 1)
	go func() { done <- p.Run(ctx); close(done) }()
	r.t.Cleanup(func() { cancel(); <-done })
	r.runs = append(r.runs, done)
	return p
}

// wait returns the traces when all the pipelines have ended.
func (r *rig) wait() []*node {
	r.t.Helper()
	for _, done := range r.runs {
		if err := <-done; err != nil {
			r.t.Fatal(err)
		}
	}
	nodes, roots := map[trace.SpanID]*node{}, []*node{}
	for _, s := range r.spans.Ended() {
		nodes[s.SpanContext().SpanID()] = &node{ReadOnlySpan: s}
	}
	for _, n := range nodes {
		if parent := nodes[n.Parent().SpanID()]; parent != nil {
			parent.children = append(parent.children, n)
		} else if roots = append(roots, n); n.Parent().IsValid() {
			r.t.Fatalf("the parent of %s is missing", n.Name())
		}
		if n.length() < 0 {
			r.t.Fatalf("%s takes %v", n.Name(), n.length())
		}
	}
	slices.SortFunc(roots, func(a, b *node) int { return int(a.sequence() - b.sequence()) })
	return roots
}

func (r *rig) ask(stream string) status.Stream {
	ends, err := status.Ask(context.Background(), control.Stream{Conn: r.nc, Name: stream}, status.Query{}, 200*time.Millisecond)
	if err != nil {
		r.t.Fatal(err)
	}
	return status.Assess(stream, ends)
}

type node struct {
	sdktrace.ReadOnlySpan
	children []*node
}

func (n *node) length() time.Duration { return n.EndTime().Sub(n.StartTime()) }
func (n *node) sequence() int64       { return n.get("penstock.sequence").AsInt64() }

func (n *node) get(key attribute.Key) attribute.Value {
	set := attribute.NewSet(n.Attributes()...)
	value, _ := set.Value(key)
	return value
}

// String gives the tree's names in alphabetical order, with the cause of a drop.
func (n *node) String() string {
	text, children := n.Name(), []string{}
	if cause := n.get("penstock.drop.cause").AsString(); cause != "" {
		text += ":" + cause
	}
	for _, c := range n.children {
		children = append(children, c.String())
	}
	if slices.Sort(children); len(children) > 0 {
		text += fmt.Sprintf("(%s)", strings.Join(children, " "))
	}
	return text
}

func (n *node) find(name string) *node {
	for _, c := range n.children {
		if c.Name() == name {
			return c
		} else if found := c.find(name); found != nil {
			return found
		}
	}
	return nil
}

// count counts the traces of each shape.
func count(roots []*node) map[string]int {
	shapes := map[string]int{}
	for _, r := range roots {
		shapes[r.String()]++
	}
	return shapes
}

// source sends n small frames, or with 0 no end of them. It calls each, if set, just before a frame goes.
func source(n int, memory gpu.Memory, each func(i int, d pipeline.Draft)) pipeline.Source {
	return pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
		out, err := env.NewOutput(pipeline.OutputConfig{Format: pipeline.Format{Size: 64}, Memory: memory, Slots: 8})
		for i := 0; err == nil && (n == 0 || i < n); i++ {
			var d pipeline.Draft
			if d, err = out.Claim(ctx); err == nil {
				if each != nil {
					each(i, d)
				}
				err = d.Send(64)
			}
		}
		return err
	})
}

func sink(f func(pipeline.Frame)) pipeline.Sink {
	return pipeline.SinkFunc(func(_ context.Context, frame pipeline.Frame) error {
		if f != nil {
			f(frame)
		}
		return nil
	})
}
