package e2e

import (
	"encoding/json"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/penstock-go/penstock/internal/stream/status"
	"github.com/penstock-go/penstock/internal/test/otlptest"
	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/stages"
)

// The consumer's clock is set five seconds ahead, and then the wire is slowed in one direction. That is
// the worst case for the estimate, as round trips cannot tell the two directions apart.
func TestLabASlowWireAndAWrongClock(t *testing.T) {
	if address := os.Getenv("COLLECT_SPANS_ON"); address != "" { // in a guest, which has no other collector
		r := otlptest.StartOn(t, address)
		_ = os.WriteFile("collecting", nil, 0o666)
		proctest.Eventually(t, "the end", func() bool { _, err := os.Stat("collected"); return err == nil })
		text, _ := json.Marshal(r.Spans())
		if err := os.WriteFile("spans.json", text, 0o666); err != nil {
			t.Fatal(err)
		}
		return
	}
	const delay = 100e3 // µs
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	const common = `export OTEL_EXPORTER_OTLP_ENDPOINT=http://192.0.2.1:4318 OTEL_METRICS_EXPORTER=none
`
	share := proctest.Lab(t, common+fmt.Sprintf(`
		COLLECT_SPANS_ON=192.0.2.1:4318 %q -test.run '^%s$' & collector=$!
		until [[ -e collecting ]]; do sleep 0.2; done
		meet clock
		for run in plain slow; do
			[[ $run == plain ]] || tc qdisc add dev eth0 root netem delay %dus
			producer $run pattern --frame-bytes 4096 --fps 4 --link rdma -q & producer=$!
			meet $run
			kill -INT $producer; wait $producer
		done
		meet ended
		touch collected; wait $collector`, self, t.Name(), int(delay)), common+`
		date -s '+5 seconds' >/dev/null
		meet clock
		for run in plain slow; do
			consumer $run --link rdma --report $run.json --metrics 9464 -q & consumer=$!
			until penstock ls $run --json >$run.ls.json 2>/dev/null && grep -q '"sequence": "[1-9][0-9]' $run.ls.json &&
				{ [[ $run == plain ]] || grep -q '"phase": "transfer"' $run.ls.json; }; do sleep 2; done
			exec 3<>/dev/tcp/127.0.0.1/9464; printf 'GET /metrics HTTP/1.0\r\n\r\n' >&3; cat <&3 >metrics
			meet $run
			wait $consumer
		done
		meet ended`)

	var transfers [2]stages.Latency
	var clocks [2]status.Clock
	for i, run := range []string{"plain", "slow"} {
		r := proctest.ReadJSON[stages.ConsumerReport](t, filepath.Join(share, run+".json"))
		s := proctest.ReadJSON[[]status.Stream](t, filepath.Join(share, run+".ls.json"))[0]
		c := s.Consumers[0].Clock
		// A guest boots with its clock set to the second.
		if transfers[i] = r.Phases["transfer"]; r.Latency.Uncorrected || r.Latency.ClockError == nil || c == nil || math.Abs(c.Offset+5e6) > 2e6 {
			t.Fatalf("%s: the latency is %+v, and the clock %+v", run, r.Latency, c)
		}
		clocks[i] = *c
		t.Logf("%s: clock %+v; transfer %.0f ± %.0f µs; %s", run, *c, transfers[i].P50, *transfers[i].ClockError, s.Bottleneck.Sentence)
		if run == "slow" && (s.Bottleneck.Phase != "transfer" || !strings.Contains(s.Bottleneck.Sentence, "the transfer to host2 over the rdma link")) {
			t.Errorf("the bottleneck is %+v", s.Bottleneck)
		}
	}
	if slow := transfers[1]; slow.P50 < delay/3 || slow.P50+*slow.ClockError < delay {
		t.Errorf("the transfer takes %.0f ± %.0f µs, but truly at least %.0f", slow.P50, *slow.ClockError, delay)
	}
	const drifted = 10e3 // between the two runs, at most
	if math.Abs(clocks[0].Offset-clocks[1].Offset) > clocks[0].Error+clocks[1].Error+drifted {
		t.Errorf("no offset is within both %+v and %+v", clocks[0], clocks[1])
	}

	spans := proctest.ReadJSON[[]otlptest.Span](t, filepath.Join(share, "spans.json"))
	posted := map[string]int64{}
	for _, s := range spans {
		if s.Name == "credit" {
			posted[s.Trace] = s.End
		}
	}
	for _, s := range spans {
		// The consumer's spans follow the producer's, by the producer's clock.
		after := s.Start - posted[s.Trace]
		if s.End < s.Start || s.Service == "penstock-consumer" && posted[s.Trace] != 0 && (after < 0 || after > 3e9) ||
			s.Name == "transfer" && (s.Attributes["penstock.consumer.card"] != "rxe0:1" || s.Attributes["penstock.clock_error_us"] == "") {
			t.Fatalf("%d ns after its frame was posted: %+v", after, s)
		}
	}
	shapes := otlptest.Shapes(spans)
	if t.Log(shapes); shapes["frame(capture credit hold(discard) publish queue transfer)"] < 20 {
		t.Error("too few traces are whole")
	}
	if text, _ := os.ReadFile(filepath.Join(share, "metrics")); !regexp.MustCompile(`penstock_port_events_total\{counter="retry_exceeded_err",port="rxe0:1"\}`).Match(text) {
		t.Errorf("the port's counters are missing from:\n%s", text)
	}
}
