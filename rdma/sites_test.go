package rdma_test

// These tests give the mock NIC the behaviour of real vendors and fabrics. Those in sites_linux_test.go need Soft-RoCE.

import (
	"context"
	"slices"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/penstock-go/penstock/internal/driver/verbs"
	"github.com/penstock-go/penstock/internal/driver/verbs/verbstest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/rdma"
)

// ping shows that a connection carries traffic.
func ping(t testing.TB, from, to end) {
	t.Helper()
	testenv.NoError(t, to.Expect(1))
	testenv.NoError(t, from.Write(1, rdma.Write{Notify: true, Imm: 2}))
	from.want(t, rdma.Written, 1, 0)
	to.want(t, rdma.Notified, 0, 2)
}

func TestPartitionsOnMock(t *testing.T) {
	for name, c := range map[string]struct {
		a, b      []uint16
		set, want rdma.PKey
		words     string
	}{
		"a tenant":          {a: []uint16{0x7fff, 0x8005}, b: []uint16{0x7fff, 0, 0x8000, 0x0005, 0x8005, 0x8006}, want: 0x8005},
		"a limited member":  {a: []uint16{0, 0x0005}, b: []uint16{0x8005}, want: 0x0005},
		"chosen":            {a: []uint16{0xffff, 0x8005, 0x8006}, b: []uint16{0x0006, 0xffff}, set: 6, want: 0x8006},
		"chosen by its key": {a: []uint16{0xffff, 0x0006}, b: []uint16{0x8006}, set: 0x8006, want: 0x0006},
		"two partitions":    {a: []uint16{0x8005}, b: []uint16{0x8006}, want: 0x8005, words: "0x8005 and the peer has 0x8006"},
		"both limited":      {a: []uint16{0x7fff}, b: []uint16{0x7fff}, want: 0x7fff, words: "limited members"},
	} {
		t.Run(name, func(t *testing.T) {
			a, b := verbstest.NewInfiniBandNIC("a", 1), verbstest.NewInfiniBandNIC("b", 2)
			a.Ports[0].PKeys, b.Ports[0].PKeys = c.a, c.b
			verbstest.Install(t, a, b)
			config := rdma.ConnConfig{PKey: c.set}
			from, to := newEnd(open(t, "a"), config, 1, rdma.Source), newEnd(open(t, "b"), config, 1, rdma.Target)
			if got := from.Endpoint().PKey; got != c.want {
				t.Errorf("the key is %v, want %v", got, c.want)
			}
			if c.words != "" {
				wantError(t, from.Connect(to.Endpoint()), nil, c.words)
				return
			}
			connect(t, from.Conn, to.Conn)
			ping(t, from, to)
		})
	}
}

func TestServiceLevelAndPartitionLimitsOnMock(t *testing.T) {
	ib, outcast := verbstest.NewInfiniBandNIC("ib", 1), verbstest.NewInfiniBandNIC("outcast", 2)
	ib.Ports[0].PKeys, outcast.Ports[0].PKeys = []uint16{0x7fff, 0x8005, 0, 0x0009}, []uint16{}
	fabric := verbstest.Install(t, ib, outcast, verbstest.NewNIC("roce", "192.0.2.1"))
	for _, c := range []struct {
		port   string
		config rdma.ConnConfig
		words  string
	}{
		{"ib", rdma.ConnConfig{PKey: 7}, "one of [0x7fff 0x8005 0x0009]"},
		{"ib", rdma.ConnConfig{PKey: 0x8000}, "no partition key 0x8000"},
		{"outcast", rdma.ConnConfig{}, "add it to a partition"},
		{"roce", rdma.ConnConfig{PKey: 7}, "only InfiniBand"},
		{"ib", rdma.ConnConfig{ServiceLevel: 16}, "0 to 15"},
		{"roce", rdma.ConnConfig{ServiceLevel: 8}, "0 to 7"},
	} {
		_, err := testenv.Must(open(t, c.port).NewDomain()).NewConn(c.config)
		wantError(t, err, nil, c.port+":1", c.words)
	}

	port := open(t, "ib")
	before := fabric.Counts().PKeyReads
	if info := testenv.Must(port.Info()); info.PKey != 0x8005 || fabric.Counts().PKeyReads != before+2 {
		t.Errorf("the default key is %v, after %d reads", info.PKey, fabric.Counts().PKeyReads-before)
	}
	if keys := testenv.Must(port.PKeys()); !slices.Equal(keys, []rdma.PKey{0x7fff, 0x8005, 9}) {
		t.Errorf("keys %v", keys)
	}
	pair(t, port, rdma.ConnConfig{ServiceLevel: 15}, 1)
	pair(t, open(t, "roce"), rdma.ConnConfig{ServiceLevel: 3, PKey: 0xffff}, 1)
	var levels []uint8
	for _, p := range fabric.Paths() {
		levels = append(levels, p.ServiceLevel)
	}
	if slices.Sort(levels); !slices.Equal(levels, []uint8{3, 3, 15, 15}) {
		t.Errorf("service levels %v", levels)
	}
}

func TestLostARPReplyOnMock(t *testing.T) {
	for name, c := range map[string]struct {
		lost             int
		deadline, cancel time.Duration
		took             time.Duration
		fails            bool
	}{
		"one":             {lost: 1, deadline: time.Hour, cancel: time.Hour, took: time.Second},
		"two":             {lost: 2, deadline: time.Hour, cancel: time.Hour, took: 2 * time.Second},
		"all":             {lost: 99, deadline: time.Hour, cancel: time.Hour, took: 3 * time.Second, fails: true},
		"near a deadline": {lost: 99, deadline: 2500 * time.Millisecond, cancel: time.Hour, took: 2 * time.Second, fails: true},
		"cancelled":       {lost: 99, deadline: time.Hour, cancel: time.Millisecond, took: time.Second, fails: true},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				fabric := verbstest.Install(t)
				fabric.ARPTimeout, fabric.NICs[0].Ports[0].LostARPs = time.Second, c.lost
				port := open(t, "")
				from, to := newEnd(port, rdma.ConnConfig{}, 1, rdma.Source), newEnd(port, rdma.ConnConfig{}, 1, rdma.Target)
				ctx, cancel := context.WithTimeout(t.Context(), c.deadline)
				defer time.AfterFunc(c.cancel, cancel).Stop()
				start := time.Now()
				err := from.ConnectContext(ctx, to.Endpoint())
				if took := time.Since(start); took != c.took {
					t.Errorf("it took %v, want %v", took, c.took)
				}
				cancel()
				if c.fails {
					wantError(t, err, syscall.ETIMEDOUT, "ARP on test0")
					return
				}
				testenv.NoError(t, err)
				wantError(t, to.ConnectContext(ctx, from.Endpoint()), context.Canceled)
				testenv.NoError(t, to.Connect(from.Endpoint()))
				ping(t, from, to)
			})
		})
	}
}

// sharedNIC returns a NIC whose table starts with the entries of the host and of another container.
func sharedNIC(name string, ofed bool, own ...string) *verbstest.NIC {
	nic := verbstest.NewNIC(name, append([]string{"192.0.2.1", "192.0.2.50"}, own...)...)
	nic.OFED = ofed
	for i := range 6 {
		nic.Ports[0].GIDs[i].Foreign = true
	}
	return nic
}

func TestGIDsOfOtherNamespacesOnMock(t *testing.T) {
	verbstest.Install(t, sharedNIC("hidden", true), sharedNIC("host", false), sharedNIC("ofed", true, "192.0.2.51"), sharedNIC("linux", false, "fd00::52"))
	for name, want := range map[string]string{"": "192.0.2.51", "ofed": "192.0.2.51", "linux": "fd00::52", "host": "192.0.2.1"} {
		port := open(t, name)
		info := testenv.Must(port.Info())
		foreign := name == "host"
		if info.GIDs[0].Addr.String() != want || info.Foreign != foreign || !foreign && len(info.GIDs) != 2 {
			t.Errorf("Open(%q): %+v, want %s", name, info, want)
		}
		from, to := pair(t, port, rdma.ConnConfig{}, 1)
		ping(t, from, to)
	}
	_, err := rdma.Open("hidden")
	wantError(t, err, nil, "in this network namespace")
}

func TestEitherOrderingOnMock(t *testing.T) {
	for _, relaxed := range []bool{true, false} {
		nic := verbstest.NewNIC("mock0", "192.0.2.1")
		nic.OnlyRelaxedOrdering, nic.NoRelaxedOrdering, nic.HostLimit = relaxed, !relaxed, 1<<20
		verbstest.Install(t, nic)
		from, to := pair(t, open(t, ""), rdma.ConnConfig{MaxCopy: 8, MaxReceive: 8}, 64)
		ping(t, from, to)
		_, err := to.domain.Alloc(1<<20, rdma.Target)
		wantError(t, err, syscall.ENOMEM) // the true cause, from whichever try found it
	}
}

func TestBroadcomInlineLimitOnMock(t *testing.T) {
	fabric := verbstest.Install(t)
	fabric.NICs[0].MaxInline, fabric.NICs[0].InlineError = 96, syscall.EIO
	from, to := pair(t, open(t, ""), rdma.ConnConfig{MaxCopy: 1024, MaxReceive: 1024}, 1)
	testenv.NoError(t, to.Expect(2))
	for _, size := range []int{64, 97} {
		testenv.NoError(t, from.Send(1, make([]byte, size)))
		from.want(t, rdma.Sent, 1, 0)
	}
	if n := fabric.Counts().Inlined; n != 1 {
		t.Errorf("%d messages went inline, want 1", n)
	}
}

func TestResetNICIsOpenedAgainOnMock(t *testing.T) {
	for name, reset := range map[string]func(*verbstest.Fabric, *verbstest.NIC){
		"the kernel ends its contexts": func(f *verbstest.Fabric, nic *verbstest.NIC) { f.Remove(nic); f.Add(nic) },
		"the kernel waits for them":    func(f *verbstest.Fabric, nic *verbstest.NIC) { f.Raise(nic, verbs.Event{Type: verbs.EventRemoving}) },
	} {
		t.Run(name, func(t *testing.T) {
			fabric := verbstest.Install(t)
			old, failed := open(t, ""), make(chan struct{})
			from, to := pair(t, old, rdma.ConnConfig{MaxCopy: 8}, 64)
			old.AfterFailure(func() { close(failed) })
			testenv.NoError(t, old.Err())

			reset(fabric, fabric.NICs[0])
			from.wantFailure(t, rdma.ErrNICFailed, "mock0")
			to.wantFailure(t, rdma.ErrNICFailed)
			<-failed
			_, infoErr := old.Info()
			_, domainErr := old.NewDomain()
			_, connErr := to.domain.NewConn(rdma.ConnConfig{})
			_, regionErr := to.domain.Alloc(1, rdma.Source)
			for _, err := range []error{old.Err(), infoErr, domainErr, connErr, regionErr} {
				wantError(t, err, rdma.ErrNICFailed)
			}

			a, b := pair(t, open(t, ""), rdma.ConnConfig{}, 64) // while the old port is still open
			testenv.NoError(t, old.Close())
			ping(t, a, b)
		})
	}
}

// Close is a fence, even though the kernel refuses it before it has stopped the NIC.
func TestCloseOutlastsARemovalOnMock(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fabric := verbstest.Install(t)
		nic, port := fabric.NICs[0], open(t, "")
		spare := testenv.Must(port.NewDomain())
		to := newEnd(port, rdma.ConnConfig{}, 64, rdma.Target)
		finish := fabric.BeginRemoval(nic)
		wantError(t, spare.Close(), syscall.EIO) // the kernel takes too long
		closed := make(chan error, 1)
		go func() { closed <- to.domain.Close() }()
		if synctest.Wait(); len(closed) > 0 {
			t.Error("Close returned while the NIC could still write")
		}

		fabric.Add(nic)
		a, b := pair(t, open(t, ""), rdma.ConnConfig{}, 64) // no event has yet said that the shared context is dead
		ping(t, a, b)
		finish()
		testenv.NoError(t, <-closed)
	})
}
