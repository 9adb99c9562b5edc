package locallink

import (
	"sync/atomic"
	"testing"
	"time"

	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/linktest"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

func between(t *testing.T) (*cudatest.Mock, linktest.Setup) {
	mock := cudatest.Install(t)
	memory := mock.Device(t).Memory()
	return mock, linktest.Setup{Kind: Kind, From: memory, To: memory}
}

// writeHeld writes a frame whose kernel runs until resume is called.
func writeHeld(t *testing.T, p *linktest.Pair, sequence uint64) (resume func()) {
	testenv.NoError(t, p.Receiver.Grant([]int{0}))
	transfer, writer := p.Fill(t, 0, 0, sequence, 64), cudatest.Stream(t, p.Source.Buffer.Memory().Device())
	resume = cudatest.Hold(t, writer)
	transfer.Ready = writer.Record()
	testenv.NoError(t, p.Sender.Write([]link.Transfer{transfer}))
	return resume
}

func awaitArrivals(t *testing.T, p *linktest.Pair, n int) linktest.Seen {
	return p.ConsumerSide.Await(t, "a frame", func(s linktest.Seen) bool { return s.Count == n })
}

func TestASlowKernelDelaysNoOtherConnection(t *testing.T) {
	mock, setup := between(t)
	var slow, others []*linktest.Pair
	for range 20 {
		if p := linktest.Connected(t, setup, 2, 64); p.TakesUnfinished(64) {
			slow = append(slow, p)
		} else {
			others = append(others, p)
		}
	}
	if len(slow) != 4 {
		t.Fatalf("%d connections have a CUDA stream of their own", len(slow))
	}
	for _, p := range slow {
		writeHeld(t, p, 0)
	}
	for _, p := range others {
		for n := range 2 { // on each of its shared streams
			testenv.NoError(t, p.Receiver.Grant([]int{n}))
			testenv.NoError(t, p.Sender.Write([]link.Transfer{p.Fill(t, n, n, uint64(n), 64)}))
			awaitArrivals(t, p, n+1)
		}
	}
	stalls := mock.Stalls.Load()
	if others[0].Sender.Close(); mock.Stalls.Load() != stalls {
		t.Error("closing a connection waited for the whole GPU")
	}
}

func TestAnEarlyCopyLeavesTheKernelsTimeToTheProducer(t *testing.T) {
	_, setup := between(t)
	p := linktest.Connected(t, setup, 2, 64)
	resume := writeHeld(t, p, 0)
	ended := time.Now().UnixNano()
	resume()
	if d := awaitArrivals(t, p, 1).Arrivals[0].Descriptor; d.Published < ended || d.Posted < ended {
		t.Errorf("the kernel ran until %d, but the frame was published at %d and posted at %d", ended, d.Published, d.Posted)
	}
}

func TestAConsumerThatWasWokenEarlySleepsThroughALongKernel(t *testing.T) {
	defer spareCores.Store(spareCores.Swap(1))
	_, setup := between(t)
	p := linktest.Connected(t, setup, 2, 64)
	defer p.Sender.Close()
	defer p.Receiver.Close()
	awaitSleep := func(want uint64) {
		flag := p.Receiver.(*receiver).queue.sleeping
		for start := time.Now(); atomic.LoadUint64(flag) != want; time.Sleep(time.Millisecond) {
			if time.Since(start) > linktest.Timeout {
				t.Errorf("the consumer's flag is %d, not %d", atomic.LoadUint64(flag), want)
				return
			}
		}
	}
	for n := range 2 { // one slow frame does not put it off
		awaitSleep(wakeWhenStarted)
		resume := writeHeld(t, p, uint64(n))
		awaitSleep(wakeWhenPosted)
		resume()
		awaitArrivals(t, p, n+1)
		p.ProducerSide.Await(t, "the frame to be sent", func(s linktest.Seen) bool { return s.Sent == n+1 })
	}
	awaitSleep(wakeWhenPosted) // it does not poll in vain for every frame
}

func TestCloseWaitsForACopyThatIsQueuedBehindAKernel(t *testing.T) {
	_, setup := between(t)
	p := linktest.Connected(t, setup, 2, 64)
	resume, closed := writeHeld(t, p, 3), make(chan error)
	go func() { closed <- p.Sender.Close() }()
	p.ConsumerSide.Await(t, "the end", func(s linktest.Seen) bool { return len(s.Broken) > 0 })
	select {
	case <-closed:
		t.Fatal("Close returned while the GPU had still to read one slot and write another")
	case <-time.After(20 * time.Millisecond):
	}
	resume()
	if <-closed; p.ConsumerSide.Seen().Count > 0 {
		t.Error("the frame arrived although the connection had ended before its copy")
	}
}
