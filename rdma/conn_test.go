package rdma_test

import (
	"bytes"
	"context"
	"errors"
	"net/netip"
	"runtime"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/penstock-go/penstock/internal/driver/verbs"
	"github.com/penstock-go/penstock/internal/driver/verbs/verbstest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/rdma"
)

func TestBatchLandsBeforeItsImmediate(t *testing.T) {
	everywhere(t, func(t *testing.T, port *rdma.Port) {
		for _, busy := range []bool{false, true} {
			from, to := pair(t, port, rdma.ConnConfig{MaxCopy: 1000, BusyPoll: busy}, 100_000)
			source, remote := from.region.Bytes(), viaJSON(to.region.Remote())
			small, large := []byte("inline"), bytes.Repeat([]byte("cell"), 250)
			want := make([]byte, 100_000)
			copy(want[1:], small)
			copy(want[10:], large)
			copy(want[30_001:], source[7:70_006])

			testenv.NoError(t, to.Expect(2))
			testenv.NoError(t, from.Write(42,
				rdma.Write{Data: small, To: remote, At: 1},
				rdma.Write{Data: large, To: remote, At: 10},
				rdma.Write{From: from.region, Offset: 7, Len: 69_999, To: remote, At: 30_001, Notify: true, Imm: 0x01020304},
				rdma.Write{Notify: true, Imm: 1<<32 - 1}))
			clear(small)
			clear(large)
			to.want(t, rdma.Notified, 0, 0x01020304)
			if !bytes.Equal(to.region.Bytes(), want) {
				t.Error("the target holds the wrong bytes")
			}
			to.want(t, rdma.Notified, 0, 1<<32-1)
			from.want(t, rdma.Written, 42, 0)
		}
	})
}

func TestLongWriteIsSplit(t *testing.T) {
	everywhere(t, func(t *testing.T, port *rdma.Port) {
		const limit, size = 64 << 10, 3*64<<10 + 1
		config := rdma.ConnConfig{SendDepth: 4}
		from, to := newEnd(port, config, 2*size, rdma.Source), newEnd(port, config, 2*size, rdma.Target)
		copy(from.region.Bytes(), bytes.Repeat([]byte("1234567"), size))
		modest := to.Endpoint()
		modest.MaxMessage = limit
		testenv.NoError(t, from.Connect(modest))
		testenv.NoError(t, to.Connect(from.Endpoint()))

		w := rdma.Write{From: from.region, Len: 4*limit + 1, To: to.region.Remote(), Notify: true, Imm: 9}
		wantError(t, from.Write(0, w), nil, "5 requests", "SendDepth")
		w.Len = size
		testenv.NoError(t, to.Expect(1))
		testenv.NoError(t, from.Write(1, w))
		if from.Room() != 0 {
			t.Errorf("room for %d after a write that takes all 4 requests", from.Room())
		}
		to.want(t, rdma.Notified, 0, 9)
		from.want(t, rdma.Written, 1, 0)
		if got := to.region.Bytes(); !bytes.Equal(got[:size], from.region.Bytes()[:size]) || got[size] != 0 {
			t.Error("the target holds the wrong bytes")
		}
	})
}

func TestMessagesWrapAroundTheirQueues(t *testing.T) {
	everywhere(t, func(t *testing.T, port *rdma.Port) {
		a, b := pair(t, port, rdma.ConnConfig{SendDepth: 3, RecvDepth: 3, MaxCopy: 600, MaxReceive: 600}, 1000)
		message := func(i int) []byte { return a.region.Bytes()[i:][:i*50%601] }
		for i := 0; i < 30; i += 3 {
			testenv.NoError(t, b.Expect(3))
			wantError(t, b.Expect(1), rdma.ErrFull)
			for j := i; j < i+3; j++ {
				testenv.NoError(t, a.Send(uint64(j), message(j)))
			}
			wantError(t, a.Send(0, nil), rdma.ErrFull)
			wantError(t, a.Write(0, rdma.Write{Notify: true}), rdma.ErrFull)
			for j := i; j < i+3; j++ {
				a.want(t, rdma.Sent, uint64(j), 0)
				if got := b.want(t, rdma.Received, 0, 0); !bytes.Equal(got, message(j)) {
					t.Fatalf("message %d changed", j)
				}
			}
		}
	})
}

func TestFailuresNameTheirCauses(t *testing.T) {
	for name, c := range map[string]struct {
		corrupt func(port *rdma.Port, to end, w *rdma.Write)
		status  rdma.Status
		words   string
	}{
		"stale key":    {func(_ *rdma.Port, to end, _ *rdma.Write) { to.region.Close() }, rdma.RemoteAccess, "stale"},
		"past the end": {func(_ *rdma.Port, _ end, w *rdma.Write) { w.To.Size, w.At = 1<<20, 4090 }, rdma.RemoteAccess, "outside"},
		"another domain": {func(port *rdma.Port, _ end, w *rdma.Write) {
			w.To = testenv.Must(testenv.Must(port.NewDomain()).Alloc(4096, rdma.Target)).Remote()
		}, rdma.RemoteAccess, "key"},
		"no receive": {func(_ *rdma.Port, _ end, w *rdma.Write) { w.Notify = true }, rdma.ReceiverNotReady, "Expect"},
		"peer gone":  {func(_ *rdma.Port, to end, _ *rdma.Write) { to.Close() }, rdma.RetryExceeded, "did not answer"},
	} {
		t.Run(name, func(t *testing.T) {
			everywhere(t, func(t *testing.T, port *rdma.Port) {
				from, to := pair(t, port, rdma.ConnConfig{}, 4096)
				w := rdma.Write{From: from.region, Len: 8, To: to.region.Remote()}
				c.corrupt(port, to, &w)
				testenv.NoError(t, from.Write(1, w))
				from.wantFailure(t, c.status, c.words, port.Name())
				wantError(t, from.Write(2, w), c.status)
				wantError(t, from.Expect(1), c.status)
				testenv.NoError(t, from.Close())
				to.Close()
			})
		})
	}
}

func TestMessageLongerThanItsBuffer(t *testing.T) {
	everywhere(t, func(t *testing.T, port *rdma.Port) {
		a, b := pair(t, port, rdma.ConnConfig{MaxCopy: 64, MaxReceive: 8}, 64)
		testenv.NoError(t, b.Expect(1))
		testenv.NoError(t, a.Send(1, make([]byte, 9)))
		for _, e := range []end{a, b} {
			// Which status it is differs between Soft-RoCE and NICs.
			if _, err := e.next(); !errors.As(err, new(rdma.Status)) {
				t.Errorf("error = %v", err)
			}
		}
	})
}

func TestCloseReportsAFailureThatNobodyRead(t *testing.T) {
	fabric := verbstest.Install(t)
	from, to := pair(t, open(t, ""), rdma.ConnConfig{}, 64)
	remote := to.region.Remote()
	remote.Key++
	testenv.NoError(t, from.Write(1, rdma.Write{From: from.region, Len: 8, To: remote}))
	to.wantFailure(t, nil, "wrong key") // by an asynchronous event: it has no receive to flush
	fabric.Do(func() {})                // the try has ended
	wantError(t, from.Close(), rdma.RemoteAccess)
}

func TestBadCallsPostNothing(t *testing.T) {
	everywhere(t, func(t *testing.T, port *rdma.Port) {
		from, to := pair(t, port, rdma.ConnConfig{MaxCopy: 4}, 64)
		remote, closed := to.region.Remote(), testenv.Must(from.domain.Alloc(64, rdma.Source))
		testenv.NoError(t, closed.Close())
		good := rdma.Write{From: from.region, Len: 64, To: remote}
		for words, w := range map[string]rdma.Write{
			"outside its source": {From: from.region, Offset: 1, Len: 64, To: remote},
			"-1 bytes":           {From: from.region, Len: -1, To: remote},
			"outside its target": {From: from.region, Len: 64, To: remote, At: 1},
			"target of 0":        {From: from.region, Len: 1, To: from.region.Remote()},
			"another domain":     {From: to.region, Len: 1, To: remote},
			"closed":             {From: closed, Len: 1, To: remote},
			"MaxCopy":            {Data: make([]byte, 5), To: remote},
			"no source":          {Len: 1, To: remote},
			"both":               {From: from.region, Data: []byte{1}, To: remote},
		} {
			wantError(t, from.Write(1, good, w), nil, "write 2 of 2", words)
		}
		wantError(t, from.Write(1), nil, "0 requests")
		wantError(t, from.Send(1, make([]byte, 5)), nil, "MaxCopy")
		wantError(t, from.Connect(to.Endpoint()), nil, "already")
		if from.Room() != 128 {
			t.Errorf("%d requests were posted", 128-from.Room())
		}
		wantError(t, testenv.Must(from.domain.NewConn(rdma.ConnConfig{})).Write(1, good), nil, "before Connect")
		for _, config := range []rdma.ConnConfig{
			{SendDepth: -1}, {RecvDepth: 1 << 30}, {MaxCopy: 1 << 20}, {Timeout: -1},
			{GID: rdma.GID{Addr: netip.MustParseAddr("198.51.100.9"), Type: rdma.RoCEv2}},
		} {
			if _, err := from.domain.NewConn(config); err == nil {
				t.Errorf("%+v was accepted", config)
			}
		}
	})
}

func TestBadEndpointIsRefused(t *testing.T) {
	everywhere(t, func(t *testing.T, port *rdma.Port) {
		e := newEnd(port, rdma.ConnConfig{}, 1, rdma.Source)
		for words, corrupt := range map[string]func(*rdma.Endpoint){
			"no GID":       func(p *rdma.Endpoint) { p.GID, p.LID = rdma.GID{}, 5 },
			"another type": func(p *rdma.Endpoint) { p.GID.Type = rdma.RoCEv1 },
			"queue pair":   func(p *rdma.Endpoint) { p.QPN = 1 << 24 },
			"MTU 1500":     func(p *rdma.Endpoint) { p.MTU = 1500 },
			"message 0":    func(p *rdma.Endpoint) { p.MaxMessage = 0 },
		} {
			peer := e.Endpoint()
			corrupt(&peer)
			wantError(t, e.Connect(peer), nil, words)
		}
	})
}

func TestWaitEndsWithItsContext(t *testing.T) {
	everywhere(t, func(t *testing.T, port *rdma.Port) {
		from, to := pair(t, port, rdma.ConnConfig{}, 64)
		for range 3 {
			ctx, cancel := context.WithTimeout(t.Context(), 5*time.Millisecond)
			_, err := to.Wait(ctx, make([]rdma.Completion, 1))
			cancel()
			wantError(t, err, context.DeadlineExceeded)
		}
		testenv.NoError(t, to.Expect(1))
		time.AfterFunc(5*time.Millisecond, func() { check(from.Write(1, rdma.Write{Notify: true, Imm: 3})) })
		to.want(t, rdma.Notified, 0, 3)
	})
}

// A wake-up that stuck would turn the next sleep into a spin. Load on the machine can only hide that.
func TestIdleWaitSleeps(t *testing.T) {
	everywhere(t, func(t *testing.T, port *rdma.Port) {
		const idle = 200 * time.Millisecond
		_, to := pair(t, port, rdma.ConnConfig{}, 64)
		cpu := func() time.Duration {
			var usage syscall.Rusage
			testenv.NoError(t, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
			return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
		}
		for i := range 5 { // the first has no wake-up before it, and any may meet the collector
			ctx, cancel := context.WithTimeout(t.Context(), idle)
			before := cpu()
			_, err := to.Wait(ctx, make([]rdma.Completion, 1))
			cancel()
			wantError(t, err, context.DeadlineExceeded)
			if i > 0 && cpu()-before < idle/4 {
				return
			}
		}
		t.Error("waiting uses the CPU")
	})
}

func TestWaitersHoldNoThreads(t *testing.T) {
	everywhere(t, func(t *testing.T, port *rdma.Port) {
		const waiters = 48
		domain := testenv.Must(port.NewDomain())
		var conns []*rdma.Conn
		for range waiters {
			conns = append(conns, testenv.Must(domain.NewConn(rdma.ConnConfig{SendDepth: 1, RecvDepth: 1})))
		}
		before, _ := runtime.ThreadCreateProfile(nil)
		var wg sync.WaitGroup
		for _, c := range conns {
			wg.Go(func() {
				if _, err := c.Wait(t.Context(), make([]rdma.Completion, 1)); !errors.Is(err, rdma.ErrClosed) {
					t.Error(err)
				}
			})
			time.Sleep(time.Millisecond)
		}
		after, _ := runtime.ThreadCreateProfile(nil)
		testenv.NoError(t, domain.Close())
		wg.Wait()
		if after-before >= waiters/2 {
			t.Errorf("%d waiters took %d threads", waiters, after-before)
		}
	})
}

func TestClosingThePortUnderTraffic(t *testing.T) {
	everywhere(t, func(t *testing.T, first *rdma.Port) {
		for range 5 {
			port := testenv.Must(rdma.Open(first.Name()))
			from, to := pair(t, port, rdma.ConnConfig{SendDepth: 8}, 4096)
			w := rdma.Write{From: from.region, Len: 4096, To: to.region.Remote()}
			flowing := make(chan struct{})
			flows := sync.OnceFunc(func() { close(flowing) })
			var wg sync.WaitGroup
			for _, step := range []func() error{
				func() error { return from.Write(0, w) },
				func() error { return to.Expect(1) },
				func() error { _, err := from.next(); flows(); return err },
				func() error { _, err := to.next(); return err },
				func() error {
					r, err := to.domain.Alloc(64, rdma.Target)
					if err == nil {
						err = r.Close()
					}
					return err
				},
			} {
				wg.Go(func() {
					for err := step(); err == nil || errors.Is(err, rdma.ErrFull); err = step() {
						time.Sleep(100 * time.Microsecond)
					}
				})
			}
			<-flowing
			wg.Go(func() { from.Close() })
			port.Close() // which may report that one end went before the other
			wg.Wait()
			wantError(t, from.Write(0, w), rdma.ErrClosed)
			_, err := port.NewDomain()
			wantError(t, err, rdma.ErrClosed)
		}
	})
}

func TestSteadyStateAllocatesNothing(t *testing.T) {
	everywhere(t, func(t *testing.T, port *rdma.Port) {
		from, to := pair(t, port, rdma.ConnConfig{MaxCopy: 64, MaxReceive: 64, DirectReceive: true, Flush: func() error { return nil }}, 4096)
		ctx, remote, done := t.Context(), to.region.Remote(), make([]rdma.Completion, 1)
		round := func() {
			var header [64]byte
			check(to.Expect(2))
			check(from.Write(1, rdma.Write{Data: header[:], To: remote}, rdma.Write{From: from.region, Len: 4096, To: remote, Notify: true}))
			check(from.Send(2, header[:]))
			check(to.ReceiveInto(3, rdma.Buffer{Region: to.region, Len: 4096}))
			check(from.SendFrom(3, rdma.Buffer{Region: from.region, Len: 4096}, 0))
			for range 3 {
				testenv.Must(to.Wait(ctx, done))
				testenv.Must(from.Wait(ctx, done))
			}
		}
		if n := testing.AllocsPerRun(200, round); n > 0 && !testenv.Race {
			t.Errorf("%v allocations a round", n)
		}
	})
}

func TestVerbsCallsThatReachTheNIC(t *testing.T) {
	wide, narrow := verbstest.NewNIC("wide", "192.0.2.1"), verbstest.NewNIC("narrow", "192.0.2.2")
	narrow.Ports[0].Attr.MTU, wide.MaxInline = 1024, 60
	fabric := verbstest.Install(t, wide, narrow)
	config := rdma.ConnConfig{MaxCopy: 200, TrafficClass: 106, Timeout: 400 * time.Millisecond}
	from, to := newEnd(open(t, "wide"), config, 8192, rdma.Source), newEnd(open(t, "narrow:1"), config, 8192, rdma.Target)
	connect(t, from.Conn, to.Conn)
	for _, p := range fabric.Paths() {
		if p.MTU != 1024 || p.TrafficClass != 106 || p.Timeout != 14 || p.GIDIndex != 3 {
			t.Errorf("path %+v", p)
		}
	}
	remote := to.region.Remote()
	testenv.NoError(t, from.Write(1, rdma.Write{Data: make([]byte, 50), To: remote}, rdma.Write{Data: make([]byte, 200), To: remote},
		rdma.Write{From: from.region, Len: 8192, To: remote}))
	from.want(t, rdma.Written, 1, 0)
	if c := fabric.Counts(); c.Doorbells != 1 || c.Requests != 3 || c.Signalled != 1 || c.Inlined != 1 || c.Relaxed != 4 || c.Exposed != 8192 {
		t.Errorf("counts %+v", c)
	}
}

func TestAsynchronousEventsFailTheirConnections(t *testing.T) {
	fabric := verbstest.Install(t, verbstest.NewNIC("mock0", "192.0.2.1"))
	a, b := pair(t, open(t, ""), rdma.ConnConfig{}, 64)
	const portActive = 9 // IBV_EVENT_PORT_ACTIVE, which ends no connection
	for _, e := range []verbs.Event{
		{Type: portActive, About: uintptr(b.Endpoint().QPN)},
		{Type: verbs.EventCQError, About: uintptr(b.Endpoint().QPN)}, // no completion queue has this ID
		{Type: verbs.EventQPFatal, About: uintptr(a.Endpoint().QPN)},
	} {
		fabric.Raise(fabric.NICs[0], e)
	}
	a.wantFailure(t, nil, "aborted the connection")
	testenv.NoError(t, b.Expect(1))
	fabric.Raise(fabric.NICs[0], verbs.Event{Type: verbs.EventDeviceFatal})
	b.wantFailure(t, rdma.ErrNICFailed, "mock0")

	c, _ := pair(t, open(t, ""), rdma.ConnConfig{}, 64)
	cq := uintptr(c.Endpoint().QPN) - 1 // the mock numbers its objects in order
	fabric.Raise(fabric.NICs[0], verbs.Event{Type: verbs.EventCQError, About: cq})
	c.wantFailure(t, nil, "completion queue overran")
}

func TestEveryStatusHasWords(t *testing.T) {
	seen := map[string]bool{}
	for s := rdma.Status(0); s <= 23; s++ {
		name, causes, ok := bytes.Cut([]byte(s.Error()), []byte(" (status "))
		if !ok || len(name) == 0 || len(causes) < 15 || seen[string(name)] {
			t.Errorf("status %d: %v", int(s), s)
		}
		seen[string(name)] = true
	}
	wantError(t, rdma.LocalProtection, nil, "status 4", "GPUDirect", "ACS")
	wantError(t, rdma.Status(99), nil, "unknown", "99")
}
