//go:build linux

package faults

import (
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/penstock-go/penstock/internal/stream/control"
	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

func TestFramesFlowWhileNATSIsAway(t *testing.T) {
	onEachLink(t, func(r *rig) {
		s := r.source(small, "--wait=2", "--slots=32")
		// Rings this shallow need new credit all the time.
		lossless, lossy := r.sink("--slots=2"), r.sink("--policy=drop", "--slots=32")
		s.flow(lossless, lossy)
		lossless.more(5)

		flowFor := func(d time.Duration) {
			for end := time.Now().Add(d); time.Now().Before(end); {
				lossless.more(10)
			}
		}

		r.server.Kill()
		s.AwaitLog("NATS is unreachable")
		flowFor(either(full, 30*time.Second, grace*5/4))
		r.startNATS()
		late := r.sink()
		late.more(5)

		// A server that hangs gives no sign at all.
		lossless.AwaitLog("NATS is back")
		r.freeze(r.server)
		flowFor(either(full, 30*time.Second, time.Second))
		thaw(r.server)

		r.server.Kill() // END needs no NATS either
		sent := s.end()
		for _, c := range []*sink{lossless, lossy} {
			if n := c.hasAll(sent).Reconnects; n > 0 {
				r.Errorf("%d reconnections", n)
			}
		}
		late.reconcile(sent)
	})
}

// Once the producer has accepted a join, the rest goes over the link.
func TestNATSDiesAsSoonAsAJoinIsAccepted(t *testing.T) {
	onEachLink(t, func(r *rig) {
		s := r.source(small)
		s.flow()
		s.AwaitLog("waiting for consumers")

		// The consumer has a server of its own, from which the test carries requests across until then.
		url := proctest.NATS(t)
		far := r.connect(url)
		var dead atomic.Bool
		_, err := far.Subscribe("penstock.v1.*."+stream, func(m *nats.Msg) {
			if dead.Load() || m.Reply == "" {
				return
			}
			answers, _ := r.nc.SubscribeSync(m.Reply)
			_ = r.nc.PublishRequest(m.Subject, m.Reply, m.Data)
			if answer, err := answers.NextMsg(proctest.Patience); err == nil {
				dead.Store(m.Subject == r.control().Subject(control.VerbJoin))
				_ = far.Publish(m.Reply, answer.Data)
			}
		})
		testenv.NoError(r, err)
		r.url = url
		c := r.tap(r.newConsumer("-", "--slots=2"))
		c.more(20)
		c.hasAll(s.end())
	})
}

func TestTCPConnectionsAreResetMidFrame(t *testing.T) { resetMidFrame(on(t, "tcp")) }

func resetMidFrame(r *rig) {
	x := r.relay()
	s := r.source(large, append(x.flags, noEviction)...)
	c := r.sink("--slots=1", "--connections=3") // one slot, which must come back each time
	s.flow(c)
	const resets = 6
	for i := range resets {
		c.more(2)
		x.cutAfter(large * (2*i + 1) / 4)
		r.eventually("the cut", x.isCut)
		if i%2 == 0 {
			x.resetDataSocket()
		} else {
			x.reset(func(*wire) bool { return true })
		}
		x.restore()
		c.catchUp(s)
	}
	if n := c.hasAll(s.end()).Reconnects; n != resets {
		r.Errorf("%d reconnections after %d resets", n, resets)
	}
}

func TestALosslessConsumerResumesAfterItsLinkFallsSilent(t *testing.T) {
	r := on(t, "tcp")
	x := r.relay()
	s := r.source(large, append(x.flags, "--grace="+(2*grace).String())...)
	c := r.sink()
	s.flow(c)
	c.more(2)
	x.cutAfter(large / 2)
	c.AwaitLog("the link was silent")
	x.restore()
	c.catchUp(s)
	c.hasAll(s.end())
}
