package rdmalink

import (
	"context"
	"errors"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/penstock-go/penstock/internal/driver/verbs/verbstest"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/linktest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/rdma"
)

// Package rdma tests each of these alone. Here a whole connection must keep its mode, and report no fallback.
func TestQuirksCostNoFallbackOnMock(t *testing.T) {
	for name, quirk := range map[string]func(*verbstest.NIC){
		"only relaxed ordering":    func(nic *verbstest.NIC) { nic.OnlyRelaxedOrdering = true },
		"Broadcom's inline limit":  func(nic *verbstest.NIC) { nic.MaxInline, nic.InlineError = 96, syscall.EIO },
		"two ARP replies are lost": func(nic *verbstest.NIC) { nic.Ports[0].LostARPs = 2 },
	} {
		for _, mode := range []string{link.DMABuf, link.PeerMem, link.Staged} {
			t.Run(name+"/"+mode, func(t *testing.T) {
				r, _ := newGPURig(t)
				r.Producer.RDMAMode, r.Consumer.RDMAMode, r.Want.Producer, r.Want.Consumer = mode, mode, mode, mode
				quirk(r.producer)
				quirk(r.consumer)
				r.stream(t, 2, 64)
				r.producerLog.want(t)
				r.consumerLog.want(t)
			})
		}
	}
}

// The first port has only the host's addresses, and the other has those of another container before this one's.
func TestContainerUsesItsOwnAddressOnMock(t *testing.T) {
	for name, ofed := range map[string]bool{"Linux": false, "OFED": true} {
		t.Run(name, func(t *testing.T) {
			host, shared := verbstest.NewNIC("host0", "192.0.2.3"), verbstest.NewNIC("shared0", "192.0.2.4", "192.0.2.200")
			for i := range 4 {
				host.Ports[0].GIDs[i].Foreign, shared.Ports[0].GIDs[i].Foreign = true, true
			}
			host.OFED, shared.OFED = ofed, ofed
			verbstest.Install(t, host, shared)
			r := &rig{Setup: linktest.Setup{Kind: Kind, Want: link.Path{Link: link.RDMA, Producer: link.Host, Consumer: link.Host}}}
			r.Consumer.OnFallback = r.consumerLog.add
			wantWords(t, r.stream(t, 2, 64).Path.Why, "shared0:1 to shared0:1, GID 5")
			r.consumerLog.want(t)
		})
	}
}

func TestWaitForARPKeepsToTheDialsDeadlineOnMock(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		r.ARPTimeout, r.consumer.Ports[0].LostARPs = time.Second, 99
		port := testenv.Must(rdma.Open("consumer0"))
		defer port.Close()
		c, err := newConn(testenv.Must(port.NewDomain()), rdma.GID{}, link.Options{}, rdma.ConnConfig{})
		testenv.NoError(t, err)
		ctx, cancel := context.WithTimeout(t.Context(), 1500*time.Millisecond)
		defer cancel()
		if err := c.connect(ctx, port, c.endpoints(), nil); !errors.Is(err, syscall.ETIMEDOUT) || ctx.Err() != nil {
			t.Errorf("the error is %v, and that of the context is %v", err, ctx.Err())
		}
		testenv.NoError(t, c.stop())
	})
}
