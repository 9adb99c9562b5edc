package stream

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"go.opentelemetry.io/otel/attribute"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/driver/verbs/verbstest"
	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/observe/metrics"
	"github.com/penstock-go/penstock/internal/stream/status"
)

func TestStreamsSpreadFailOverAndReturnOnMockNICs(t *testing.T) {
	for name, fault := range map[string]func(*railRig, string){"port down": (*railRig).setDown, "network cut": (*railRig).setCut} {
		t.Run(name, func(t *testing.T) {
			cudatest.Install(t)
			r := newRailRig(t)
			device := r.AttachGPU(t, verbstest.GPUOptions{Withhold: true})
			for range 4 {
				r.start(gpu.Host, 4096, Config{Policy: flow.Lossless, Slots: 4})
				r.start(device.Memory(), 4096, Config{Policy: flow.Lossless, Slots: 4})
			}
			r.expectSpread()
			fault(r, "a")
			r.expect(map[string]int{"b": 8})
			fault(r, "")
			r.expectSpread()
			if log := r.log.String(); strings.Contains(log, `path="tcp`) {
				t.Errorf("a stream left RDMA:\n%s", log)
			}
			fault(r, "ab")
			r.expect(map[string]int{"tcp": 8})
			fault(r, "")
			r.expectSpread()
			r.finish()
			for i, s := range r.streams {
				if p := s.Report().Path; p.Consumer != []string{link.Host, link.DMABuf}[i%2] || p.ProducerNIC != p.ConsumerNIC || strings.Contains(p.Why, "no rdma") {
					t.Errorf("stream %d ended on %+v", i, *p)
				}
			}
		})
	}
}

func TestAHeavyStreamGetsAMockNICToItself(t *testing.T) {
	r := newRailRig(t)
	r.start(gpu.Host, 64<<10, Config{Policy: flow.Lossless, Slots: 4})
	r.expect(map[string]int{"a": 1})
	for range 3 {
		r.start(gpu.Host, 1<<10, Config{Policy: flow.Lossless, Slots: 4})
	}
	r.expect(map[string]int{"a": 1, "b": 3})
	r.finish()
}

// RDMA is out from before the producer starts.
func TestTrialsCostALossyStreamNothingOnMockNICs(t *testing.T) {
	for name, fault := range map[string]func(*railRig, string){"port down": (*railRig).setDown, "network cut": (*railRig).setCut} {
		t.Run(name, func(t *testing.T) {
			r := newRailRig(t)
			fault(r, "ab")
			s := r.start(gpu.Host, 64, Config{Policy: flow.Drop, Slots: flow.MaxSlots})
			r.await("a frame", func() bool { return s.taken.Load() > 0 })
			trials := r.trials.Load()
			r.await("trials", func() bool { return r.trials.Load() >= trials+2 })
			if name == "port down" && r.joins.Load() > 0 {
				t.Errorf("%d joins were sent to ports that are down", r.joins.Load())
			}
			fault(r, "")
			r.await("the return", func() bool { return r.paths()["tcp"] == 0 })
			r.finish()
			log := r.log.String()
			if !strings.Contains(log, `msg="moved to a better path"`) || !strings.Contains(log, `msg="consumer moved to a better path"`) ||
				strings.Contains(log, "link broken") || strings.Count(log, "falling back") != 1 || s.Report().Reconnects > 0 {
				t.Errorf("after %d reconnections, the log is:\n%s", s.Report().Reconnects, log)
			}
		})
	}
}

func TestStreamsTakeTurnsAtFailingTrials(t *testing.T) {
	r := newRailRig(t)
	r.setDown("ab")
	began := time.Now()
	for range 20 {
		r.start(gpu.Host, 64, Config{Policy: flow.Drop, Slots: 2})
	}
	r.await("trials", func() bool { return r.trials.Load() >= 20 })
	if took, least := time.Since(began), 19*trialPause/trialSpeedup; took < least {
		t.Errorf("20 trials failed within %v, which is less than %v", took, least)
	}
	r.setDown("")
	r.await("the return", func() bool { return r.paths()["a"]+r.paths()["b"] == 20 })
	r.finish()
}

func TestATrialDoesNotHoldUpTheEnd(t *testing.T) {
	r := newRailRig(t)
	r.setDown("ab")
	r.start(gpu.Host, 64, Config{Policy: flow.Lossless, Slots: 4})
	r.expect(map[string]int{"tcp": 1})
	r.Do(func() { r.RetryTimeout = time.Hour })
	r.setCut("ab")
	r.setDown("")
	r.await("a trial's join", func() bool { return r.joins.Load() > 0 })
	r.expect(map[string]int{"tcp": 1})
	r.finish()
}

func TestAMockPortThatIsDownIsLeftBeforeItsRetriesRunOut(t *testing.T) {
	r := newRailRig(t)
	r.Do(func() { r.RetryTimeout = time.Hour })
	r.start(gpu.Host, 64, Config{Policy: flow.Lossless, Slots: 4})
	r.expect(map[string]int{"a": 1})
	r.setDown("a")
	r.expect(map[string]int{"b": 1})
	r.finish()
}

func TestEachMoveBetweenMockNICsIsCountedAndLogged(t *testing.T) {
	r := newRailRig(t)
	r.setDown("b")
	s := r.start(gpu.Host, 64, Config{Policy: flow.Lossless, Slots: 4})
	r.expect(map[string]int{"a": 1})
	for range 2 {
		r.setDown("ab")
		r.expect(map[string]int{"tcp": 1})
		r.setDown("b")
		r.expect(map[string]int{"a": 1})
	}
	end := status.End{}
	s.status(&end, status.Query{})
	r.finish()
	for _, report := range []ConsumerReport{s.Report(), s.producer.Report().Consumers[0]} {
		if report.Reconnects != 2 || report.PathChanges != 4 || report.Path.ProducerNIC != "a:1" {
			t.Errorf("after two outages, a report has %d reconnections, %d changes and the path %+v", report.Reconnects, report.PathChanges, *report.Path)
		}
	}
	const rdma, tcp = `"rdma, host to host, zero-copy, a:1 to a:1"`, `"tcp, host to host, not zero-copy"`
	for text, want := range map[string]int{
		`msg="link broken: reconnecting" stream=s0 reason="rdma: port a:1 is down`: 2, `msg="falling back"`: 2,
		"from=" + rdma + " path=" + tcp: 4, "from=" + tcp + " path=" + rdma: 4,
	} {
		if log := r.log.String(); strings.Count(log, text) != want {
			t.Errorf("the two ends did not log %s %d times:\n%s", text, want, log)
		}
	}
	snapshot := metrics.Snapshot{}
	status.AddMetrics(snapshot, &end, nil)
	var got []string
	for _, series := range snapshot {
		if series.Metric == metrics.PathChanges || series.Metric == metrics.ZeroCopy {
			got = append(got, fmt.Sprintf("%s{%s} %v", series.Metric.Name, series.Labels.Encoded(attribute.DefaultEncoder()), series.Value))
		}
	}
	slices.Sort(got)
	if want := []string{"penstock.path_changes{} 4", "penstock.zero_copy{consumer_nic=a:1,link=rdma,producer_nic=a:1} 1"}; !slices.Equal(got, want) {
		t.Errorf("the metrics are %q", got)
	}
}

func TestAStreamThatRequiresRDMAWaitsForAMockNIC(t *testing.T) {
	r := newRailRig(t)
	s := r.start(gpu.Host, 64, Config{Policy: flow.Lossless, Slots: 4, Link: link.RDMA})
	r.expect(map[string]int{"a": 1})
	r.setDown("ab")
	r.await("the break", func() bool { return strings.Contains(r.log.String(), "link broken: reconnecting") })
	r.setDown("a")
	r.expect(map[string]int{"b": 1})
	r.finish()
	if changes := s.Report().PathChanges; changes != 1 {
		t.Errorf("the path changed %d times:\n%s", changes, &r.log)
	}
}

func TestOnlyTheFirstStreamWaitsForADeadMockRoute(t *testing.T) {
	r := newRailRig(t)
	r.setCut("a")
	for n := range 4 {
		r.start(gpu.Host, 64, Config{Policy: flow.Lossless, Slots: 4})
		r.expect(map[string]int{"b": n + 1})
	}
	if joins := r.firstJoins.Load(); joins != 5 {
		t.Errorf("four streams made %d joins:\n%s", joins, &r.log)
	}
	r.setCut("")
	r.expect(map[string]int{"a": 2, "b": 2})
	r.finish()
}

func TestTrialsOfARouteThatNeverWorkedTakeATwentiethOfTheTime(t *testing.T) {
	for _, c := range []struct {
		proven     bool
		took, want time.Duration
	}{
		{false, time.Millisecond, time.Second}, // the ports are down
		{false, 4 * time.Second, 80 * time.Second},
		{false, time.Hour, 10 * time.Minute}, // the process was frozen
		{true, 4 * time.Second, time.Second},
	} {
		if got := (&trialTurn{proven: c.proven}).pause(c.took); got != c.want {
			t.Errorf("%+v: the pause is %v", c, got)
		}
	}
}
