package rdmalink

import (
	"errors"
	"testing"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/verbs/verbstest"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/gpudirect"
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
	eventually(t, func() bool { return p.Connect(t, r.Setup) == nil })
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

// Both processes start without ever having seen a NIC.
func TestNICThatComesAfterTheStartIsUsedOnMock(t *testing.T) {
	for name, c := range map[string]struct {
		files   map[string]string
		awaited bool
	}{
		"being reset":   {map[string]string{"sys/class/infiniband_verbs/abi_version": "6"}, true},
		"no driver yet": {map[string]string{"sys/bus/pci/devices/0000:1a:00.0/vendor": "0x15b3", "sys/bus/pci/devices/0000:1a:00.0/class": "0x020000"}, true},
		"no RDMA NIC":   {map[string]string{"sys/bus/pci/devices/0000:1a:00.0/vendor": "0x1af4", "sys/bus/pci/devices/0000:1a:00.0/class": "0x020000"}, false},
	} {
		t.Run(name, func(t *testing.T) {
			mockPCI(t, nil)
			for path, text := range c.files {
				mockFile(t, path, text)
			}
			r := newRig(t)
			r.NICs, r.Producer.Device, r.Producer.AwaitPort = nil, "", true
			if !c.awaited {
				if _, err := r.listen(t); !errors.Is(err, rdma.ErrUnavailable) || errors.As(err, new(link.Outage)) {
					t.Errorf("got %v", err)
				}
				return
			}
			p := linktest.NewPair(t, r.Setup, 2, 64)
			_, atConsumer := gpudirect.NewSelector(system(), gpu.Host, r.Consumer)
			for _, err := range []error{p.Connect(t, r.Setup), atConsumer} {
				if !errors.As(err, new(link.Outage)) {
					t.Errorf("%v is no outage, so the consumer would not try again", err)
				}
			}
			r.Add(r.consumer)
			eventually(t, func() bool { return p.Connect(t, r.Setup) == nil })
			round(t, p, 0)
		})
	}
}
