package telemetry

import (
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"

	"go.opentelemetry.io/otel/attribute"

	"github.com/penstock-go/penstock/internal/driver/nvml"
)

var (
	gpuLoad    = metric{"penstock.gpu.utilization", "1", "The fraction of time in which any process ran a kernel on the GPU."}
	gpuUsed    = metric{"penstock.gpu.memory.used", "By", "The GPU's memory in use, by all processes."}
	gpuSize    = metric{"penstock.gpu.memory.size", "By", "The GPU's total memory."}
	bar1Used   = metric{"penstock.gpu.bar1.used", "By", "Bytes in use of BAR1, the PCIe window through which NICs reach the GPU's memory."}
	bar1Size   = metric{"penstock.gpu.bar1.size", "By", "The size of BAR1."}
	gpuTraffic = metric{"penstock.gpu.pcie", "By/s", "The whole GPU's PCIe traffic, sampled over 20 ms."}
	portEvents = metric{"penstock.port.events", "{event}", "An RDMA port's retry, error and congestion counters, under its driver's names."}
)

// hardware reads the metrics of the GPU and the RDMA ports. A value that cannot be read is omitted, not reported as zero.
type hardware struct {
	uuid  string
	ports string // the sysfs directory of the RDMA NICs

	open sync.Once
	gpu  *nvml.Device
}

// errorCounter matches the names of drivers' retry, error and congestion counters.
var errorCounter = regexp.MustCompile(`(?i)err|retr|timeout|seq|rnr|nak|dup|out_of|discard|drop|downed|cnp|ecn|wait`)

func (h *hardware) addTo(b *builder) {
	h.addGPU(b)
	paths, _ := filepath.Glob(filepath.Join(h.ports, "*", "ports", "*", "*counters", "*"))
	seen := map[[2]string]bool{}
	for _, path := range paths {
		parts := strings.Split(path, string(filepath.Separator))
		parts = parts[len(parts)-5:]
		port, name := parts[0]+":"+parts[2], parts[4]
		if !errorCounter.MatchString(name) || seen[[2]string{port, name}] {
			continue
		}
		text, _ := os.ReadFile(path)
		if n, err := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64); err == nil {
			seen[[2]string{port, name}] = true
			b.count(portEvents, float64(n), attribute.String("port", port), attribute.String("counter", name))
		}
	}
}

func (h *hardware) addGPU(b *builder) {
	if h.uuid != "" {
		h.open.Do(func() { h.gpu, _ = nvml.Open(h.uuid) }) // `penstock doctor` says why not
	}
	if h.gpu == nil {
		return
	}
	which := attribute.String("gpu", h.uuid)
	if u, err := h.gpu.Utilization(); err == nil {
		b.gauge(gpuLoad, u.Kernels, which)
	}
	if u, err := h.gpu.Memory(); err == nil {
		b.gauge(gpuUsed, float64(u.Used), which)
		b.gauge(gpuSize, float64(u.Total), which)
	}
	if u, err := h.gpu.BAR1(); err == nil {
		b.gauge(bar1Used, float64(u.Used), which)
		b.gauge(bar1Size, float64(u.Total), which)
	}
	if t, err := h.gpu.Throughput(); err == nil {
		b.gauge(gpuTraffic, float64(t.Received), which, attribute.String("direction", "in"))
		b.gauge(gpuTraffic, float64(t.Sent), which, attribute.String("direction", "out"))
	}
}
