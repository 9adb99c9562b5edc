package doctor

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/penstock-go/penstock/internal/base/size"
	"github.com/penstock-go/penstock/internal/host/pci"
	"github.com/penstock-go/penstock/internal/link/gpudirect"
	"github.com/penstock-go/penstock/internal/link/rdmalink"
	"github.com/penstock-go/penstock/rdma"
)

const (
	fixDriver    = "install NVIDIA's driver with its open kernel modules (from NVIDIA's CUDA repository: sudo apt-get install nvidia-open; before Turing: cuda-drivers), and reboot"
	fixReinstall = "reinstall NVIDIA's driver, so that its libraries and its kernel module have the same version, and reboot"
	fixBusyGPU   = "end the process that has filled the GPU's memory or holds the GPU in exclusive mode (nvidia-smi lists it)"
	fixCgo       = "use a Linux build of penstock with cgo (CGO_ENABLED=1)"
)

func (d *diagnosis) checkGPUs() {
	if d.Choice.Host {
		d.ok("gpu", "not checked: --memory host keeps rings in host memory")
		return
	}
	if len(d.pairings) == 0 {
		d.checkNoGPU()
		return
	}
	cuda := d.pairings[0].gpu.Driver
	versions := fmt.Sprintf("CUDA %d.%d, Linux %s", cuda/1000, cuda%1000/10, d.host.Kernel)
	if d.host.Flavour != "" {
		d.ok("gpu.driver", "driver %s with the %s kernel module, %s", d.host.Driver, d.host.Flavour, versions)
	} else {
		d.add("gpu.driver", Unknown, fmt.Sprintf("driver %s, %s; /proc/driver/nvidia/version does not say whether the kernel module is open or proprietary", cmp.Or(d.host.Driver, "of unknown version"), versions),
			"on the host, run modinfo -F license nvidia, which prints Dual MIT/GPL for the open module")
	}
	if d.CUDA.NVMLError != "" && !d.pairings[0].gpu.Integrated {
		d.add("gpu.nvml", Unknown, d.CUDA.NVMLError+"; without NVML, only the amount of BAR1 in use is unknown", "check that nvidia-smi works here; in a container, set NVIDIA_DRIVER_CAPABILITIES=compute,utility")
	}
	for _, g := range d.CUDA.GPUs {
		if g.Error != "" && d.Choice.allowsGPU(g) {
			d.add(fmt.Sprintf("gpu%d.open", g.Index), Warn, g.Error, fixBusyGPU)
		}
	}
	for _, r := range d.pairings {
		d.checkGPU(r)
	}
}

func (d *diagnosis) checkNoGPU() {
	onBus := pci.Find(d.tree, "0x10de", "0x03")
	reason := strings.TrimPrefix(d.CUDA.Error, "no usable GPU: ")
	reason, _, _ = strings.Cut(reason, ": install ") // drop the error's own advice, as the fixes below are more specific
	o := gpudirect.Obstacle{Found: reason, Fix: fixReinstall}
	switch {
	case d.CUDA.Crash != "":
		o.Found = "listing the GPUs with libcuda.so.1 failed: " + d.CUDA.Crash
	case d.Choice.GPU != nil && *d.Choice.GPU >= len(d.CUDA.GPUs) && len(d.CUDA.GPUs) > 0:
		o = gpudirect.Obstacle{Found: fmt.Sprintf("there is no GPU %d", *d.Choice.GPU), Fix: fmt.Sprintf("choose from --memory gpu:0 to gpu:%d", len(d.CUDA.GPUs)-1)}
	case len(d.CUDA.GPUs) > 0:
		for _, g := range d.CUDA.GPUs {
			if d.Choice.allowsGPU(g) {
				o = gpudirect.Obstacle{Found: g.Error, Fix: fixBusyGPU}
			}
		}
	case len(onBus) == 0 && d.host.Driver == "":
		o = gpudirect.Obstacle{Found: "no NVIDIA GPU was found, so rings will be in host memory", Fix: "for rings on a GPU, use a machine with a data-centre or professional NVIDIA GPU", Hardware: true}
		if !d.Choice.NeedGPU {
			d.addObstacles("gpu", Warn, gpudirect.Obstacles{o})
			return
		}
	case strings.Contains(reason, "cgo"):
		o.Fix = fixCgo
	case d.host.Driver == "":
		o.Found, o.Fix = "an NVIDIA GPU is at "+onBus[0].Address+", but NVIDIA's kernel module is not loaded", fixDriver
		if driver := onBus[0].Driver(); driver != "" {
			o.Found += ", and the GPU is bound to the driver " + driver
		}
	case d.process.container != "" && !d.tree.Exists("/dev/nvidiactl"):
		o.Found = "the host has NVIDIA's driver " + d.host.Driver + ", but this container has no GPU (/dev/nvidiactl is missing)"
		o.Fix = "give the container a GPU (docker: --gpus all, with the NVIDIA Container Toolkit on the host; Kubernetes: the resource nvidia.com/gpu: 1)"
	case strings.Contains(reason, "CUDA_VISIBLE_DEVICES") || strings.Contains(reason, "(CUDA error 100)"):
		o.Fix = "unset CUDA_VISIBLE_DEVICES, and check that nvidia-smi lists a GPU"
	}
	d.noGPU = gpudirect.Obstacles{o}
	d.addObstacles("gpu", Fail, d.noGPU)
}

func (d *diagnosis) exportObstacles(g *GPU) gpudirect.Obstacles {
	if g.ExportError != "" {
		return gpudirect.Obstacles{{Found: "the driver claims to support dma-buf, but exporting one failed: " + g.ExportError, Fix: fixReinstall}}
	}
	return d.host.ExportObstacles(g.Info)
}

func (d *diagnosis) checkGPU(r pairing) {
	const attribute = "CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED"
	g, id := r.gpu, fmt.Sprintf("gpu%d.", r.gpu.Index)
	name := fmt.Sprintf("%s (%s, compute %d.%d, %s)", g.Name, size.String(g.Bytes), g.Compute/10, g.Compute%10, g.PCIAddress)
	d.checkKernels(id+"kernels", g)
	unsupported := gpudirect.GPUObstacles(g.Info)
	switch {
	case g.Integrated:
		d.addObstacles(id+"gpudirect", severity(d.best.zeroCopy()), unsupported)
		return
	case unsupported != nil:
		unsupported[0].Found += "; CUDA reports this in " + attribute + "; a program that registers its memory anyway gets \"bad address\", or " + rdma.LocalProtection.Error()
		d.addObstacles(id+"gpudirect", severity(d.best.zeroCopy()), unsupported)
	case g.Driver < 11030 && !r.zeroCopy():
		d.add(id+"gpudirect", Unknown, name+": a driver before CUDA 11.3 does not report whether a GPU supports GPUDirect RDMA; data-centre and professional GPUs do",
			"make the changes listed above, and run penstock doctor again; its trial gives the answer")
	default:
		d.ok(id+"gpudirect", "%s has GPUDirect RDMA", name)
	}
	if unsupported == nil {
		if o := d.exportObstacles(g); o == nil {
			d.ok(id+"dmabuf", "the GPU exported a dma-buf of %s", size.String(rdmalink.TrialBytes))
		} else if o.Hardware() {
			d.add(id+"dmabuf", Warn, "dmabuf is not possible with this GPU: "+o.Found(), "use peermem, which is also zero-copy: see card.peermem")
		} else {
			d.addObstacles(id+"dmabuf", severity(r.zeroCopy()), o)
		}
		d.checkBAR1(id+"bar1", g)
	}

	now, device, slot := d.device(g.PCIAddress).Links()
	if g.Link.Width > 0 && now.Width == 0 {
		now, device = pci.Link{Generation: g.Link.Generation, Width: g.Link.Width}, pci.Link{Generation: g.Link.MaxGeneration, Width: g.Link.MaxWidth}
	}
	// An idle GPU lowers its link speed, so report the generation that it would use under load.
	now.Generation = min(device.Generation, cmp.Or(slot.Generation, g.Link.MaxGeneration, device.Generation))
	d.checkLink(id+"link", now, device)
}

// checkKernels reports a GPU or a driver that cannot load Penstock's kernels, which are PTX 6.3 for sm_60.
func (d *diagnosis) checkKernels(id string, g *GPU) {
	const without = "; frames can still reach the GPU, but test patterns, --verify, doctor --peer and the stages that compute there will fail"
	switch {
	case g.Compute < 60:
		d.add(id, Warn, fmt.Sprintf("Penstock's kernels need Pascal (compute 6.0) or later, and this GPU has compute %d.%d%s", g.Compute/10, g.Compute%10, without),
			"use a newer GPU, or keep rings in host memory (--memory host)")
	case g.Driver < 10000:
		d.add(id, Warn, "Penstock's kernels need driver 410 (CUDA 10.0) or later"+without, fixDriver)
	}
}

func (d *diagnosis) checkBAR1(id string, g *GPU) {
	const frame = 3840 * 2160 * 3 / 2 // 4K video in NV12
	total, free := int(g.BAR1.Total), int(g.BAR1.Total-g.BAR1.Used)
	text := fmt.Sprintf("BAR1, through which a NIC reaches the GPU, is %s, with %s free", size.String(total), size.String(free))
	if total == 0 {
		total = d.device(g.PCIAddress).BAR1()
		free, text = total-gpudirect.BAR1Reserved, "BAR1, through which a NIC reaches the GPU, is "+size.String(total)
	}
	switch {
	case total == 0:
		d.add(id, Unknown, "neither NVML nor sysfs gives the size of BAR1", "run nvidia-smi -q -d MEMORY on the host")
	case free >= 512<<20:
		d.ok(id, "%s", text)
	case total > 512<<20:
		d.add(id, Warn, text, "end the processes that have registered the rest of BAR1, or keep rings small (--slots)")
	default:
		d.add(id, Warn, fmt.Sprintf("%s: all zero-copy rings together can hold at most %d frames of 4K video", text, max(free, 0)/frame), "keep rings small (--slots), or "+gpudirect.FixBAR1)
	}
}

func (d *diagnosis) checkLink(id string, now, device pci.Link) {
	switch {
	case now.Width == 0 || device.Width == 0:
		d.add(id, Unknown, "the PCIe link is not visible from here", "run sudo lspci -vv on the host, and read LnkSta")
	case now.Width < device.Width || now.Generation < device.Generation:
		d.add(id, Warn, fmt.Sprintf("%v, although the device supports %v", now, device), fmt.Sprintf("if that is too slow, reseat the device, or move it to a PCIe %d slot with %d lanes", device.Generation, device.Width))
	default:
		d.ok(id, "%v", now)
	}
}
