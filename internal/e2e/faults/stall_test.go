//go:build linux

package faults

import (
	"net"
	"slices"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/penstock-go/penstock/internal/control"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/proctest"
)

// A probe that a frozen producer leaves unanswered says nothing about the link.
func TestAProducerThatFreezesInAProbeIsJoinedAgain(t *testing.T) {
	onEachLink(t, func(r *rig) {
		s := r.source(small, noEviction)
		r.awaitConsumers(0)
		var offer control.Offer
		r.must(r.control().Request(r.Context(), proctest.Patience, control.VerbDescribe, &control.Header{}, &offer))

		// The two take turns to run, so that the producer stops just after it has accepted the join.
		r.freeze(s.Process)
		deputy, err := r.control().Listen(control.VerbDescribe, func(m *nats.Msg) { r.control().Reply(m, &offer) })
		r.must(err)
		join := r.overhear(r.control().Subject(control.VerbJoin))
		c, started := r.tap(r.newConsumer("-")), time.Now()
		accept := r.overhear(join().Reply)
		r.must(deputy.Unsubscribe())
		r.freeze(c.Process)
		first := r.sharedFiles(c.Process)
		thaw(s.Process)
		accept()
		r.freeze(s.Process)
		thaw(c.Process)
		probing := time.Since(started) < 2*time.Second // else its join may have timed out first
		time.Sleep(either(full, 3*link.SetupTimeout, link.SetupTimeout) + time.Second)
		thaw(s.Process)

		s.flow()
		c.more(3)
		if r.link == link.Local && probing && logged(s.Process, "did not finish joining") { // the first probe could yet be written, over a later one
			r.eventually("the first ring to be given up", func() bool { return len(first) > 0 && !slices.Contains(r.sharedFiles(c.Process), first[0]) })
		}
		best := r.consumer("--frames=1").Exits(0).Report().Path
		if got := c.hasAll(s.end()).Path; *got != *best {
			r.Errorf("it took the path\n%#v, and not\n%#v", got, best)
		}
	})
}

// Each try outlasts the grace period, after which a consumer starts afresh.
func TestALinkThatAlwaysStallsIsGivenUp(t *testing.T) {
	r := on(t, "tcp")
	box, err := net.Listen("tcp", ownLoopback()+":0")
	r.must(err)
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
