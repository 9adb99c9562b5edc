package tracing_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/stream/status"
	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
)

// Each delay is tried on a stream that keeps up, and on one that runs flat out, where the longest
// phases are waits that the delay causes. The lab's test delays the wire.
func TestAnInjectedDelayIsFoundAndNamed(t *testing.T) {
	const delay = 40 * time.Millisecond
	for _, c := range []struct{ at, phase, stage, says string }{
		{"source", "capture", "", "capture, in the source"},
		{"producer", "producer", "before", "the producer's stage “before”"},
		{"consumer", "hold", "after", "the consumer's stage “after”"},
		{"release", "hold", "", "the release"},
	} {
		for _, paced := range []bool{true, false} {
			r := newRig(t)
			pass := func(at string) pipeline.Processor {
				return stages.Filter(func(pipeline.Frame) bool {
					if at == c.at {
						time.Sleep(delay)
					}
					return true
				})
			}
			r.start(func(p *pipeline.Pipeline) {
				node := p.From(source(0, gpu.Host, func(_ int, d pipeline.Draft) {
					if c.at == "source" {
						d.SetCaptured(time.Now())
						time.Sleep(delay)
					}
				}))
				if paced {
					node.Pace(10)
				}
				node.Then(pass("producer")).Named("before").To(proctest.Publish(t, r.nc, "s"))
			})
			r.start(func(p *pipeline.Pipeline) {
				p.From(proctest.Subscribe(t, r.nc, "s", stages.Slots(4))).Then(pass("consumer")).Named("after").To(sink(func(f pipeline.Frame) {
					if c.at == "release" {
						kept := f.Retain()
						time.AfterFunc(delay, func() { kept.Release(nil) })
					}
				}))
			})
			t.Run(fmt.Sprintf("%s, paced %v", c.at, paced), func(t *testing.T) {
				t.Parallel()
				var s status.Stream
				defer func() { t.Log(s.Bottleneck.Sentence) }()
				proctest.Eventually(t, "the delay to be named", func() bool {
					time.Sleep(100 * time.Millisecond)
					if s = r.ask("s"); len(s.Consumers) == 0 || s.Consumers[0].Frames < 20 {
						return false
					}
					for name, q := range s.Consumers[0].Phases {
						if grew := q.P50 > 0.9*float64(delay.Microseconds()); grew != (name == c.phase) && (paced || name == c.phase) {
							return false
						}
					}
					b := s.Bottleneck
					return b.Phase == c.phase && b.Stage == c.stage && strings.Contains(b.Sentence, c.says) && b.Trouble == (!paced && c.at != "source")
				})
			})
		}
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
