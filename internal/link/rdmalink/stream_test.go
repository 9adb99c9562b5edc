package rdmalink

import (
	"errors"
	"testing"
	"time"

	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/linktest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/rdma"
)

// The consumer reads nothing until the NIC has taken the whole burst. Every rig also checks for retries when it ends.
func TestFullBurstCausesNoReceiverNotReadyRetry(t *testing.T) {
	for name, c := range map[string]struct {
		mode        string
		slots, size int
	}{
		"deepest ring": {link.DMABuf, flow.MaxSlots, 100},
		"in chunks":    {link.Staged, 6, 3*stagingPiece + 1},
	} {
		t.Run(name, func(t *testing.T) {
			r, _ := newGPURig(t)
			r.withModes(r.From.Device(), link.Host, c.mode).RetryTimeout = 0
			p := linktest.Connected(t, r.Setup, c.slots, c.size)
			resume := make(chan struct{})
			defer close(resume)
			p.ConsumerSide.OnArrival(func(link.Transfer) { <-resume })
			testenv.NoError(t, p.Sender.Write(burst(t, p, 0)))
			p.ProducerSide.Await(t, "the burst to be sent", func(s linktest.Seen) bool { return s.Sent == c.slots })
			if n := r.Counts().RNR; n > 0 {
				t.Errorf("%d retries", n)
			}
		})
	}
}

func TestSmallFramesShareADoorbell(t *testing.T) {
	r := newRig(t)
	p := linktest.Connected(t, r.Setup, 32, 1000)
	before := r.Counts()
	round(t, p, 0)
	after := r.Counts()
	if after.Doorbells-before.Doorbells != 1 || after.Signalled-before.Signalled != 1 ||
		after.Requests-before.Requests != 64 || after.Inlined-before.Inlined != 32 {
		t.Errorf("counts went from %+v to %+v", before, after)
	}
}

func TestMessagesPassAStalledFrame(t *testing.T) {
	r := newRig(t)
	p := linktest.Connected(t, r.Setup, 2, 1<<20)
	r.Do(func() { r.HoldWrites = true })
	testenv.NoError(t, p.Sender.Write(burst(t, p, 0)))
	p.Sender.Send([]byte("beat"))
	if seen := p.ConsumerSide.Await(t, "the message", func(s linktest.Seen) bool { return len(s.Messages) == 1 }); seen.Count > 0 {
		t.Error("the frames were not stalled")
	}
	r.Do(func() { r.HoldWrites = false })
	p.ConsumerSide.Await(t, "the frames", func(s linktest.Seen) bool { return s.Count == 2 })
}

func TestCloseEndsAWriteThatWaitsForRoom(t *testing.T) {
	for _, mode := range []string{link.Host, link.Staged} {
		t.Run(mode, func(t *testing.T) {
			r, _ := newGPURig(t)
			p := linktest.Connected(t, r.withModes(r.From.Device(), mode, link.Host).Setup, 2*sendDepth, 64)
			r.Do(func() { r.HoldWrites = true })
			batch, before, written := burst(t, p, 0), r.Counts().Doorbells, make(chan error)
			go func() { written <- p.Sender.Write(batch) }()
			eventually(t, func() bool { return r.Counts().Doorbells >= before+stagingCells/32 })
			testenv.NoError(t, p.Sender.Close())
			if err := <-written; !errors.Is(err, rdma.ErrClosed) || len(p.ProducerSide.Seen().Broken) > 0 {
				t.Errorf("Write returned %v; events: %+v", err, p.ProducerSide.Seen())
			}
		})
	}
}

func TestCutCableBreaksBothEnds(t *testing.T) {
	r := newRig(t)
	p := r.stream(t, 2, 64)
	r.Do(func() { r.producer.Ports[0].Cut = true })
	testenv.NoError(t, p.Sender.Write(burst(t, p, 2)))
	p.Receiver.Send([]byte("beat"))
	for _, side := range []*linktest.Recorder{p.ProducerSide, p.ConsumerSide} {
		seen := side.Await(t, "the break", func(s linktest.Seen) bool { return len(s.Broken) > 0 })
		if !errors.Is(seen.Broken[0], rdma.RetryExceeded) || seen.Sent+seen.Count != 2 {
			t.Errorf("events: %+v", seen)
		}
	}
}

func TestFrameInTheWrongSlotIsRefused(t *testing.T) {
	r := newRig(t)
	p := r.stream(t, 2, 64)
	testenv.NoError(t, p.Receiver.Grant([]int{0}))
	testenv.NoError(t, p.Sender.Write([]link.Transfer{p.Fill(t, 0, 1, 2, 64)}))
	seen := p.ConsumerSide.Await(t, "a refusal", func(s linktest.Seen) bool { return len(s.Broken) > 0 || s.Count > 2 })
	if seen.Count > 2 || !errors.Is(seen.Broken[0], flow.ErrProtocol) {
		t.Errorf("slot 0's old descriptor was taken for a new frame: %+v", seen)
	}
}

func TestConsumersShareTheSourceAndExposeOnlyTheirRings(t *testing.T) {
	r, _ := newGPURig(t)
	p := linktest.NewPair(t, r.Setup, 64, 1<<16)
	idle := r.Counts().Live
	if idle.Exposed != 0 {
		t.Errorf("the producer exposes %d bytes", idle.Exposed)
	}
	// Were the source registered for each consumer, it would not fit.
	r.Do(func() { r.producer.BAR1 = p.Source.Buffer.Len() + link.ProbeSize })
	var ends []link.Conn
	for range 20 {
		testenv.NoError(t, p.Connect(t, r.Setup))
		ends = append(ends, p.Sender, p.Receiver)
		if p.Path.Producer != link.DMABuf {
			t.Fatalf("path = %v", p.Path)
		}
	}
	if c := r.Counts(); c.PDs != 1+20 || c.Exposed != 20*(p.Ring.Buffer.Len()+64*link.RecordSize(0)) {
		t.Errorf("counts %+v", c)
	}
	for _, end := range ends {
		testenv.NoError(t, end.Close())
	}
	if now := r.Counts().Live; now != idle {
		t.Errorf("open objects went from %+v to %+v", idle, now)
	}
}

func eventually(t *testing.T, done func() bool) {
	t.Helper()
	for start := time.Now(); !done(); time.Sleep(time.Millisecond) {
		if time.Since(start) > linktest.Timeout {
			t.Fatal("still waiting")
		}
	}
}
