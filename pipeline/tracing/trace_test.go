package tracing_test

import (
	"context"
	"errors"
	"maps"
	"math"
	"strings"
	"testing"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/driver/verbs/verbstest"
	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
)

func wantShapes(t *testing.T, roots []*node, want map[string]int) {
	t.Helper()
	if got := count(roots); !maps.Equal(got, want) {
		t.Fatalf("the traces are\n%v, not\n%v", got, want)
	}
}

func TestATraceBranchesAndContinuesThroughARelay(t *testing.T) {
	r := newRig(t)
	r.start(func(p *pipeline.Pipeline) {
		p.From(source(20, gpu.Host, nil)).Then(stages.Filter(func(f pipeline.Frame) bool { return f.Sequence()%4 != 0 })).
			To(proctest.Publish(t, r.nc, "first", stages.WaitFor(2)))
	}, r.traced())
	r.start(func(p *pipeline.Pipeline) { p.From(proctest.Subscribe(t, r.nc, "first")).To(sink(nil)).Named("near") }, r.traced())
	r.start(func(p *pipeline.Pipeline) {
		p.From(proctest.Subscribe(t, r.nc, "first")).To(proctest.Publish(t, r.nc, "second"))
	}, r.traced())
	r.start(func(p *pipeline.Pipeline) {
		p.From(proctest.Subscribe(t, r.nc, "second")).To(pipeline.SinkFunc(func(ctx context.Context, _ pipeline.Frame) error {
			span := trace.SpanFromContext(ctx)
			span.SetAttributes(attribute.Bool("mine", true))
			_, inner := span.TracerProvider().Tracer("user").Start(ctx, "inner")
			inner.End()
			return nil
		})).Named("far")
	}, r.traced())
	roots := r.wait()
	wantShapes(t, roots, map[string]int{
		"frame(capture drop:filtered filter)": 5,
		"frame(capture credit credit filter hold(credit hold(far(inner)) publish queue transfer) hold(near) publish queue queue transfer transfer)": 15,
	})
	if far := roots[1].find("far"); !far.get("mine").AsBool() || far.sequence() != 1 || far.get("penstock.stream").AsString() != "second" {
		t.Errorf("the last stage's span has %v", far.Attributes())
	}
}

func TestATraceCrossesEndsThatDoNotTrace(t *testing.T) {
	r := newRig(t)
	r.start(func(p *pipeline.Pipeline) { p.From(source(5, gpu.Host, nil)).To(proctest.Publish(t, r.nc, "a")) })
	r.start(func(p *pipeline.Pipeline) {
		p.From(proctest.Subscribe(t, r.nc, "a")).To(proctest.Publish(t, r.nc, "b"))
	}, r.traced())
	r.start(func(p *pipeline.Pipeline) {
		p.From(proctest.Subscribe(t, r.nc, "b")).To(proctest.Publish(t, r.nc, "c"))
	})
	r.start(func(p *pipeline.Pipeline) { p.From(proctest.Subscribe(t, r.nc, "c")).To(sink(nil)) }, r.traced())
	wantShapes(t, r.wait(), map[string]int{"frame(capture credit hold(credit hold(sink) publish queue transfer) producer queue transfer)": 5})
}

func TestStagingCopiesAreSpansAndThePathIsTold(t *testing.T) {
	for _, link := range []string{"tcp", "rdma"} {
		t.Run(link, func(t *testing.T) {
			cudatest.Both(t, func(t *testing.T, d *gpu.Device) {
				if link == "rdma" {
					card := verbstest.NewNIC("mlx5_0", "192.0.2.1")
					card.NoDMABuf, card.NoPeerMem = true, true
					d = verbstest.Install(t, card).AttachGPU(t, verbstest.GPUOptions{})
				}
				r := newRig(t)
				r.start(func(p *pipeline.Pipeline) { p.From(source(5, d.Memory(), nil)).To(proctest.Publish(t, r.nc, "s")) }, r.traced())
				r.start(func(p *pipeline.Pipeline) {
					p.From(proctest.Subscribe(t, r.nc, "s", stages.OnGPU(0), stages.OverLink(link))).To(sink(nil))
				}, r.traced())
				roots := r.wait()
				wantShapes(t, roots, map[string]int{"frame(capture credit hold(sink) publish queue staging-out transfer(staging-in))": 5})
				transfer := roots[0].find("transfer")
				for key, want := range map[attribute.Key]string{
					"penstock.link": link, "penstock.zero_copy": "false", "penstock.producer.memory": "staged", "penstock.consumer.memory": "staged",
					"penstock.producer.gpu": d.Info().UUID, "penstock.consumer.gpu": d.Info().UUID, "penstock.clock_error_us": "0",
					"messaging.system": "penstock", "messaging.destination.name": "s", "messaging.operation.type": "receive", "messaging.message.body.size": "64",
				} {
					if got := transfer.get(key).String(); got != want {
						t.Errorf("%s is %q, not %q", key, got, want)
					}
				}
				if card := transfer.get("penstock.producer.card").AsString(); (card != "") != (link == "rdma") {
					t.Errorf("the NIC is %q", card)
				}
			})
		})
	}
}

func TestBatchAndAlignLinkTheirInputs(t *testing.T) {
	at := time.Now()
	stamped := func(i int, d pipeline.Draft) { d.SetCaptured(at.Add(-time.Second + time.Duration(i)*time.Millisecond)) }
	for name, build := range map[string]func(p *pipeline.Pipeline) *pipeline.Node{
		"batch": func(p *pipeline.Pipeline) *pipeline.Node {
			return p.From(source(8, gpu.Host, nil)).Then(stages.Batch(2, 0))
		},
		"align": func(p *pipeline.Pipeline) *pipeline.Node {
			return p.Join(stages.Align(stages.AlignConfig{}), p.From(source(4, gpu.Host, stamped)), p.From(source(4, gpu.Host, stamped)))
		},
	} {
		r := newRig(t)
		r.start(func(p *pipeline.Pipeline) { build(p).To(sink(nil)) }, r.traced())
		roots := r.wait()
		wantShapes(t, roots, map[string]int{"frame(" + map[string]string{"batch": "batch capture", "align": "align capture"}[name] + " sink)": 4, "frame(" + name + " capture)": 4})
		linked := map[trace.TraceID]bool{}
		for _, root := range roots {
			for _, l := range root.find(name).Links() {
				linked[l.SpanContext.TraceID()] = root.find("sink") != nil
			}
		}
		for _, root := range roots {
			if linked[root.SpanContext().TraceID()] != (root.find("sink") == nil) {
				t.Errorf("%s: the links to %v are wrong", name, root)
			}
		}
	}
}

// A source may make its frames from those of another pipeline. Its frame has no trace until it is sent.
func TestASourceLinksTheFramesThatItUses(t *testing.T) {
	r, handed := newRig(t), make(chan pipeline.Frame)
	r.start(func(p *pipeline.Pipeline) {
		p.From(source(1, gpu.Host, nil)).To(sink(func(f pipeline.Frame) { handed <- f.Retain() })).Named("first")
	}, r.traced())
	var want trace.TraceID
	r.start(func(p *pipeline.Pipeline) {
		p.From(source(1, gpu.Host, func(_ int, d pipeline.Draft) {
			f := <-handed
			want = f.Trace().TraceID()
			d.Link(f)
			f.Release(nil)
		})).To(sink(nil))
	}, r.traced())
	var got []trace.TraceID
	for _, root := range r.wait() {
		for _, l := range root.find("capture").Links() {
			got = append(got, l.SpanContext.TraceID())
		}
	}
	if len(got) != 1 || got[0] != want || !want.IsValid() {
		t.Errorf("the links are to %v, not to %v", got, want)
	}
}

func TestAFailedStagesSpanSaysWhy(t *testing.T) {
	r := newRig(t)
	r.start(func(p *pipeline.Pipeline) {
		p.From(source(1, gpu.Host, nil)).To(pipeline.SinkFunc(func(context.Context, pipeline.Frame) error { return errors.New("the disk is full") }))
	}, r.traced())
	<-r.runs[0]
	if got := r.wait()[0].find("sink").Status(); got.Code != codes.Error || got.Description != "the disk is full" {
		t.Errorf("got %+v", got)
	}
}

// With a rate of one trace a run, or of all frames, a frozen consumer's drops come from outside the sample or within it.
func TestADroppedFramesTraceEndsWithItsCause(t *testing.T) {
	for _, rate := range []float64{1e-6, math.Inf(1)} {
		r, thaw := newRig(t), make(chan struct{})
		frozen := sink(func(pipeline.Frame) { <-thaw })
		options := []pipeline.Option{r.traced(), pipeline.WithTraceRate(rate)}
		began := time.Now()
		producer := r.start(func(p *pipeline.Pipeline) {
			p.From(source(0, gpu.Host, nil)).Pace(1000).To(proctest.Publish(t, r.nc, "s", stages.WaitFor(2)))
		}, options...)
		drop, latest := proctest.Subscribe(t, r.nc, "s", stages.Drop(), stages.Slots(2)), proctest.Subscribe(t, r.nc, "s", stages.Latest())
		r.start(func(p *pipeline.Pipeline) { p.From(drop).To(frozen) }, options...)
		r.start(func(p *pipeline.Pipeline) { p.From(latest).To(frozen) }, options...)
		proctest.Eventually(t, "drops", func() bool {
			return drop.Report().Dropped["no_credit"] > 100 && latest.Report().Dropped["superseded"] > 100
		})
		producer.Drain()
		close(thaw)
		got := map[string]uint64{}
		for shape, n := range count(r.wait()) {
			for _, cause := range []string{"no_credit", "superseded"} {
				got[cause] += uint64(n * strings.Count(shape, "drop:"+cause))
			}
			if strings.Contains(shape, "queue") && !strings.Contains(shape, "transfer") || !strings.Contains(shape, "capture") {
				t.Errorf("%s is not whole", shape)
			}
		}
		for cause, traces := range got {
			dropped := drop.Report().Dropped[cause] + latest.Report().Dropped[cause]
			// The limit is each pipeline's, and a frame can be superseded at either end.
			if limit := 2 * (12 + 10*time.Since(began).Seconds()); rate > 1 && traces != dropped || rate < 1 && (traces == 0 || float64(traces) > limit) {
				t.Errorf("at a rate of %g, %d frames dropped as %s have %d traces", rate, dropped, cause, traces)
			}
		}
	}
}

func TestASlowFrameOutsideTheSampleIsRebuilt(t *testing.T) {
	const slow, delay = 3000, 500 * time.Millisecond
	r := newRig(t)
	options := []pipeline.Option{r.traced(), pipeline.WithTraceRate(1e-6)}
	producer := r.start(func(p *pipeline.Pipeline) {
		p.From(source(0, gpu.Host, func(i int, d pipeline.Draft) {
			if i == slow {
				d.SetCaptured(time.Now().Add(-60 * delay))
			} else if i > slow {
				time.Sleep(time.Millisecond)
			}
		})).To(proctest.Publish(t, r.nc, "s"))
	}, options...)
	r.start(func(p *pipeline.Pipeline) { p.From(proctest.Subscribe(t, r.nc, "s")).To(sink(nil)) }, options...)
	var listed string
	proctest.Eventually(t, "the slow frame to be listed", func() bool {
		time.Sleep(50 * time.Millisecond)
		if c := r.ask("s").Consumers; len(c) > 0 && len(c[0].Slowest) > 0 && c[0].Slowest[0].Sequence == slow {
			listed = c[0].Slowest[0].Trace
		}
		return listed != ""
	})
	producer.Drain()
	for _, root := range r.wait() {
		if root.SpanContext().TraceID().String() != listed {
			continue
		}
		if root.String() != "frame(capture credit hold producer queue transfer)" || root.sequence() != slow ||
			root.get("penstock.rebuilt").AsString() != "slow" || root.find("capture").length() < 59*delay || root.length() < root.find("capture").length() {
			t.Errorf("got %v, of %v, with %v", root, root.length(), root.Attributes())
		}
		return
	}
	t.Errorf("there is no trace %s", listed)
}

func TestTheSampleIsLimited(t *testing.T) {
	const frames = 200_000
	r := newRig(t)
	began := time.Now()
	r.start(func(p *pipeline.Pipeline) { p.From(source(frames, gpu.Host, nil)).To(sink(nil)) }, r.traced())
	if traces := len(r.wait()); traces < 250 || float64(traces) > 252+250*time.Since(began).Seconds() {
		t.Errorf("%d traces in %v", traces, time.Since(began))
	}
}
