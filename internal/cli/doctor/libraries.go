package doctor

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path"
	"regexp"
	"slices"
	"syscall"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/avcodec"
	"github.com/penstock-go/penstock/internal/driver/nvdec"
	"github.com/penstock-go/penstock/internal/driver/nvjpeg"
	"github.com/penstock-go/penstock/internal/driver/nvml"
	"github.com/penstock-go/penstock/internal/driver/verbs"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/gpudirect"
	"github.com/penstock-go/penstock/internal/link/rdmalink"
	"github.com/penstock-go/penstock/rdma"
)

// A Question is one request to a vendor's library. Exactly one of CUDA, Verbs, NVML, Decoders and Trials is set.
type Question struct {
	CUDA  bool
	Verbs bool
	NVML  *CUDA // the answer to CUDA, for NVML to add to
	// Decoders asks about the host's video decoder, and those of GPUs. Each answer adds one library to the last.
	Decoders bool
	GPUs     []int
	// Trials are run in order. They follow the user's Choice.
	Trials []Trial
	Choice Choice
}

// An Answer is one result of a question. Each trial has its own answer, so a crash loses only the later trials.
type Answer struct {
	CUDA  *CUDA  `json:",omitempty"`
	Verbs *Verbs `json:",omitempty"`
	Trial *Trial `json:",omitempty"`

	Decoders *Decoders `json:",omitempty"`
}

// An Asker gets a question answered. It returns an error if the code that answers crashed or hung.
type Asker func(ctx context.Context, q Question, answer func(Answer)) error

// Ask is the Asker that answers in this process.
func Ask(ctx context.Context, q Question, answer func(Answer)) error {
	switch {
	case q.CUDA:
		answer(Answer{CUDA: askCUDA()})
	case q.Verbs:
		answer(Answer{Verbs: askVerbs()})
	case q.NVML != nil:
		answer(Answer{CUDA: askNVML(*q.NVML)})
	case q.Decoders:
		askDecoders(q.GPUs, func(d Decoders) { answer(Answer{Decoders: &d}) })
	}
	for _, t := range q.Trials {
		t.Fault = gpudirect.FaultOf(runTrial(ctx, t, q.Choice))
		answer(Answer{Trial: &t})
	}
	return nil
}

func errorText(err error) string {
	if err == nil {
		return ""
	}
	return err.Error()
}

func askCUDA() *CUDA {
	n, err := gpu.Count()
	c := &CUDA{Error: errorText(err)}
	for i := range min(n, maxDevices) {
		device, err := gpu.Open(i)
		if err != nil {
			c.GPUs = append(c.GPUs, GPU{Info: gpu.Info{Index: i}, Error: err.Error()})
			continue
		}
		g := GPU{Info: device.Info()}
		if g.DMABuf {
			g.ExportError = errorText(tryExport(device))
		}
		c.GPUs = append(c.GPUs, g)
	}
	return c
}

func tryExport(device *gpu.Device) error {
	buffer, err := device.Memory().Alloc(rdmalink.TrialBytes)
	if err != nil {
		return err
	}
	file, _, err := buffer.ExportDMABuf()
	if err == nil {
		err = file.Close()
	}
	return errors.Join(err, buffer.Free())
}

// askNVML adds NVML's fields. A value that NVML lacks stays zero.
func askNVML(c CUDA) *CUDA {
	var err error
	if c.Driver, err = nvml.DriverVersion(); err != nil {
		c.NVMLError = err.Error()
		return &c
	}
	for i := range c.GPUs {
		g := &c.GPUs[i]
		device, err := nvml.Open(g.UUID)
		if err != nil {
			c.NVMLError = err.Error()
			continue
		}
		g.BAR1, _ = device.BAR1()
		g.Virtualization, _ = device.Virtualization()
		if link, err := device.Link(); err == nil {
			g.Link = link
		}
	}
	return &c
}

func askDecoders(gpus []int, answer func(Decoders)) {
	library := func(version string, err error) Library {
		if err != nil {
			return Library{Error: err.Error()}
		}
		return Library{Version: version}
	}
	d := Decoders{FFmpeg: library(avcodec.Version())}
	answer(d)
	for _, index := range gpus {
		device, err := gpu.Open(index)
		if err != nil {
			continue // as it opened a moment ago, it is busy
		}
		g := GPUDecoders{Index: index}
		for _, kind := range nvdec.Kinds {
			limits, err := nvdec.LimitsOf(device.Handle(), kind)
			if err != nil && g.Kinds == nil {
				g.NVDECError = err.Error()
				break
			}
			if limits != (nvdec.Limits{}) {
				g.Kinds = append(g.Kinds, VideoKind{kind.String(), limits})
			}
		}
		d.GPUs = append(d.GPUs, g)
		answer(d)
		d.GPUs[len(d.GPUs)-1].NVJPEG = library(nvjpeg.Version(nvjpeg.Target{Driver: device.Info().Driver, Context: device.Handle()}))
		answer(d)
	}
}

func askVerbs() *Verbs {
	driver, err := verbs.Current()
	if err != nil {
		return &Verbs{LibraryError: err.Error()}
	}
	ports, err := rdma.Ports()
	v := &Verbs{Error: errorText(err), Libraries: loadedVerbsLibrary()}
	for _, info := range ports[:min(len(ports), maxDevices)] {
		p := Port{PortInfo: info, PKeys: gpudirect.ReadPKeys(info), DMABuf: supportsDMABuf(driver, info.Device)}
		for _, g := range info.GIDs {
			p.GIDs = append(p.GIDs, GID(g))
		}
		v.Ports = append(v.Ports, p)
	}
	return v
}

var verbsLibrary = regexp.MustCompile(`(?m)/\S*/(libibverbs\.so|lib(mlx[45]|efa)\.so|lib\w+-rdmav\d+\.so)\S*$`)

// loadedVerbsLibrary returns the real file names of libibverbs and its providers, which include their versions.
func loadedVerbsLibrary() (names []string) {
	maps, _ := os.ReadFile("/proc/self/maps")
	for _, file := range verbsLibrary.FindAllString(string(maps), -1) {
		names = append(names, path.Base(file))
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// supportsDMABuf registers an invalid file descriptor, so it needs no GPU. Only a driver with dma-buf support gets far enough
// to return EBADF.
func supportsDMABuf(driver verbs.Driver, nic string) string {
	device, err := driver.Open(nic)
	if err != nil {
		return err.Error()
	}
	defer device.Close()
	domain, err := device.AllocPD()
	if err != nil {
		return err.Error()
	}
	defer domain.Close()
	region, err := domain.RegDMABuf(-1, 0, os.Getpagesize(), 0, verbs.LocalWrite)
	switch {
	case err == nil:
		region.Close()
		return "yes"
	case errors.Is(err, syscall.EBADF):
		return "yes"
	case errors.Is(err, syscall.EOPNOTSUPP), errors.Is(err, syscall.EPROTONOSUPPORT):
		return "no"
	}
	return err.Error()
}

func runTrial(ctx context.Context, t Trial, choice Choice) error {
	memory := gpu.Host
	if t.GPU >= 0 {
		device, err := gpu.Open(t.GPU)
		if err != nil {
			return err
		}
		memory = device.Memory()
	}
	ctx, cancel := context.WithTimeoutCause(ctx, link.SetupTimeout, fmt.Errorf("%w within %v", gpudirect.ErrProbe, link.SetupTimeout))
	defer cancel()
	return rdmalink.Try(ctx, memory, t.Port, t.Mode, choice.options())
}
