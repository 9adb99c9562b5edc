package e2e

import (
	"strings"
	"testing"

	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

func TestProducerAndConsumerExamples(t *testing.T) {
	t.Parallel()
	url := proctest.NATS(t)
	example := func(args ...string) *proctest.Process {
		p := proctest.Command(t, testenv.Tool(t, "go"), append([]string{"run"}, args...)...).Env("NATS_URL=" + url)
		p.Cmd.Dir = testenv.ModuleRoot(t)
		return p.Start()
	}
	producer := example("./examples/producer", "site.cam0", writeTemp(t, "in.y4m", tinyHeader+"FRAME\nabcdFRAME\nefgh"))
	out := example("./examples/consumer", "site.cam0").Exits(0).Stdout()
	producer.Exits(0)
	if !strings.Contains(out, "frame 1: 4 bytes at 0x") || !strings.Contains(out, "2 frames by ") {
		t.Errorf("the consumer printed:\n%s", out)
	}
}
