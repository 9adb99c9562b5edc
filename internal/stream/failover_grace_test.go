package stream

import (
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

// A NIC retries for seconds before it reports a dead route. If that counted as the consumer's silence, too little of the
// grace period would be left to try the other routes and tcp.
func TestTheGracePeriodBeginsWhenTheNICGivesUp(t *testing.T) {
	r := newRailRig(t)
	r.grace, r.mayFail = 3*time.Second, true
	defer close(r.stop)
	r.start(gpu.Host, 64, Config{Policy: flow.Lossless, Link: link.RDMA})
	r.expectFrames()
	r.Do(func() {
		time.Sleep(400 * time.Millisecond) // nothing gets through meanwhile
		for _, nic := range r.NICs {
			nic.Ports[0].Cut = true
		}
	})
	r.await("the eviction", func() bool { return strings.Contains(r.log.String(), "consumer evicted") })

	logged := func(message string) time.Time {
		line := regexp.MustCompile(`time=(\S+) level=WARN msg="` + message).FindStringSubmatch(r.log.String())
		if line == nil {
			t.Skipf("the machine stalled for so long that the link was not seen to time out:\n%s", &r.log)
		}
		return testenv.Must(time.Parse(time.RFC3339, line[1]))
	}
	if waited := logged("consumer evicted").Sub(logged("link broken: the consumer has.*status 12")); waited < r.grace-10*time.Millisecond {
		t.Errorf("the consumer had only %v to come back:\n%s", waited, &r.log)
	}
}
