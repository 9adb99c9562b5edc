package e2e

import (
	"strings"
	"testing"

	"github.com/penstock-go/penstock/internal/test/proctest"
)

func TestTheGraphShowsEveryCopyOfAStagedStream(t *testing.T) {
	d := newDesk(t, "gpu")
	start := func(role string, args ...string) *proctest.Process {
		args = append([]string{role, "r", "--memory", "gpu", "--link", "tcp", "--graph", d.path(role)}, args...)
		return proctest.Command(t, proctest.MockGPU, args...).End(d.url).Start()
	}
	producer := start("producer", "pattern:radar", "--frames", "1")
	start("consumer", d.path("out.npy")).Exits(0)
	producer.Exits(0)
	for _, role := range []string{"producer", "consumer"} {
		// One is the link's, and one that of to-gpu or to-host.
		if graph := string(readAll(t, d.path(role))); strings.Count(graph, "copy: ") != 2 || !strings.Contains(graph, `==>|"radar int16`) {
			t.Errorf("the %s's graph is\n%s", role, graph)
		}
	}
}
