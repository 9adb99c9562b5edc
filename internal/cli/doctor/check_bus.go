package doctor

import (
	"fmt"
	"strings"

	"github.com/penstock-go/penstock/internal/host/pci"
	"github.com/penstock-go/penstock/internal/link/gpudirect"
)

const sectionBus = "Between them"

// checkBus looks at what lies between each GPU and its best port.
func (e *exam) checkBus() {
	for _, r := range e.routes {
		if r.port == nil || r.gpu.Integrated {
			continue
		}
		for i, p := range e.ports {
			d := pci.Between(e.device(r.gpu.PCIAddress), e.device(p.PCIAddress))
			e.Topology = append(e.Topology, Pair{fmt.Sprintf("gpu:%d", r.gpu.Index), p.Name(), d.String(), r.port == &e.ports[i]})
		}
		if r.port.Emulated || gpudirect.GPUObstacles(r.gpu.Info) != nil {
			continue
		}
		id := fmt.Sprintf("gpu%d.", r.gpu.Index)
		virtual := e.process.virtual || r.gpu.Virtualization == "passthrough" || r.gpu.Virtualization == "vgpu"
		switch text := fmt.Sprintf("%v to %s, across %s", r.distance, r.port.Name(), r.distance.Meaning()); {
		case r.distance == pci.Unknown:
			e.add(id+"distance", Unknown, r.distance.Meaning(), "see nvidia-smi topo -m on the host")
		case virtual:
			e.add(id+"distance", Unknown, fmt.Sprintf("%v to %s in this virtual machine, whose bus need not be the real one", r.distance, r.port.Name()), "see nvidia-smi topo -m on the host")
		case r.distance > pci.PXB:
			e.add(id+"distance", Warn, text, "for full speed, put the NIC and the GPU under one PCIe switch (the server's manual shows which slots share one); doctor --peer measures the rate")
		default:
			e.ok(id+"distance", "%s", text)
		}
		// Where memory registers but is not reached, these two are the suspects.
		suspect := false
		for _, mode := range gpudirect.Modes {
			fault, _ := e.trial(r.gpu, r.port, mode)
			suspect = suspect || fault != nil && fault.Cause == gpudirect.Probe && !r.direct()
		}
		e.checkACS(id+"acs", r, virtual, severity(!suspect))
		e.checkIOMMU(id+"iommu", r, severity(!suspect))
	}
}

func (e *exam) checkACS(id string, r route, virtual bool, status Status) {
	ports := pci.SwitchPorts(e.device(r.gpu.PCIAddress), e.device(r.port.PCIAddress))
	var on, commands []string
	unread := 0
	for _, p := range ports {
		if redirects, known := p.Redirects(); !known {
			unread++
		} else if redirects {
			on, commands = append(on, p.Address), append(commands, "sudo setpci -s "+p.Address+" ECAP_ACS+0x6.w=0000")
		}
	}
	switch {
	case virtual:
		e.add(id, Unknown, "a virtual machine cannot see the host's ACS, and needs it on for its isolation", "for full speed, have the host turn on ATS in the NIC (mlxconfig: ATS_ENABLED=true)")
	case len(on) > 0:
		e.add(id, status, "ACS on "+strings.Join(on, " and ")+" sends peer-to-peer traffic through the CPU, which slows or stops it",
			"unless this host runs virtual machines with these devices, turn ACS off in the firmware, or until the next boot: "+strings.Join(commands, "; "))
	case unread > 0:
		e.add(id, Unknown, fmt.Sprintf("only root can read whether ACS is on at the %d switch ports between them", unread), "run sudo penstock doctor on the host")
	case r.distance == pci.Unknown:
		e.add(id, Unknown, "the bridges between them cannot be seen", "run sudo penstock doctor on the host")
	case len(ports) == 0:
		e.ok(id, "no switch joins them, so ACS has nothing to divert")
	default:
		e.ok(id, "ACS diverts nothing at the %d switch ports between them", len(ports))
	}
}

func (e *exam) checkIOMMU(id string, r route, status Status) {
	const fix = "add iommu=pt to the kernel's command line (GRUB_CMDLINE_LINUX in /etc/default/grub, then sudo update-grub), and reboot"
	switch kind := e.device(r.port.PCIAddress).IOMMU(); {
	case kind == "identity":
		e.ok(id, "the IOMMU passes the addresses of %s through", r.port.Name())
	case kind != "" && r.direct():
		e.ok(id, "the IOMMU translates the addresses of %s (%s), and the trial passed all the same", r.port.Name(), kind)
	case kind != "":
		e.add(id, status, fmt.Sprintf("the IOMMU translates the addresses of %s (%s), which can block its way to the GPU", r.port.Name(), kind), fix)
	case r.distance == pci.Unknown:
		e.add(id, Unknown, "the NIC's IOMMU group cannot be seen", "run penstock doctor on the host")
	case len(e.tree.List("/sys/class/iommu")) == 0:
		e.ok(id, "the IOMMU is off")
	default:
		e.add(id, Unknown, "an IOMMU is on, and this kernel does not say whether it translates", "unless /proc/cmdline has it, "+fix)
	}
}
