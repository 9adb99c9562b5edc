package status

import (
	"strings"
	"testing"
)

// Each case puts a delay of 40 ms in one place. At 10 frames a second, only that place is slow. At full speed the stream
// makes 25 frames a second and every queue before the delay is full, so a frame waits 40 ms for each slot ahead of it:
// the longest phases are then symptoms, and not the cause.
func TestBottleneckNamesTheCauseOfADelay(t *testing.T) {
	const delay, quick = 40_000, 50 // µs
	type times = map[int]float64
	stage := func(name string, p50, busy, blocked float64) Stage {
		return Stage{Name: name, Source: name == "source", Quantiles: Quantiles{p50, p50}, Busy: busy, Blocked: blocked}
	}
	source, blockedSource := stage("source", quick, 0, 0), stage("source", quick, 0, 1)
	before, after := stage("before", quick, 0, 0), stage("after", quick, 0, 0)
	for _, c := range []struct {
		name                  string
		phases                times
		source, before, after Stage
		starved               float64
		want                  Finding // with part of its sentence
	}{
		{"source, paced", times{Capture: delay}, stage("source", delay, 0.4, 0), before, after, 0,
			Finding{"capture", "", false, "capture, in the source"}},
		{"source, full speed", times{Capture: delay}, stage("source", delay, 1, 0), before, after, 0,
			Finding{"capture", "", false, "capture, in the source"}},
		{"producer's stage, paced", times{Stages: delay}, source, stage("before", delay, 0.4, 0), after, 0,
			Finding{"producer", "before", false, "the producer's stage “before”"}},
		{"producer's stage, full speed", times{Stages: 8 * delay}, blockedSource, stage("before", delay, 1, 0), after, 0,
			Finding{"producer", "before", true, "the producer's stage “before”"}},
		{"link, paced", times{Transfer: delay}, source, before, after, 0,
			Finding{"transfer", "", false, "the transfer"}},
		{"consumer's stage, paced", times{Hold: delay}, source, before, stage("after", delay, 0.4, 0), 0,
			Finding{"hold", "after", false, "the consumer's stage “after”"}},
		{"consumer's stage, full speed", times{Credit: 8 * delay, Queue: 3 * delay, Hold: delay}, blockedSource, before, stage("after", delay, 1, 0), 1,
			Finding{"hold", "after", true, "the consumer's stage “after”"}},
		{"release, paced", times{Hold: delay}, source, before, after, 0,
			Finding{"hold", "", false, "the release"}},
		{"release, full speed", times{Credit: 2 * delay, Hold: delay}, blockedSource, before, after, 1,
			Finding{"hold", "", true, "the release"}},
	} {
		producer := &End{Role: Producer, Slots: 8, Stages: []Stage{c.source, c.before}}
		consumer := &End{
			Role: Consumer, State: "streaming", Policy: "lossless", Slots: 4, Stages: []Stage{c.after},
			Rate: Rate{Starved: c.starved}, Latency: &Quantiles{}, Phases: map[string]Quantiles{},
		}
		for phase, name := range PhaseNames {
			time := max(c.phases[phase], quick)
			consumer.Phases[name] = Quantiles{time, time}
		}
		got := Bottleneck(producer, consumer)
		if got.Phase != c.want.Phase || got.Stage != c.want.Stage || got.Trouble != c.want.Trouble || !strings.Contains(got.Sentence, c.want.Sentence) {
			t.Errorf("%s: got %+v, want %+v", c.name, got, c.want)
		}
	}
}
