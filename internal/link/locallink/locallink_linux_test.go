package locallink

import (
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"go.uber.org/goleak"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/linktest"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestConformance(t *testing.T) { linktest.RunEverywhere(t, linktest.Setup{Kind: Kind}, link.IPC) }

func TestConformanceWithWorkerPool(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(16))
	linktest.Run(t, linktest.Setup{Kind: Kind, Want: link.Path{Link: link.Local, Producer: link.Host, Consumer: link.Host}})
}

func TestZeroCopyNeedsTwoGPURings(t *testing.T) {
	device := cudatest.Install(t).Device(t).Memory()
	required := link.Options{RequireZeroCopy: true}
	for name, s := range map[string]linktest.Setup{
		"consumer's own ring":  {From: device, Consumer: required},
		"producer's ring":      {To: device, Consumer: required},
		"required by producer": {From: device, Producer: required},
	} {
		s.Kind = Kind
		err := linktest.NewPair(t, s, 2, 64).Connect(t, s)
		if err == nil || !strings.Contains(err.Error(), link.ErrNotZeroCopy.Error()) {
			t.Errorf("%s: got %v", name, err)
		}
	}
	p := linktest.Connected(t, linktest.Setup{Kind: Kind, From: device, To: device, Producer: required, Consumer: required}, 2, 64)
	if !p.Path.ZeroCopy() {
		t.Errorf("%v is not zero-copy", p.Path)
	}
}

func TestPostingBeyondTheGrantsBreaksTheConnection(t *testing.T) {
	p := linktest.Connected(t, linktest.Setup{Kind: Kind}, 4, 64)
	testenv.NoError(t, p.Receiver.Grant([]int{1}))
	s := p.Sender.(*sender)
	atomic.StoreUint64(s.queue.posted, 1<<40)
	if _, err := s.Sockets[1].Write([]byte{0}); err != nil {
		t.Fatal(err)
	}
	seen := p.ConsumerSide.Await(t, "a refusal", func(s linktest.Seen) bool { return len(s.Broken)+s.Count > 0 })
	if seen.Count > 0 || !errors.Is(seen.Broken[0], flow.ErrProtocol) {
		t.Errorf("got %+v", seen)
	}
}

// A consumer that could shrink its ring could crash the producer.
func TestAnUnsealedFileIsNotMapped(t *testing.T) {
	f, err := os.Create(filepath.Join(t.TempDir(), "ring"))
	testenv.NoError(t, err)
	defer f.Close()
	testenv.NoError(t, f.Truncate(4096))
	if _, err := gpu.Host.Import(f, 4096); err == nil || !strings.Contains(err.Error(), "sealed") {
		t.Errorf("got %v", err)
	}
}

func TestAHostProducerOpensOnlyItsConsumersGPU(t *testing.T) {
	mock := cudatest.Install(t)
	mock.GPUs = 8
	device, err := gpu.Open(7)
	testenv.NoError(t, err)
	linktest.Connected(t, linktest.Setup{Kind: Kind, To: device.Memory()}, 2, 64)
	if got := mock.Contexts(); !slices.Equal(got, []int{7}) {
		t.Errorf("there are contexts on the GPUs %v", got)
	}
}

func TestOnlySomeConnectionsPollWithoutSleeping(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(4))
	var reasons []string
	setup := linktest.Setup{Kind: Kind, Consumer: link.Options{BusyPoll: true, OnFallback: func(why string) { reasons = append(reasons, why) }}}
	connect := func() *receiver { return linktest.Connected(t, setup, 2, 64).Receiver.(*receiver) }
	first, second, third := connect(), connect(), connect()
	if !first.spinner.always || !second.spinner.always || third.spinner.always || len(reasons) != 1 {
		t.Errorf("with four cores, they poll: %v, %v and %v. The log has %q", first.spinner.always, second.spinner.always, third.spinner.always, reasons)
	}
	first.Close()
	if !connect().spinner.always {
		t.Error("a closed connection kept its core")
	}
}
