package rdmalink

import (
	"slices"
	"strings"
	"sync"
	"testing"

	"go.uber.org/goleak"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/driver/verbs/verbstest"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/linktest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/rdma"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A rig is two mock NICs, one for each end, and a GPU that both can reach.
type rig struct {
	*verbstest.Fabric
	linktest.Setup
	producer, consumer *verbstest.NIC
	// The reasons that each end has given for falling back.
	producerLog, consumerLog reasons
}

type reasons struct {
	mu    sync.Mutex
	texts []string
}

func (r *reasons) add(text string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !slices.Contains(r.texts, text) {
		r.texts = append(r.texts, text)
	}
}

// want checks that there is one reason for each list of words, which are separated by "|".
func (r *reasons) want(t *testing.T, lists ...string) {
	t.Helper()
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.texts) != len(lists) {
		t.Fatalf("%d reasons, want %d: %q", len(r.texts), len(lists), r.texts)
	}
	for i, list := range lists {
		wantWords(t, r.texts[i], strings.Split(list, "|")...)
	}
}

func wantWords(t *testing.T, text string, words ...string) {
	t.Helper()
	for _, w := range words {
		if !strings.Contains(text, w) {
			t.Errorf("%q does not say %q", text, w)
		}
	}
}

// newRig has host memory at both ends.
func newRig(t *testing.T, more ...*verbstest.NIC) *rig {
	r := &rig{producer: verbstest.NewNIC("producer0", "192.0.2.1"), consumer: verbstest.NewNIC("consumer0", "192.0.2.2")}
	r.Fabric = verbstest.Install(t, append([]*verbstest.NIC{r.producer, r.consumer}, more...)...)
	r.Setup = linktest.Setup{
		Kind:     Kind,
		Producer: link.Options{Device: "producer0", OnFallback: r.producerLog.add},
		Consumer: link.Options{Device: "consumer0", OnFallback: r.consumerLog.add},
		Want:     link.Path{Link: link.RDMA, Producer: link.Host, Consumer: link.Host},
	}
	t.Cleanup(func() {
		if n := r.Counts().RNR; n > 0 {
			t.Errorf("%d requests found no receive posted", n)
		}
	})
	return r
}

// withModes gives each end the memory, and its NIC the abilities, that lead to a mode.
func (r *rig) withModes(device *gpu.Device, producer, consumer string) *rig {
	arrange := func(nic *verbstest.NIC, mode string) gpu.Memory {
		nic.NoDMABuf, nic.NoPeerMem = mode != link.DMABuf, mode == link.Staged
		if mode == link.Host {
			return gpu.Host
		}
		return device.Memory()
	}
	r.From, r.To = arrange(r.producer, producer), arrange(r.consumer, consumer)
	r.Want.Producer, r.Want.Consumer = producer, consumer
	return r
}

// newGPURig has a mock GPU's memory at both ends, and NICs that can do everything.
func newGPURig(t *testing.T, more ...*verbstest.NIC) (*rig, *cudatest.Mock) {
	mock, r := cudatest.Install(t), newRig(t, more...)
	device := r.AttachGPU(t, verbstest.GPUOptions{})
	t.Cleanup(func() {
		if n := mock.Buffers(); n > 0 {
			t.Errorf("%d GPU or pinned buffers were not freed", n)
		}
	})
	r.From, r.To = device.Memory(), device.Memory()
	r.Want.Producer, r.Want.Consumer = link.DMABuf, link.DMABuf
	return r, mock
}

// stream connects, checks the path, and sees a frame through every slot.
func (r *rig) stream(t *testing.T, slots, slotSize int) *linktest.Pair {
	t.Helper()
	p := linktest.Connected(t, r.Setup, slots, slotSize)
	if got := (link.Path{Link: p.Path.Link, Producer: p.Path.Producer, Consumer: p.Path.Consumer}); got != r.Want {
		t.Fatalf("path = %v, want %v: %s", got, r.Want, p.Path.Why)
	}
	round(t, p, 0)
	return p
}

// burst grants every slot, and returns a full frame for each.
func burst(t testing.TB, p *linktest.Pair, first uint64) (batch []link.Transfer) {
	for i := range p.Ring.Layout.Slots {
		testenv.NoError(t, p.Receiver.Grant([]int{i}))
		batch = append(batch, p.Fill(t, i, i, first+uint64(i), p.Ring.Layout.SlotSize))
	}
	return batch
}

func round(t testing.TB, p *linktest.Pair, number int) {
	p.CheckOnArrival(t)
	slots := p.Ring.Layout.Slots
	testenv.NoError(t, p.Sender.Write(burst(t, p, uint64(number*slots))))
	p.ConsumerSide.Await(t, "a round to arrive", func(s linktest.Seen) bool { return s.Count == (number+1)*slots })
	p.ProducerSide.Await(t, "a round to be sent", func(s linktest.Seen) bool { return s.Sent == (number+1)*slots })
}

func TestConformance(t *testing.T) {
	for _, producer := range modes {
		for _, consumer := range modes {
			t.Run(producer+"-to-"+consumer, func(t *testing.T) {
				r, _ := newGPURig(t)
				linktest.Run(t, r.withModes(r.From.Device(), producer, consumer).Setup)
			})
		}
	}
	t.Run("infiniband-with-short-messages", func(t *testing.T) {
		r := newRig(t)
		r.producer.Ports, r.consumer.Ports = verbstest.NewInfiniBandNIC("", 1).Ports, verbstest.NewInfiniBandNIC("", 2).Ports
		r.consumer.Ports[0].Attr.MaxMessage, r.producer.MaxInline = 64<<10, 0
		linktest.Run(t, r.Setup)
	})
}

// TestGPUConformance has real CUDA memory and real dma-bufs, but mock NICs.
func TestGPUConformance(t *testing.T) {
	cudatest.Real(t)
	testByCUDACopies(t)
}

// The same on the mock GPU, so that a mistake in that test shows without one.
func TestConformanceByCUDACopies(t *testing.T) {
	cudatest.Install(t)
	testByCUDACopies(t)
}

func testByCUDACopies(t *testing.T) {
	for _, mode := range []string{link.DMABuf, link.PeerMem, link.Staged} {
		t.Run(mode, func(t *testing.T) {
			r := newRig(t)
			r.withModes(r.AttachGPU(t, verbstest.GPUOptions{CUDACopies: true}), mode, mode)
			linktest.Run(t, r.Setup)
			if texts := r.consumerLog.texts; t.Failed() {
				t.Logf("the first reasons for falling back: %q", texts[:min(len(texts), 4)])
			}
		})
	}
	t.Run("flush", func(t *testing.T) {
		r := newRig(t)
		r.withModes(r.AttachGPU(t, verbstest.GPUOptions{CUDACopies: true, Withhold: true}), link.DMABuf, link.DMABuf)
		r.stream(t, 4, 3<<20)
	})
}

// onVerbs returns a setup for this machine's own NIC, with host memory.
func onVerbs(t testing.TB) (s linktest.Setup, emulated bool) {
	port, err := rdma.Open("")
	if err != nil {
		testenv.Missing(t, testenv.Verbs, err)
	}
	defer port.Close()
	info, err := port.Info()
	testenv.NoError(t, err)
	o := link.Options{Device: port.Name()}
	return linktest.Setup{Kind: Kind, Producer: o, Consumer: o, Want: link.Path{Link: link.RDMA, Producer: link.Host, Consumer: link.Host}}, info.Emulated
}

func TestOnVerbs(t *testing.T) {
	s, emulated := onVerbs(t)
	t.Run("host", func(t *testing.T) { linktest.Run(t, s) })
	if !emulated {
		return // a real NIC must not be given the mock GPU's memory
	}
	memory := cudatest.Install(t).Device(t).Memory()
	s.From, s.To, s.Want.Producer, s.Want.Consumer = memory, memory, link.Staged, link.Staged
	t.Run("staged", func(t *testing.T) { linktest.Run(t, s) })

	t.Run("one-end-staged", func(t *testing.T) {
		r := &rig{Setup: s}
		r.From, r.Want.Producer, r.Consumer.OnFallback = gpu.Host, link.Host, r.consumerLog.add
		why := r.stream(t, 2, 1<<20+1).Path.Why
		wantWords(t, why, "emulated", "The consumer is staged: no dmabuf")
		r.consumerLog.want(t, "no dmabuf|emulated by the CPU", "no peermem|emulated by the CPU")
		r = &rig{Setup: s}
		r.To, r.Want.Consumer = gpu.Host, link.Host
		r.stream(t, 2, 1<<20+1)
	})
}

// BenchmarkOnVerbs streams through this machine's NIC to itself. Compare it with ib_write_bw on one host.
func BenchmarkOnVerbs(b *testing.B) {
	s, _ := onVerbs(b)
	for name, size := range map[string]int{"4KiB": 4 << 10, "64KiB": 64 << 10, "1MiB": 1 << 20} {
		b.Run(name, func(b *testing.B) {
			const slots = 16
			p := linktest.Connected(b, s, slots, size)
			p.ConsumerSide.CountOnly()
			batch, frames := burst(b, p, 0), 0
			room := func(s linktest.Seen) bool { return s.Count > frames-slots }
			b.SetBytes(int64(size))
			b.ReportAllocs()
			b.ResetTimer()
			for slot := []int{0}; frames < b.N; frames++ {
				slot[0] = frames % slots
				if frames >= slots {
					p.ConsumerSide.Await(b, "a slot", room)
					testenv.NoError(b, p.Receiver.Grant(slot))
				}
				testenv.NoError(b, p.Sender.Write(batch[slot[0]:][:1]))
			}
			p.ConsumerSide.Await(b, "the last frame", func(s linktest.Seen) bool { return s.Count == frames })
		})
	}
}
