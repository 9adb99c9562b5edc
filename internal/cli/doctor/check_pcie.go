package doctor

import (
	"fmt"
	"strings"

	"github.com/penstock-go/penstock/internal/host/pci"
	"github.com/penstock-go/penstock/internal/link/gpudirect"
)

const sectionPCIe = "PCIe path between GPU and NIC"

// checkPCIe checks the PCIe path between each GPU and its best port.
func (d *diagnosis) checkPCIe() {
	for _, r := range d.pairings {
		if r.port == nil || r.gpu.Integrated {
			continue
		}
		for _, p := range d.ports {
			distance := pci.Between(d.device(r.gpu.PCIAddress), d.device(p.PCIAddress))
			d.Topology = append(d.Topology, Pair{fmt.Sprintf("gpu:%d", r.gpu.Index), p.Name(), distance.String(), r.port == p})
		}
		if r.port.Emulated || gpudirect.GPUObstacles(r.gpu.Info) != nil {
			continue
		}
		id := fmt.Sprintf("gpu%d.", r.gpu.Index)
		virtual := d.process.virtual || r.gpu.Virtualization == "passthrough" || r.gpu.Virtualization == "vgpu"
		switch text := fmt.Sprintf("%v to %s, across %s", r.distance, r.port.Name(), r.distance.Meaning(d.host.Grace)); {
		case r.distance == pci.Unknown:
			d.add(id+"distance", Unknown, r.distance.Meaning(d.host.Grace), "run nvidia-smi topo -m on the host")
		case virtual:
			d.add(id+"distance", Unknown, fmt.Sprintf("%v to %s in this virtual machine, whose PCIe topology may differ from the real one", r.distance, r.port.Name()), "run nvidia-smi topo -m on the host")
		case r.distance == pci.SYS || r.distance > pci.PXB && !d.host.Grace:
			d.add(id+"distance", Warn, text, "for full speed, "+d.host.FixPlacement()+"; until then --rdma-mode staged may be faster, which penstock bench --compare measures")
		default:
			d.ok(id+"distance", "%s", text)
		}
		// If memory registers but the NIC cannot reach it, ACS and the IOMMU are the likely causes.
		probeFailed := false
		for _, mode := range gpudirect.DirectModes {
			fault, _ := d.trial(r.gpu, r.port, mode)
			probeFailed = probeFailed || fault != nil && fault.Cause == gpudirect.Probe && !r.zeroCopy()
		}
		d.checkACS(id+"acs", r, virtual, severity(!probeFailed))
		d.checkIOMMU(id+"iommu", r, severity(!probeFailed))
	}
}

func (d *diagnosis) checkACS(id string, r pairing, virtual bool, status Status) {
	ports := pci.SwitchPorts(d.device(r.gpu.PCIAddress), d.device(r.port.PCIAddress))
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
		d.add(id, Unknown, "a virtual machine cannot read the host's ACS settings, and ACS must stay on to isolate it", "for full speed, turn on ATS in the NIC, from the host (mlxconfig: ATS_ENABLED=true)")
	case len(on) > 0:
		d.add(id, status, "ACS on "+strings.Join(on, " and ")+" sends peer-to-peer traffic through the CPU, which slows or stops it",
			"unless this host runs virtual machines with these devices, turn ACS off in the firmware, or until the next boot: "+strings.Join(commands, "; "))
	case unread > 0:
		d.add(id, Unknown, fmt.Sprintf("only root can read whether ACS is on at the %d switch ports between the GPU and the NIC", unread), "run sudo penstock doctor on the host")
	case r.distance == pci.Unknown:
		d.add(id, Unknown, "the PCI bridges between the GPU and the NIC are not visible from here", "run sudo penstock doctor on the host")
	case len(ports) == 0:
		d.ok(id, "the GPU and the NIC share no PCIe switch, so ACS does not matter")
	default:
		d.ok(id, "ACS does not redirect traffic at the %d switch ports between the GPU and the NIC", len(ports))
	}
}

func (d *diagnosis) checkIOMMU(id string, r pairing, status Status) {
	const fix = "add iommu=pt to the kernel's command line (GRUB_CMDLINE_LINUX in /etc/default/grub, then sudo update-grub), and reboot"
	switch kind := d.device(r.port.PCIAddress).IOMMU(); {
	case kind == "identity":
		d.ok(id, "the IOMMU is in pass-through mode for %s", r.port.Name())
	case kind != "" && r.zeroCopy():
		d.ok(id, "the IOMMU translates the addresses of %s (%s), but the trial passed", r.port.Name(), kind)
	case kind != "":
		d.add(id, status, fmt.Sprintf("the IOMMU translates the addresses of %s (%s), which can block its access to the GPU", r.port.Name(), kind), fix)
	case r.distance == pci.Unknown:
		d.add(id, Unknown, "the NIC's IOMMU group is not visible from here", "run penstock doctor on the host")
	case len(d.tree.List("/sys/class/iommu")) == 0:
		d.ok(id, "the IOMMU is off")
	default:
		d.add(id, Unknown, "an IOMMU is on, and this kernel does not report whether it translates addresses", "unless /proc/cmdline already has iommu=pt, "+fix)
	}
}
