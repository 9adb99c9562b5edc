//go:build linux

package faults

import (
	"net"
	"slices"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/stream/control"
	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

// A probe that a frozen process leaves unfinished says nothing about the link.
func TestAProducerThatFreezesInAProbeIsJoinedAgain(t *testing.T) {
	onEachLink(t, freezeProducerInProbe)
}

func TestAConsumerThatFreezesInAProbeJoinsAgain(t *testing.T) {
	t.Parallel()
	t.Run("past the link's last try", func(t *testing.T) {
		onEachLink(t, func(r *rig) {
			s, c, _ := r.frozenAtAccept()
			r.outwait(s, c, longStall)
		})
	})
	t.Run("before it connects", func(t *testing.T) { onEachLink(t, freezeConsumerBeforeProbe) })
	t.Run("awaiting the write", func(t *testing.T) { onEachLink(t, freezeConsumerInProbe) })
}

var (
	setupTimeout = either(full || onVerbs, link.SetupTimeout, 3*time.Second)
	// longStall outlasts all the joins that a consumer allows a link, and stall outlasts at least one of them.
	longStall = 3*setupTimeout + time.Second
	stall     = either(full, longStall, setupTimeout+time.Second)
)

func freezeProducerInProbe(r *rig) {
	s, c, started := r.frozenAtAccept()
	first := r.sharedFiles(c.Process)
	thaw(c.Process)
	probing := time.Since(started) < 2*time.Second // else its join may have timed out first
	time.Sleep(stall)
	thaw(s.Process)

	s.flow()
	c.more(3)
	// The first probe could yet be written, over a later one. A ring on the GPU is not among the mappings.
	if r.link == link.Local && !r.onGPU && probing && logged(s.Process, "did not finish joining") {
		r.eventually("the first ring to be given up", func() bool { return len(first) > 0 && !slices.Contains(r.sharedFiles(c.Process), first[0]) })
	}
	r.endsOnTheBestPath(s, c)
}

func freezeConsumerBeforeProbe(r *rig) {
	s, c, _ := r.frozenAtAccept()
	r.outwait(s, c, stall)
}

func freezeConsumerInProbe(r *rig) {
	s, c, _ := r.frozenAtAccept()
	before := r.sockets(c.Process)
	thaw(c.Process)
	// Wait for its socket, which the kernel accepts for the frozen producer. There is none on rdma, or if a stalled
	// machine has let the join time out: the test is then the same as the one above.
	for limit := time.Now().Add(2 * time.Second); r.sockets(c.Process) == before && time.Now().Before(limit); {
		time.Sleep(10 * time.Millisecond)
	}
	r.freeze(c.Process)
	r.outwait(s, c, stall)
}

// outwait lets the producer give up on the frozen consumer's join, and then wakes the consumer.
func (r *rig) outwait(s *source, c *sink, frozen time.Duration) {
	thaw(s.Process)
	time.Sleep(frozen)
	r.awaitLine(s.Process, "did not finish joining")
	thaw(c.Process)
	s.flow()
	c.more(3)
	r.endsOnTheBestPath(s, c)
}

// frozenAtAccept returns both ends frozen, just after the producer has accepted the consumer's join, and
// when the consumer started. The two take turns to run to get there.
func (r *rig) frozenAtAccept() (s *source, c *sink, started time.Time) {
	r.setupTimeout = setupTimeout
	s = r.source(small, noEviction)
	r.awaitConsumers(0)
	var offer control.Offer
	testenv.NoError(r, r.control().Request(r.Context(), proctest.Patience, control.VerbDescribe, &control.Header{}, &offer))

	r.freeze(s.Process)
	stopDeputy, err := r.control().Listen(control.VerbDescribe, func(m *nats.Msg) { r.control().Reply(m, &offer) })
	testenv.NoError(r, err)
	join := r.overhear(r.control().Subject(control.VerbJoin))
	c, started = r.tap(r.newConsumer("-")), time.Now()
	accept := r.overhear(join().Reply)
	stopDeputy()
	r.freeze(c.Process)
	thaw(s.Process)
	accept()
	r.freeze(s.Process)
	return s, c, started
}

// endsOnTheBestPath checks that a consumer gets every frame, by the path of one that met no fault.
func (r *rig) endsOnTheBestPath(s *source, c *sink) {
	r.Helper()
	best := r.consumer("--frames=1").Exits(0).Report().Path
	if got := c.hasAll(s.end()).Path; *got != *best {
		r.Errorf("it took the path\n%#v, and not\n%#v", got, best)
	}
}

// Each try outlasts the grace period, after which a consumer starts afresh.
func TestALinkThatAlwaysStallsIsGivenUp(t *testing.T) {
	r := on(t, "tcp")
	box, err := net.Listen("tcp", ownLoopback()+":0")
	testenv.NoError(r, err)
	defer box.Close()
	go func() {
		for {
			socket, err := box.Accept()
			if err != nil {
				return
			}
			time.AfterFunc(1100*time.Millisecond, func() { socket.Close() })
		}
	}()
	r.pattern("--grace=1s", "--advertise", box.Addr().String())
	r.consumer().Exits(3, "no tcp", "did not take the connection")
}
