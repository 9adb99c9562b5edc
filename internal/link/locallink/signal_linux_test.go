package locallink

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/host/hostmem"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/linktest"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

func signallerOn(t *testing.T, device *gpu.Device) *signaller {
	s := retainSignaller(device.Memory())
	if s == nil {
		t.Fatal("this GPU has no signaller")
	}
	t.Cleanup(func() { testenv.NoError(t, s.release()) })
	return s
}

func TestTheKernelSignalsOnlyOnceItHasCopiedExactlyTheFrame(t *testing.T) {
	cudatest.Both(t, func(t *testing.T, device *gpu.Device) {
		const size = 1<<20 + 100
		s, stream := signallerOn(t, device), cudatest.Stream(t, device)
		// The CPU reads pinned memory without a call to CUDA, which could hide a signal that came too soon.
		src, dst := cudatest.Alloc(t, device.Memory(), size), cudatest.Alloc(t, device.Pinned(), size)
		data := make([]byte, size)
		_, _ = rand.NewChaCha8([32]byte{}).Read(data)
		cudatest.Write(t, src, data)
		for i, n := range []int{0, 1, 15, 16, 17, 4096, 16383, 16384, 16385, 16400, 70001, size} {
			lane, ticket, want := i%maxLanes, uint64(i+1), append(data[:n:n], make([]byte, size-n)...)
			clear(dst.Bytes())
			testenv.NoError(t, s.copy(stream, dst, src.Slice(0, n), lane, ticket))
			signal, ended := signalAt(s.page.Span().Bytes(), lane), stream.Record()
			for over := false; signal.done.Load() != ticket; over = ended.Done() {
				if over {
					t.Fatalf("a copy of %d bytes gave no signal", n)
				}
			}
			if tail := max(n-64, 0); !bytes.Equal(dst.Bytes()[tail:], want[tail:]) || !bytes.Equal(dst.Bytes(), want) {
				t.Errorf("a copy of %d bytes was wrong at its signal", n)
			}
			if testenv.NoError(t, ended.Wait(t.Context())); signal.begun.Load() != ticket {
				t.Errorf("a copy of %d bytes did not signal its start", n)
			}
		}
		if s.canCopy(dst, src.Slice(8, 100)) || s.canCopy(dst.Slice(8, 100), src) {
			t.Error("the kernel would be given a misaligned address")
		}
	})
}

func TestAFrameArrivesWithoutTheProducersCPU(t *testing.T) {
	cudatest.Both(t, func(t *testing.T, device *gpu.Device) {
		p := linktest.Connected(t, linktest.Setup{Kind: Kind, From: device.Memory(), To: device.Memory(), Consumer: link.Options{BusyPoll: true}}, 2, 64)
		p.CheckOnArrival(t)
		p.Sender.(*sender).copying = make(chan batch, 1) // which nobody reads
		testenv.NoError(t, p.Receiver.Grant([]int{1}))
		testenv.NoError(t, p.Sender.Write([]link.Transfer{p.Fill(t, 0, 1, 7, 64)}))
		if awaitArrivals(t, p, 1); p.ProducerSide.Seen().Sent != 0 {
			t.Error("the producer posted the frame")
		}
	})
}

// A fault ends all use of the GPU in its process, so the test runs in one of its own.
func TestARealFaultIsNeverSignalled(t *testing.T) {
	const inChild, passed = "PENSTOCK_TEST_FAULT", 42
	device := cudatest.Real(t)
	if os.Getenv(inChild) == "" {
		child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
		child.Env = append(os.Environ(), inChild+"=1")
		if out, err := child.CombinedOutput(); child.ProcessState.ExitCode() != passed {
			t.Fatalf("%v:\n%s", err, out)
		}
		return
	}
	p := linktest.Connected(t, linktest.Setup{Kind: Kind, From: device.Memory(), To: device.Memory(), Consumer: link.Options{BusyPoll: true}}, 2, 64)
	testenv.NoError(t, p.Receiver.Grant([]int{0}))
	transfer, writer := p.Fill(t, 0, 0, 1, 64), cudatest.Stream(t, device)
	delay, store := cudatest.Load(t, device, "test_delay"), cudatest.Load(t, device, "test_store")
	testenv.NoError(t, writer.Launch(delay, gpu.Grid{}, gpu.Int64(int64(500*time.Millisecond))))
	testenv.NoError(t, writer.Launch(store, gpu.Grid{}, gpu.Int64(0), gpu.Int64(0))) // to a null pointer
	transfer.Ready = writer.Record()
	testenv.NoError(t, p.Sender.Write([]link.Transfer{transfer}))
	err := p.ProducerSide.Await(t, "the fault", func(s linktest.Seen) bool { return len(s.Broken) > 0 }).Broken[0]
	signalled := p.Receiver.(*receiver).early.signal.done.Load()
	if !errors.Is(err, gpu.ErrFault) || signalled != 0 || p.ConsumerSide.Seen().Count > 0 {
		t.Fatalf("the link reports %v, the signal is %d, and the consumer has seen %+v", err, signalled, p.ConsumerSide.Seen())
	}
	os.Exit(passed) // nothing can be freed any more
}

// A consumer may still map the page when its lane has gone to another connection, and its last copy may never have run.
func TestAnotherConnectionsSignalPostsNothing(t *testing.T) {
	layout := gpuring.Layout{Slots: 1, SlotSize: 1, Stride: 256}
	for _, c := range []struct{ ticket, signalled, want uint64 }{{5, 4, 0}, {5, 6, 0}, {0, 0, 0}, {5, 5, 1}} {
		q, w := newSharedQueue(make([]byte, queueSize(layout, 0)), layout), earlyWait{signal: new(signal)}
		*q.started, *q.ticket = 1, c.ticket
		w.signal.done.Store(c.signalled)
		if w.arrived(&q, 0); q.count() != c.want {
			t.Errorf("%+v: %d frames are posted", c, q.count())
		}
	}
}

func TestConsumersCannotWriteSignals(t *testing.T) {
	s := signallerOn(t, cudatest.Install(t).Device(t))
	if _, err := hostmem.Import(s.readOnly, signalPageSize); err == nil {
		t.Error("the page was mapped for writing")
	}
}

func TestFramesArriveWhereSharedMemoryCannotBePinned(t *testing.T) {
	mock := cudatest.Install(t)
	mock.NoHostRegister = true
	memory := mock.Device(t).Memory()
	p := linktest.Connected(t, linktest.Setup{Kind: Kind, From: memory, To: memory}, 2, 64)
	p.CheckOnArrival(t)
	writeHeld(t, p, 0)()
	awaitArrivals(t, p, 1)
}

func TestAConsumerComesAndGoesWithoutStallingTheGPU(t *testing.T) {
	mock, setup := between(t)
	p := linktest.NewPair(t, setup, 2, 64)
	stalls := mock.Stalls.Load()
	for range 2 * maxLanes {
		testenv.NoError(t, p.Connect(t, setup))
		if p.Receiver.(*receiver).early.signal == nil {
			t.Fatal("the connection has no signal")
		}
		p.Sender.Close()
		p.Receiver.Close()
	}
	if n := mock.Stalls.Load() - stalls; n > 0 {
		t.Errorf("%d calls waited for the whole GPU", n)
	}
}
