package e2e

import (
	"encoding/json"
	"encoding/xml"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/penstock-go/penstock/internal/cli/bench"
	"github.com/penstock-go/penstock/internal/test/proctest"
)

func TestBenchOnOneHost(t *testing.T) {
	t.Parallel()
	chart := filepath.Join(t.TempDir(), "chart.svg")
	out := proctest.Command(t, proctest.MockGPU, "bench", "--sizes", "100,70001", "--duration", "20ms", "--link", "tcp", "--slots", "4", "--json", "--svg", chart).
		Env("NATS_TOKEN=for another server").Start().Exits(0).Stdout()
	var got struct{ Results []bench.Result }
	if err := json.Unmarshal([]byte(out), &got); err != nil || len(got.Results) != 2 {
		t.Fatalf("%v:\n%s", err, out)
	}
	for _, r := range got.Results {
		if r.Path.String() != "tcp, staged to staged, not zero-copy" || r.Verified == 0 || r.CPUPerGB <= 0 || r.Offered > r.FramesPerSecond/2+1 ||
			r.Latency.P50 <= 0 || r.Latency.P50 > r.Latency.Max || r.KernelLatency.P50 <= 0 {
			t.Errorf("%+v", r)
		}
	}
	var svg struct {
		Texts []string `xml:"text"`
	}
	if err := xml.Unmarshal(readAll(t, chart), &svg); err != nil || !strings.Contains(strings.Join(svg.Texts, "|"), "68.4 KiB") {
		t.Errorf("the chart says %q: %v", svg.Texts, err)
	}
}

func TestBenchBetweenTwoEnds(t *testing.T) {
	t.Parallel()
	url := proctest.NATS(t)
	server := proctest.Command(t, "penstock", "bench", "--serve", "rack1", "--nats", url, "--link", "tcp").Start()
	peer := func(args ...string) *proctest.Process {
		return proctest.Command(t, "penstock", append([]string{"bench", "--peer", "rack1", "--nats", url, "--sizes", "4096", "--duration", "20ms"}, args...)...).Start()
	}
	if out := peer().Exits(0).Stdout(); !strings.Contains(out, "tcp, ") || !strings.Contains(out, "4 KiB") {
		t.Errorf("it printed:\n%s", out)
	}
	peer("--link", "local").Exits(3, "only tcp")
	peer("--compare").Exits(2, "nothing to compare")
	peer("--compare", "--link", "tcp").Exits(2, "leave out --link")
	peer("--sizes", "0").Exits(2, "1 GiB")
	server.Signal(os.Interrupt)
	server.Exits(0)
}
