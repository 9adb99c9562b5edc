package rdmalink_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/nats-io/nats.go"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/cli/doctor"
	"github.com/penstock-go/penstock/internal/config"
	"github.com/penstock-go/penstock/internal/config/stageopts"
	"github.com/penstock-go/penstock/internal/driver/cuda"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/driver/verbs"
	"github.com/penstock-go/penstock/internal/driver/verbs/verbstest"
	"github.com/penstock-go/penstock/internal/host/pci"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/rdmalink"
	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
)

var machines = flag.Int("machines", 40, "how many machines TestDoctorPredictsAStreamsPathOnMock generates")

// A machine is a generated server, and the flags that its user gives to both doctor and a stream.
type machine struct {
	nics              []*nic
	gpuDirect, dmaBuf bool
	choice            doctor.Choice
}

type nic struct {
	*verbstest.NIC
	gigabits             int
	distance             pci.Distance
	routable, infiniBand bool
	works                []string // the modes that it really has, whatever the GPU and the flags
}

func generate(seed uint64) *machine {
	random := rand.New(rand.NewPCG(seed, 20))
	oneIn := func(n int) bool { return random.IntN(n) == 0 }
	m := &machine{gpuDirect: !oneIn(10), dmaBuf: !oneIn(5), choice: doctor.Choice{Host: oneIn(6)}}
	cut := random.IntN(12) // at most one NIC, as each takes a while to fail
	for i := range 1 + random.IntN(4) {
		name := fmt.Sprint("nic", i)
		n := &nic{gigabits: []int{25, 100, 100, 200}[random.IntN(4)], distance: pci.Distance(1 + random.IntN(5)), routable: true}
		switch random.IntN(8) {
		case 0:
			n.NIC, n.routable = verbstest.NewNIC(name), false
		case 1:
			n.NIC, n.infiniBand = verbstest.NewInfiniBandNIC(name, uint16(1+i)), true
		default:
			n.NIC = verbstest.NewNIC(name, fmt.Sprint("192.0.2.", 1+i))
		}
		n.Attr.Emulated, n.OnlyRelaxedOrdering, n.InlineError, n.MaxInline = oneIn(8), oneIn(5), syscall.EIO, []int{0, 96, 220}[random.IntN(3)]
		n.NoDMABuf, n.NoPeerMem = n.Attr.Emulated || oneIn(3), n.Attr.Emulated || oneIn(2)
		n.Faults, n.works = map[verbstest.Method]verbstest.Fault{}, []string{link.Host, link.Staged}
		for j, method := range []verbstest.Method{verbstest.DMABuf, verbstest.PeerMem} {
			if oneIn(4) {
				n.Faults[method] = []verbstest.Fault{verbstest.Silent, verbstest.Loud}[random.IntN(2)]
			} else if !([]bool{n.NoDMABuf, n.NoPeerMem})[j] {
				n.works = append(n.works, string(method))
			}
		}
		if i == cut {
			n.Ports[0].Cut, n.works = true, nil
		} else if oneIn(8) {
			n.Ports[0].Attr.State, n.works = verbs.PortDown, nil
		}
		m.nics = append(m.nics, n)
	}
	if oneIn(8) {
		m.choice.Device = m.nics[random.IntN(len(m.nics))].Name
	}
	if oneIn(8) {
		m.choice.GIDIndex = new(3)
	}
	if oneIn(4) {
		m.choice.RDMAMode = []string{link.Direct, link.DMABuf, link.PeerMem, link.Staged}[random.IntN(4)]
	}
	for _, n := range m.nics {
		if n.infiniBand && oneIn(2) {
			n.Ports[0].PKeys = []uint16{0xffff, 0x8001}
		}
		if n.infiniBand && oneIn(2) || oneIn(40) {
			m.choice.PKey = 0x8001
		}
		if n.infiniBand && oneIn(3) || oneIn(40) {
			m.choice.ServiceLevel = 9
		}
	}
	return m
}

// best returns every "PORT MODE" that works and that no other beats, by the rules in docs/internals/rdma.md.
func (m *machine) best() (paths []string) {
	var lowest []int
	flaw := map[bool]int{true: 1}
	for _, n := range m.nics {
		for _, mode := range n.works {
			c, direct := m.choice, mode == link.DMABuf || mode == link.PeerMem
			switch {
			case c.Device != "" && c.Device != n.Name, c.GIDIndex != nil && len(n.Ports[0].GIDs) < 4, c.Host != (mode == link.Host):
				continue
			case c.PKey != 0 && !slices.Contains(n.Ports[0].PKeys, 0x8001), c.ServiceLevel > 7 && !n.infiniBand:
				continue
			case !c.Host && c.RDMAMode != "" && c.RDMAMode != mode && (c.RDMAMode != link.Direct || !direct):
				continue
			case direct && !m.gpuDirect, mode == link.DMABuf && !m.dmaBuf:
				continue
			}
			score := []int{flaw[n.Attr.Emulated], flaw[mode == link.Staged], -n.gigabits, int(n.distance), flaw[!n.routable], flaw[mode == link.PeerMem]}
			if n.Attr.Emulated {
				score[2] = 0
			}
			if n.Attr.Emulated || c.Host {
				score[3] = 0
			}
			if order := slices.Compare(score, lowest); order < 0 || lowest == nil {
				paths, lowest = nil, score
			} else if order > 0 {
				continue
			}
			paths = append(paths, n.Name+":1 "+mode)
		}
	}
	return paths
}

// install puts the machine's mock GPU, mock NICs and sysfs in place.
func (m *machine) install(t *testing.T) *gpu.Device {
	at, mock := rdmalink.TwoSockets(t), cudatest.Install(t)
	flag := map[bool]int{true: 1}
	mock.Attributes[cuda.GPUDirect], mock.Attributes[cuda.DMABuf] = flag[m.gpuDirect], flag[m.dmaBuf]
	var nics []*verbstest.NIC
	for _, n := range m.nics {
		if !n.Attr.Emulated {
			n.Attr.PCIAddress = at[n.distance]
		}
		rdmalink.MockRate(t, n.Name, fmt.Sprintf("%d Gb/sec (4X EDR)", n.gigabits))
		nics = append(nics, n.NIC)
	}
	return verbstest.Install(t, nics...).AttachGPU(t, verbstest.GPUOptions{})
}

func (m *machine) predict(t *testing.T) stages.Path {
	ask := func(ctx context.Context, q doctor.Question, answer func(doctor.Answer)) error {
		if q.Decoders || q.NVML != nil {
			return errors.New("the mock has no such library")
		}
		return doctor.Ask(ctx, q, answer)
	}
	return doctor.Diagnose(doctor.Gather(t.Context(), (*rdmalink.System)(), m.choice, ask)).BestPath
}

// stream sends a few frames over the rdma link, and returns the consumer's path.
func (m *machine) stream(t *testing.T, nc *nats.Conn, name string, device *gpu.Device) (*stages.Path, error) {
	// The options go through the parser of the commands, C and Python.
	values := config.NewValues(config.Keywords)
	for option, value := range map[*config.Option]any{
		config.Link: link.RDMA, config.Device: m.choice.Device, config.RDMAMode: m.choice.RDMAMode, config.PKey: m.choice.PKey, config.ServiceLevel: m.choice.ServiceLevel,
	} {
		if value != "" && value != 0 {
			testenv.NoError(t, values.Set(option, fmt.Sprint(value)))
		}
	}
	shared := stageopts.Shared(values)
	if m.choice.GIDIndex != nil {
		shared = append(shared, stages.GIDIndex(*m.choice.GIDIndex))
	}
	var publish []stages.PublishOption
	subscribe := []stages.SubscribeOption{stages.Slots(2), stages.Frames(3)}
	for _, o := range shared {
		publish, subscribe = append(publish, o), append(subscribe, o)
	}
	pattern := stages.PatternConfig{FrameBytes: 4096, Slots: 2, Verifiable: true}
	if !m.choice.Host {
		pattern.Memory, subscribe = device.Memory(), append(subscribe, stages.OnGPU(0))
	}
	quiet := pipeline.WithLogger(slog.New(slog.DiscardHandler))
	producer, consumer, subscriber := pipeline.New("producer", quiet), pipeline.New("consumer", quiet), stages.Subscribe(nc, name, subscribe...)
	producer.From(stages.Pattern(pattern)).To(stages.Publish(nc, name, append(publish, stages.PauseWhenAlone())...))
	consumer.From(subscriber).To(stages.Verify())

	ctx, cancel := context.WithCancelCause(t.Context())
	produced := make(chan struct{})
	go func() { cancel(producer.Run(ctx)); close(produced) }()
	cancel(consumer.Run(ctx))
	<-produced
	if report := subscriber.Report(); report.Frames == 3 {
		return report.Path, nil
	}
	return nil, context.Cause(ctx)
}

func TestDoctorPredictsAStreamsPathOnMock(t *testing.T) {
	nc, seen, ran := proctest.Connect(t, proctest.NATS(t)), map[string]bool{}, 0
	for seed := range uint64(*machines) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			ran++
			m := generate(seed)
			device, best := m.install(t), m.best()
			predicted := m.predict(t)
			taken, err := m.stream(t, nc, fmt.Sprint("machine", seed), device)
			for _, n := range m.nics {
				t.Logf("%s: %d Gb/s, %v, routable %v, emulated %v, has %v", n.Name, n.gigabits, n.distance, n.routable, n.Attr.Emulated, n.works)
			}
			t.Logf("GPUDirect %v, dma-buf %v, flags %+v: the best is %q", m.gpuDirect, m.dmaBuf, m.choice, best)
			if best == nil {
				seen[link.TCP] = true
				if predicted.Link != link.TCP || !errors.Is(err, stages.ErrNoPath) {
					t.Errorf("doctor predicts %v, and the stream took %v: %v", predicted, taken, err)
				}
				return
			}
			testenv.NoError(t, err)
			seen[taken.Consumer] = true
			if m.choice.PKey != 0 {
				seen["a partition"] = true
			}
			if m.choice.ServiceLevel != 0 {
				seen["a service level"] = true
			}
			// Of ports that are equally good, doctor names the first, and a stream takes the least loaded.
			if got := predicted.ConsumerNIC + " " + predicted.Consumer; got != best[0] {
				t.Errorf("doctor predicts %s: %s", got, predicted.Why)
			}
			if !slices.Contains(best, taken.ProducerNIC+" "+taken.Producer) || !slices.Contains(best, taken.ConsumerNIC+" "+taken.Consumer) {
				t.Errorf("the stream took %s: %s", taken.WithNICs(), taken.Why)
			}
		})
	}
	if ran >= 40 && len(seen) != 7 {
		t.Errorf("the machines reached only %v, of four modes, tcp, a partition and a service level", seen)
	}
}

// Each NIC can do a small loopback write, but cannot carry a stream.
func TestDoctorFailsWhereAStreamWouldOnMock(t *testing.T) {
	nc := proctest.Connect(t, proctest.NATS(t))
	for name, change := range map[string]func(*verbstest.NIC){
		"shallow-queues":       func(n *verbstest.NIC) { n.Attr.MaxQPWR = 128 },
		"no-room-for-messages": func(n *verbstest.NIC) { n.HostLimit = 32 << 10 },
	} {
		t.Run(name, func(t *testing.T) {
			m := &machine{nics: []*nic{{NIC: verbstest.NewNIC("nic", "192.0.2.1")}}, gpuDirect: true, dmaBuf: true}
			change(m.nics[0].NIC)
			device := m.install(t)
			if taken, err := m.stream(t, nc, name, device); err == nil {
				t.Errorf("the stream took %v", taken)
			}
			if predicted := m.predict(t); predicted.Link != link.TCP {
				t.Errorf("doctor predicts %v", predicted)
			}
			if direct, err := stages.CheckDirect(t.Context(), device, ""); err == nil {
				t.Errorf("CheckDirect gives %v", direct)
			}
		})
	}
}

func TestCheckDirectTriesEveryPortOnMock(t *testing.T) {
	first, second := verbstest.NewNIC("first", "192.0.2.1"), verbstest.NewNIC("second", "192.0.2.2")
	first.NoDMABuf, first.NoPeerMem, second.NoDMABuf = true, true, true
	device := (&machine{nics: []*nic{{NIC: first}, {NIC: second}}, gpuDirect: true, dmaBuf: true}).install(t)
	if direct, err := stages.CheckDirect(t.Context(), device, ""); fmt.Sprint(direct) != "{second:1 peermem}" {
		t.Errorf("CheckDirect gives %v: %v", direct, err)
	}
	if _, err := stages.CheckDirect(t.Context(), device, "first"); !strings.Contains(fmt.Sprint(err), "no peermem") {
		t.Errorf("the error is %v", err)
	}
}
