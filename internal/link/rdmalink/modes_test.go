package rdmalink

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/cuda"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/driver/verbs/verbstest"
	"github.com/penstock-go/penstock/internal/host/sysfs"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/linktest"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

func TestBadAddressFallsBackAndNamesWhatIsMissing(t *testing.T) {
	mockPCI(t, nil) // the words must not depend on this machine's drivers
	r, _ := newGPURig(t)
	r.withModes(r.From.Device(), link.PeerMem, link.Staged)
	p := r.stream(t, 2, 1<<20)
	r.producerLog.want(t, "no dmabuf|producer0:1|Linux 5.12")
	r.consumerLog.want(t, "no dmabuf|consumer0:1", "no peermem|bad address|modprobe nvidia-peermem")
	wantWords(t, p.Path.Why, "The consumer is staged", "nvidia-peermem")
}

func TestGPUThatCannotIsNotTried(t *testing.T) {
	for name, c := range map[string]struct {
		attribute   cuda.Attribute
		value       int
		mode, words string
	}{
		"proprietary driver": {cuda.DMABuf, 0, link.PeerMem, "no dmabuf|open kernel modules"},
		"consumer GPU":       {cuda.GPUDirect, 0, link.Staged, "has no GPUDirect RDMA"},
		"integrated GPU":     {cuda.Integrated, 1, link.Staged, "pinned memory"},
	} {
		t.Run(name, func(t *testing.T) {
			mockPCI(t, nil)
			cudatest.Install(t).Attributes[c.attribute] = c.value
			r := newRig(t)
			r.To, r.Want.Consumer = r.AttachGPU(t, verbstest.GPUOptions{}).Memory(), c.mode
			r.stream(t, 2, 4096)
			r.consumerLog.want(t, c.words)
		})
	}
}

// mockRoot is the folder of the last mockPCI.
var mockRoot string

// mockPCI makes a sysfs tree. Each key is a device's path, and its value a file of the device and that file's text.
func mockPCI(t *testing.T, devices map[string][2]string) {
	root := t.TempDir()
	mockRoot = root
	usual := system
	system = func() *sysfs.Tree { return sysfs.Open(root) }
	t.Cleanup(func() { system = usual })
	pciDevices := filepath.Join(root, "sys/bus/pci/devices")
	testenv.NoError(t, os.MkdirAll(pciDevices, 0o755))
	for path, file := range devices {
		dir := filepath.Join(root, "sys/devices", path)
		testenv.NoError(t, os.MkdirAll(dir, 0o755))
		testenv.NoError(t, os.WriteFile(filepath.Join(dir, file[0]), []byte(file[1]), 0o644))
		testenv.NoError(t, os.Symlink(dir, filepath.Join(pciDevices, filepath.Base(dir))))
	}
}

func TestRingLargerThanBAR1IsFoundAtStartUp(t *testing.T) {
	r, mock := newGPURig(t)
	mockPCI(t, map[string][2]string{"pciffff:00/" + mock.Model.PCI: {"resource",
		"0x00000000f6000000 0x00000000f6ffffff 0x0000000000040200\n0x00000000e0000000 0x00000000e3ffffff 0x000000000014220c\n"}})
	r.producer.BAR1, r.consumer.BAR1 = 32<<20, 32<<20 // what the driver leaves of 64 MiB
	const frame = 3_110_400
	const says = "ring of 35.6 MiB (12 slots)|BAR1 is 64 MiB|room for 10 slots"

	p := linktest.NewPair(t, r.Setup, 12, frame)
	r.producerLog.want(t, "no dmabuf|"+says, "no peermem|"+says)
	testenv.NoError(t, p.Connect(t, r.Setup))
	r.consumerLog.want(t, "no dmabuf|"+says, "no peermem|"+says)

	if path := linktest.Connected(t, r.Setup, 10, frame).Path; !path.ZeroCopy() {
		t.Errorf("with the number of slots that was said to fit, the path is %v", path)
	}
}

func TestCompletionBeforeVisibilityYieldsNoStaleFrame(t *testing.T) {
	for _, mode := range []string{link.DMABuf, link.PeerMem} {
		t.Run(mode, func(t *testing.T) {
			cudatest.Install(t)
			r := newRig(t)
			r.withModes(r.AttachGPU(t, verbstest.GPUOptions{Withhold: true}), link.Host, mode)
			p := r.stream(t, 8, 10_000)
			for i := 1; i < 20; i++ {
				round(t, p, i)
			}
		})
	}
}

func TestZeroCopyPathCopiesAndFlushesNothing(t *testing.T) {
	r, mock := newGPURig(t)
	p := linktest.Connected(t, r.Setup, 8, 100_000)
	batch := burst(t, p, 0)
	before := mock.Copies.Load()
	testenv.NoError(t, p.Sender.Write(batch))
	p.ConsumerSide.Await(t, "the frames", func(s linktest.Seen) bool { return s.Count == 8 })
	if copies, flushes := mock.Copies.Load()-before, r.Counts().Flushes; copies != 0 || flushes != 0 {
		t.Errorf("%d copies and %d flushes", copies, flushes)
	}
}

func TestFailedProbeFallsBackTheEndAtFault(t *testing.T) {
	type faults = map[verbstest.Method]verbstest.Fault
	const dmabuf, peermem = verbstest.DMABuf, verbstest.PeerMem
	const silent, loud = verbstest.Silent, verbstest.Loud
	for name, c := range map[string]struct {
		producer, consumer faults
		from, to           string
	}{
		"writes land nowhere": {nil, faults{dmabuf: silent}, link.DMABuf, link.PeerMem},
		"writes fail":         {nil, faults{dmabuf: loud, peermem: loud}, link.DMABuf, link.Staged},
		"reads give ones":     {faults{dmabuf: silent, peermem: silent}, nil, link.Staged, link.DMABuf},
		"reads fail":          {faults{dmabuf: loud}, nil, link.PeerMem, link.DMABuf},
		"both ends":           {faults{dmabuf: loud, peermem: silent}, faults{dmabuf: silent, peermem: loud}, link.Staged, link.Staged},
	} {
		t.Run(name, func(t *testing.T) {
			r, _ := newGPURig(t)
			r.producer.Faults, r.consumer.Faults, r.Want.Producer, r.Want.Consumer = c.producer, c.consumer, c.from, c.to
			r.stream(t, 2, 5000)
			const says = "probe write|ACS|iommu=pt"
			r.producerLog.want(t, []string{says, says}[:len(c.producer)]...)
			r.consumerLog.want(t, []string{says, says, says, says}[:len(c.producer)+len(c.consumer)]...)
		})
	}
}

// The probe's bytes are the same for each join, and must not pass from the time before.
func TestPathIsProvedAgainOnReconnect(t *testing.T) {
	r, _ := newGPURig(t)
	p := r.stream(t, 2, 64)
	testenv.NoError(t, errors.Join(p.Receiver.Close(), p.Sender.Close()))
	r.Do(func() { r.consumer.Faults = map[verbstest.Method]verbstest.Fault{verbstest.DMABuf: verbstest.Silent} })
	testenv.NoError(t, p.Connect(t, r.Setup))
	if p.Path.Consumer != link.PeerMem {
		t.Errorf("path = %v", p.Path)
	}
}

func TestNICThatCannotReachHostMemoryGivesUp(t *testing.T) {
	r := newRig(t)
	r.consumer.Faults = map[verbstest.Method]verbstest.Fault{verbstest.Host: verbstest.Loud}
	if err := linktest.NewPair(t, r.Setup, 2, 64).Connect(t, r.Setup); err == nil {
		t.Error("it connected")
	}
}

func TestRequireZeroCopyNeverStages(t *testing.T) {
	for _, demands := range []string{"producer", "consumer"} {
		for name, breakIt := range map[string]func(*rig){
			"consumer cannot register": func(r *rig) { r.consumer.NoDMABuf, r.consumer.NoPeerMem = true, true },
			"producer fails its probe": func(r *rig) {
				r.producer.NoDMABuf, r.producer.Faults = true, map[verbstest.Method]verbstest.Fault{verbstest.PeerMem: verbstest.Loud}
			},
		} {
			t.Run(demands+" demands it, "+name, func(t *testing.T) {
				r, _ := newGPURig(t)
				breakIt(r)
				r.Producer.RequireZeroCopy, r.Consumer.RequireZeroCopy = demands == "producer", demands == "consumer"
				err := linktest.NewPair(t, r.Setup, 2, 64).Connect(t, r.Setup)
				if !errors.Is(err, link.ErrNotZeroCopy) {
					t.Fatalf("error = %v", err)
				}
				wantWords(t, err.Error(), "no dmabuf", "no peermem")
				if exposed := r.Counts().Exposed; exposed != 0 {
					t.Errorf("%d bytes are still exposed", exposed)
				}
			})
		}
	}
	t.Run("at start-up", func(t *testing.T) {
		r, _ := newGPURig(t)
		r.withModes(r.From.Device(), link.Staged, link.Host).Producer.RequireZeroCopy = true
		if _, err := r.listen(t); !errors.Is(err, link.ErrNotZeroCopy) {
			t.Errorf("error = %v", err)
		}
	})
}

// listen returns how a producer's start-up ends.
func (r *rig) listen(t *testing.T) (offer, error) {
	buffer, err := r.From.Alloc(1 << 20)
	testenv.NoError(t, err)
	defer func() { testenv.NoError(t, buffer.Free()) }()
	l, err := listen(link.Source{Buffer: buffer, Slots: 2, SlotSize: 1 << 19}, r.Producer)
	if err != nil {
		return offer{}, err
	}
	return l.Offer().(offer), l.Close()
}

func TestPinnedRingsAreHostMemory(t *testing.T) {
	r, _ := newGPURig(t)
	r.withModes(nil, link.Host, link.Host)
	device, err := gpu.Open(0)
	testenv.NoError(t, err)
	r.From, r.To = device.Pinned(), device.Pinned()
	r.stream(t, 2, 5000)
}
