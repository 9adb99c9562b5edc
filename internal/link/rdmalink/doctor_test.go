package rdmalink_test

import (
	"cmp"
	"fmt"
	"regexp"
	"testing"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/cli/doctor"
	"github.com/penstock-go/penstock/internal/driver/cuda"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/driver/verbs"
	"github.com/penstock-go/penstock/internal/driver/verbs/verbstest"
	"github.com/penstock-go/penstock/internal/host/pci"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/linktest"
	"github.com/penstock-go/penstock/internal/link/rdmalink"
	"github.com/penstock-go/penstock/stages"
)

// Each case changes a machine that has three NICs: an emulated one, one far from the GPU, and one near it, in that order.
func TestDoctorPredictsWhatTheLinkChooses(t *testing.T) {
	type machine struct {
		gpu       *cudatest.Mock
		far, near *verbstest.NIC
		choice    doctor.Choice
	}
	type faults = map[verbstest.Method]verbstest.Fault
	for name, c := range map[string]struct {
		change     func(*machine)
		port, mode string
	}{
		"everything works":      {func(*machine) {}, "near:1", link.DMABuf},
		"host memory":           {func(m *machine) { m.choice.Host = true }, "far:1", link.Host},
		"a named NIC":           {func(m *machine) { m.choice.Device = "far" }, "far:1", link.DMABuf},
		"nearest port is down":  {func(m *machine) { m.near.Ports[0].Attr.State = verbs.PortDown }, "far:1", link.DMABuf},
		"NIC without dma-buf":   {func(m *machine) { m.near.NoDMABuf = true }, "near:1", link.PeerMem},
		"GPU without dma-buf":   {func(m *machine) { m.gpu.Attributes[cuda.DMABuf] = 0 }, "near:1", link.PeerMem},
		"GPU without GPUDirect": {func(m *machine) { m.gpu.Attributes[cuda.GPUDirect] = 0 }, "near:1", link.Staged},
		"dma-buf writes are lost": {
			func(m *machine) { m.near.Faults = faults{verbstest.DMABuf: verbstest.Silent} }, "near:1", link.PeerMem,
		},
		"only one NIC has the GID index": {func(m *machine) {
			m.near.Ports[0].GIDs, m.choice.GIDIndex = m.near.Ports[0].GIDs[:2], new(3)
		}, "far:1", link.DMABuf},
		"no NIC is direct": {func(m *machine) {
			m.near.NoDMABuf, m.near.NoPeerMem, m.far.NoDMABuf, m.far.NoPeerMem = true, true, true, true
		}, "near:1", link.Staged},
		"only the farther NIC is direct": {
			func(m *machine) { m.near.NoDMABuf, m.near.NoPeerMem = true, true }, "far:1", link.DMABuf,
		},
	} {
		t.Run(name, func(t *testing.T) {
			at, soft := rdmalink.TwoSockets(t), verbstest.NewNIC("soft", "192.0.2.1")
			m := &machine{gpu: cudatest.Install(t), far: verbstest.NewNIC("far", "192.0.2.2"), near: verbstest.NewNIC("near", "192.0.2.3")}
			soft.Attr.Emulated, soft.NoDMABuf, soft.NoPeerMem = true, true, true
			m.far.Attr.PCIAddress, m.near.Attr.PCIAddress = at[pci.SYS], at[pci.PIX]
			c.change(m)
			device := verbstest.Install(t, soft, m.far, m.near).AttachGPU(t, verbstest.GPUOptions{})

			predicted := doctor.Diagnose(doctor.Gather(t.Context(), (*rdmalink.System)(), m.choice, doctor.Ask)).BestPath
			port := regexp.MustCompile(`through (\w+:\d)`).FindStringSubmatch(predicted.Why)
			if port == nil || port[1] != c.port || predicted.Consumer != c.mode {
				t.Errorf("doctor predicts %v (%s), want %s on %s", predicted, predicted.Why, c.mode, c.port)
			}

			memory := device.Memory()
			if m.choice.Host {
				memory = gpu.Host
			}
			o := link.Options{Device: m.choice.Device, GIDIndex: m.choice.GIDIndex}
			path := linktest.Connected(t, linktest.Setup{Kind: rdmalink.Kind, From: memory, To: memory, Producer: o, Consumer: o}, 2, 64).Path
			got, want := fmt.Sprint([]string{path.ProducerNIC, path.Producer, path.ConsumerNIC, path.Consumer}), fmt.Sprint([]string{c.port, c.mode, c.port, c.mode})
			if got != want {
				t.Errorf("the link chose %s, want %s", got, want)
			}

			// CheckDirect reads the real /sys, where the mock NICs have no distance, so it is given the port.
			if direct, err := stages.CheckDirect(t.Context(), device, c.port); !m.choice.Host && cmp.Or(direct.Mode, link.Staged) != c.mode {
				t.Errorf("CheckDirect gives %v, %v; want %s", direct, err, c.mode)
			}
		})
	}
}
