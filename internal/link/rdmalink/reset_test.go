package rdmalink

import (
	"errors"
	"testing"

	"github.com/penstock-go/penstock/internal/driver/verbs/verbstest"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/linktest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/rdma"
)

func awaitNICFailure(t *testing.T, p *linktest.Pair) {
	t.Helper()
	for _, side := range []*linktest.Recorder{p.ProducerSide, p.ConsumerSide} {
		seen := side.Await(t, "the break", func(s linktest.Seen) bool { return len(s.Broken) > 0 })
		if !errors.Is(seen.Broken[0], rdma.ErrNICFailed) {
			t.Errorf("it broke with %v", seen.Broken)
		}
	}
}

func TestResetNICIsOpenedAgainOnMock(t *testing.T) {
	for _, mode := range modes {
		t.Run(mode, func(t *testing.T) {
			r, _ := newGPURig(t)
			p := r.withModes(r.From.Device(), mode, mode).stream(t, 2, 64)
			before, old := r.Counts().Live, p.Sender
			for _, nic := range []*verbstest.NIC{r.producer, r.consumer} {
				r.Remove(nic)
				r.Add(nic)
			}
			awaitNICFailure(t, p)
			testenv.NoError(t, p.Receiver.Close())

			testenv.NoError(t, p.Connect(t, r.Setup)) // while the old sender still holds the old port
			testenv.NoError(t, old.Close())
			round(t, p, 0)
			if now := r.Counts().Live; now != before || p.Path.Producer != mode || p.Path.Consumer != mode {
				t.Errorf("the path is %v, and open objects went from %+v to %+v", p.Path, before, now)
			}
		})
	}
}

func TestIdleProducerLetsGoOfARemovedNICOnMock(t *testing.T) {
	r, _ := newGPURig(t)
	p := linktest.NewPair(t, r.Setup, 2, 64)
	r.Remove(r.producer)
	eventually(t, func() bool { return r.Counts().Live == verbstest.Live{} })
	if p.Connect(t, r.Setup) == nil {
		t.Error("it connected without a NIC")
	}
	r.Add(r.producer)
	testenv.NoError(t, p.Connect(t, r.Setup))
	if round(t, p, 0); p.Path.Producer != link.DMABuf {
		t.Errorf("path = %v", p.Path)
	}
}

// Soft-RoCE cannot finish a removal until every process has closed the NIC.
func TestRemovedNICIsOpenedAgainOnSoftRoCE(t *testing.T) {
	guest := testenv.InGuest(t)
	guest.AddNIC("plugged", "198.18.2.1/24")
	r := &rig{Setup: linktest.Setup{
		Kind: Kind, Producer: link.Options{Device: "plugged"}, Consumer: link.Options{Device: "plugged"},
		Want: link.Path{Link: link.RDMA, Producer: link.Host, Consumer: link.Host},
	}}
	p := r.stream(t, 2, 64)
	replugged := make(chan struct{})
	go func() {
		defer close(replugged)
		guest.Run("rdma link delete plugged; rdma link add plugged type rxe netdev plugged")
	}()
	awaitNICFailure(t, p)
	testenv.NoError(t, errors.Join(p.Sender.Close(), p.Receiver.Close()))
	<-replugged
	testenv.NoError(t, p.Connect(t, r.Setup))
	round(t, p, 0)
}
