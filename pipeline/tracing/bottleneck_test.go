package tracing_test

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/stream/status"
	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
)

// A slow machine can only make a phase longer, so this checks lower bounds alone. Package status tests the verdict
// that follows from such times, and the lab's test delays the wire.
func TestAnInjectedDelayIsMeasuredInItsPhase(t *testing.T) {
	const delay = 40 * time.Millisecond
	for _, c := range []struct{ at, phase, stage string }{
		{"source", "capture", "source"},
		{"producer", "producer", "before"},
		{"consumer", "hold", "after"},
		{"release", "hold", ""},
	} {
		t.Run(c.at, func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			sleepAt := func(at string) bool {
				if at == c.at {
					time.Sleep(delay)
				}
				return true
			}
			pass := func(at string) pipeline.Processor {
				return stages.Filter(func(pipeline.Frame) bool { return sleepAt(at) })
			}
			publisher, subscriber := proctest.Publish(t, r.nc, "s"), proctest.Subscribe(t, r.nc, "s", stages.Slots(4))
			r.start(func(p *pipeline.Pipeline) {
				p.From(source(0, gpu.Host, func(_ int, d pipeline.Draft) {
					d.SetCaptured(time.Now())
					sleepAt("source")
				})).Pace(10).Then(pass("producer")).Named("before").To(publisher)
			})
			r.start(func(p *pipeline.Pipeline) {
				p.From(subscriber).Then(pass("consumer")).Named("after").To(sink(func(f pipeline.Frame) {
					if c.at == "release" {
						kept := f.Retain()
						time.AfterFunc(delay, func() { kept.Release(nil) })
					}
				}))
			})
			var producer, consumer stages.Status
			proctest.Eventually(t, "some recent frames", func() bool {
				time.Sleep(50 * time.Millisecond)
				producer, _ = publisher.Status()
				consumer, _ = subscriber.Status()
				return producer.Frames >= 8 && consumer.Frames >= 8 && consumer.Phases["hold"].P50 > 0
			})
			least := 0.98 * float64(delay.Microseconds()) // histograms are exact to 1%
			if got := consumer.Phases[c.phase].P50; got < least {
				t.Errorf("the %s phase takes %.0f µs: %v", c.phase, got, consumer.Phases)
			}
			all := append(producer.Stages, consumer.Stages...)
			if c.stage != "" && !slices.ContainsFunc(all, func(s status.Stage) bool { return s.Name == c.stage && s.P50 >= least }) {
				t.Errorf("the stage %s does not show the delay: %+v", c.stage, all)
			}
		})
	}
}

func TestAConsumerThatHasStoppedIsBlamedAndNotItsNeighbour(t *testing.T) {
	r, thaw := newRig(t), make(chan struct{})
	defer close(thaw)
	r.start(func(p *pipeline.Pipeline) {
		p.From(source(0, gpu.Host, nil)).To(proctest.Publish(t, r.nc, "s", stages.WaitFor(2)))
	})
	r.start(func(p *pipeline.Pipeline) { p.From(proctest.Subscribe(t, r.nc, "s")).To(sink(nil)) })
	r.start(func(p *pipeline.Pipeline) {
		p.From(proctest.Subscribe(t, r.nc, "s", stages.Slots(3))).To(sink(func(pipeline.Frame) { <-thaw }))
	})
	var s status.Stream
	defer func() { t.Log(s.Bottleneck.Sentence) }()
	proctest.Eventually(t, "the blame", func() bool {
		time.Sleep(50 * time.Millisecond)
		s = r.ask("s")
		return s.Bottleneck.Trouble && strings.Contains(s.Bottleneck.Sentence, "holds all its 3 slots")
	})
}
