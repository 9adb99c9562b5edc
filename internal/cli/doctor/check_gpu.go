package doctor

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/penstock-go/penstock/internal/base/size"
	"github.com/penstock-go/penstock/internal/host/pci"
	"github.com/penstock-go/penstock/internal/link/gpudirect"
	"github.com/penstock-go/penstock/rdma"
)

const (
	fixDriver    = "install NVIDIA's driver with its open kernel modules (from NVIDIA's CUDA repository: sudo apt-get install nvidia-open; before Turing: cuda-drivers), and reboot"
	fixReinstall = "reinstall NVIDIA's driver, so that its libraries and its kernel module are of one version, and reboot"
	fixCgo       = "use a Linux build of penstock with cgo (CGO_ENABLED=1)"
)

func (e *exam) checkGPUs() {
	if e.Choice.Host {
		e.ok("gpu", "not looked at: --memory host keeps rings in host memory")
		return
	}
	if len(e.routes) == 0 {
		e.checkNoGPU()
		return
	}
	cuda := e.routes[0].gpu.Driver
	versions := fmt.Sprintf("CUDA %d.%d, Linux %s", cuda/1000, cuda%1000/10, e.host.Kernel)
	switch {
	case e.host.Flavour != "":
		e.ok("gpu.driver", "driver %s with the %s kernel module, %s", e.host.Driver, e.host.Flavour, versions)
	default:
		e.add("gpu.driver", Unknown, fmt.Sprintf("driver %s, %s; /proc/driver/nvidia/version does not say which kernel module", cmp.Or(e.host.Driver, "of unknown version"), versions),
			"on the host, modinfo -F license nvidia gives Dual MIT/GPL for the open one")
	}
	if e.CUDA.NVMLError != "" && !e.routes[0].gpu.Integrated {
		e.add("gpu.nvml", Unknown, e.CUDA.NVMLError+"; only the use of BAR1 is unknown without it", "check that nvidia-smi works here; in a container, set NVIDIA_DRIVER_CAPABILITIES=compute,utility")
	}
	for _, g := range e.CUDA.GPUs {
		if g.Error != "" && e.Choice.allowsGPU(g) {
			e.blocked(fmt.Sprintf("gpu%d.open", g.Index), Warn, unopened(g))
		}
	}
	for _, r := range e.routes {
		e.checkGPU(r)
	}
}

func unopened(g GPU) gpudirect.Obstacles {
	return gpudirect.Obstacles{{Found: g.Error, Fix: "end the process that fills the GPU or holds it in exclusive mode (nvidia-smi lists it)"}}
}

func (e *exam) checkNoGPU() {
	onBus := pci.Find(e.tree, "0x10de", "0x03")
	reason := strings.TrimPrefix(e.CUDA.Error, "no usable GPU: ")
	reason, _, _ = strings.Cut(reason, ": install ") // the fixes here know more
	o := gpudirect.Obstacle{Found: reason, Fix: fixReinstall}
	switch {
	case e.CUDA.Crash != "":
		o.Found = "libcuda.so.1 was asked for its GPUs, and " + e.CUDA.Crash
	case e.Choice.GPU != nil && *e.Choice.GPU >= len(e.CUDA.GPUs) && len(e.CUDA.GPUs) > 0:
		o = gpudirect.Obstacle{Found: fmt.Sprintf("there is no GPU %d", *e.Choice.GPU), Fix: fmt.Sprintf("choose from --memory gpu:0 to gpu:%d", len(e.CUDA.GPUs)-1)}
	case len(e.CUDA.GPUs) > 0:
		for _, g := range e.CUDA.GPUs {
			if e.Choice.allowsGPU(g) {
				o = unopened(g)[0]
			}
		}
	case len(onBus) == 0 && e.host.Driver == "":
		o = gpudirect.Obstacle{Found: "no NVIDIA GPU was found, so rings live in host memory", Fix: "for rings on a GPU, use a machine with a data-centre or professional NVIDIA GPU", Hardware: true}
		if !e.Choice.NeedGPU {
			e.blocked("gpu", Warn, gpudirect.Obstacles{o})
			return
		}
	case strings.Contains(reason, "cgo"):
		o.Fix = fixCgo
	case e.host.Driver == "":
		o.Found, o.Fix = "an NVIDIA GPU is at "+onBus[0].Address+", but NVIDIA's kernel module is not loaded", fixDriver
		if holder := onBus[0].Driver(); holder != "" {
			o.Found += ", and " + holder + " holds it"
		}
	case e.process.container != "" && !e.tree.Exists("/dev/nvidiactl"):
		o.Found = "the host has NVIDIA's driver " + e.host.Driver + ", but this container has no GPU (/dev/nvidiactl is missing)"
		o.Fix = "give the container a GPU (docker: --gpus all, with the NVIDIA Container Toolkit on the host; Kubernetes: the resource nvidia.com/gpu: 1)"
	case strings.Contains(reason, "CUDA_VISIBLE_DEVICES") || strings.Contains(reason, "(CUDA error 100)"):
		o.Fix = "unset CUDA_VISIBLE_DEVICES, and check that nvidia-smi lists a GPU"
	}
	e.noGPU = gpudirect.Obstacles{o}
	e.blocked("gpu", Fail, e.noGPU)
}

func (e *exam) exportObstacles(g *GPU) gpudirect.Obstacles {
	if g.ExportError != "" {
		return gpudirect.Obstacles{{Found: "the driver claims dma-buf support, but: " + g.ExportError, Fix: fixReinstall}}
	}
	return e.host.ExportObstacles(g.Info)
}

func (e *exam) checkGPU(r route) {
	const attribute = "CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED"
	g, id := r.gpu, fmt.Sprintf("gpu%d.", r.gpu.Index)
	name := fmt.Sprintf("%s (%s, compute %d.%d, %s)", g.Name, size.String(g.Bytes), g.Compute/10, g.Compute%10, g.PCIAddress)
	never := gpudirect.GPUObstacles(g.Info)
	switch {
	case g.Integrated:
		e.blocked(id+"gpudirect", severity(e.best.direct()), never)
		return
	case never != nil:
		never[0].Found += "; the flag that says so is " + attribute + "; a program that tries anyway gets \"bad address\", or " + rdma.LocalProtection.Error()
		e.blocked(id+"gpudirect", severity(e.best.direct()), never)
	case g.Driver < 11030 && !r.direct():
		e.add(id+"gpudirect", Unknown, name+": a driver before CUDA 11.3 has no flag for GPUDirect RDMA; data-centre and professional GPUs have it",
			"make the changes above, and the trial will tell")
	default:
		e.ok(id+"gpudirect", "%s has GPUDirect RDMA", name)
	}
	if never == nil {
		if o := e.exportObstacles(g); o == nil {
			e.ok(id+"dmabuf", "it exported a dma-buf of %s", size.String(gpudirect.TrialBytes))
		} else if o.Hardware() {
			e.add(id+"dmabuf", Warn, "out of reach: "+o.Found(), "use peermem, which is as direct: see card.peermem")
		} else {
			e.blocked(id+"dmabuf", severity(r.direct()), o)
		}
		e.checkBAR1(id+"bar1", g)
	}

	now, device, slot := e.device(g.PCIAddress).Links()
	if g.Link.Width > 0 && now.Width == 0 {
		now, device = pci.Link{Generation: g.Link.Generation, Width: g.Link.Width}, pci.Link{Generation: g.Link.MaxGeneration, Width: g.Link.MaxWidth}
	}
	// An idle GPU slows its link, and speeds it up again under load.
	now.Generation = min(device.Generation, cmp.Or(slot.Generation, g.Link.MaxGeneration, device.Generation))
	e.checkLink(id+"link", now, device)
}

func (e *exam) checkBAR1(id string, g *GPU) {
	const frame = 3840 * 2160 * 3 / 2
	total, free := int(g.BAR1.Total), int(g.BAR1.Total-g.BAR1.Used)
	text := fmt.Sprintf("BAR1, through which a NIC reaches the GPU, is %s, with %s free", size.String(total), size.String(free))
	if total == 0 {
		total = e.device(g.PCIAddress).BAR1()
		free, text = total-gpudirect.BAR1Reserved, "BAR1, through which a NIC reaches the GPU, is "+size.String(total)
	}
	switch {
	case total == 0:
		e.add(id, Unknown, "neither NVML nor sysfs gives the size of BAR1", "see nvidia-smi -q -d MEMORY on the host")
	case free >= 512<<20:
		e.ok(id, "%s", text)
	case total > 512<<20:
		e.add(id, Warn, text, "end the processes that have registered the rest, or keep rings small (--slots)")
	default:
		e.add(id, Warn, fmt.Sprintf("%s: all direct rings together hold at most %d frames of 4K video", text, max(free, 0)/frame), "keep rings small (--slots), or "+gpudirect.FixBAR1)
	}
}

func (e *exam) checkLink(id string, now, device pci.Link) {
	switch {
	case now.Width == 0 || device.Width == 0:
		e.add(id, Unknown, "its PCIe link cannot be seen from here", "see LnkSta in sudo lspci -vv on the host")
	case now.Width < device.Width || now.Generation < device.Generation:
		e.add(id, Warn, fmt.Sprintf("%v, though it can do %v", now, device), fmt.Sprintf("if that is too slow, reseat it, or move it to a PCIe %d slot with %d lanes", device.Generation, device.Width))
	default:
		e.ok(id, "%v", now)
	}
}
