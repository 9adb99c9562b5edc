package rdmalink

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/host/pci"
	"github.com/penstock-go/penstock/internal/host/sysfs"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/gpudirect"
	"github.com/penstock-go/penstock/rdma"
)

// A ladder finds the most direct way in which a NIC can use one end's ring.
type ladder struct {
	buffer   *gpu.Buffer
	slots    int
	stepDown func(string)
}

// climb calls try with each mode that is worth it, best first, until one works. why is the reasons
// for which it came to staging, if it did.
func (l ladder) climb(port string, avoid []string, zeroCopy bool, try func(mode string) error) (mode, why string, err error) {
	if !l.buffer.Memory().OnDevice() {
		return link.Host, "", try(link.Host)
	}
	var reasons []string
	host := sync.OnceValue(func() gpudirect.Host { return gpudirect.ReadHost(sysfs.Open(systemRoot)) })
	mode = gpudirect.Climb(host, l.buffer.Memory().Device().Info(), port, func(mode string) error {
		if slices.Contains(avoid, mode) {
			return gpudirect.ErrProbe
		}
		return try(mode)
	}, func(reason string) {
		reasons = append(reasons, reason)
		l.stepDown(reason)
	})
	if mode != "" {
		return mode, "", nil
	}
	why = strings.Join(reasons, "; ")
	if zeroCopy {
		return "", "", fmt.Errorf("%w: %s", link.ErrNotZeroCopy, why)
	}
	return link.Staged, why, try(link.Staged)
}

func probeFailed(port, gpu string) string {
	return gpudirect.Obstacles{gpudirect.ProbeFailed(port, gpu, gpudirect.ErrProbe.Error())}.String()
}

// register registers the whole ring. If that fails for its size alone, it says what would fit.
func (l ladder) register(domain *rdma.Domain, mode string, use rdma.Use) (*rdma.Region, error) {
	region, err := register(domain, l.buffer, mode, use)
	const small = 64 << 10 // one page of BAR1
	if err == nil || mode == link.Host || l.buffer.Len() <= small || errors.Is(err, errors.ErrUnsupported) {
		return region, err
	}
	// Drivers give all sorts of errno for a full BAR1, so ask instead whether a little would register.
	start, trial := l.buffer.Memory().Wrap(l.buffer.Span().Addr(), small)
	if trial == nil {
		region, trial = register(domain, start, mode, use)
	}
	if trial != nil {
		return nil, err
	}
	device := l.buffer.Memory().Device()
	bar1 := pci.Device{Tree: sysfs.Open(systemRoot), Address: device.Info().PCIAddress}.BAR1()
	return nil, errors.Join(gpudirect.TooLarge(device.String(), l.buffer.Len(), l.slots, bar1), region.Close())
}

var register = gpudirect.Register

func isDirect(mode string) bool { return mode == link.DMABuf || mode == link.PeerMem }

// A stage is pinned memory that stands in for a GPU's, and the stream that copies between them.
type stage struct {
	buffer *gpu.Buffer
	region *rdma.Region
	stream *gpu.Stream
}

func newStage(domain *rdma.Domain, device *gpu.Device, bytes int, use rdma.Use) (*stage, error) {
	s := new(stage)
	var err error
	if s.buffer, err = device.Pinned().Alloc(bytes); err == nil {
		if s.region, err = register(domain, s.buffer, link.Staged, use); err == nil {
			s.stream, err = device.NewStream()
		}
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("stage frames for %v: %w", device, err), s.close())
	}
	return s, nil
}

// close waits for the copies. s may be nil.
func (s *stage) close() (err error) {
	if s == nil {
		return nil
	}
	if s.stream != nil {
		err = s.stream.Close()
	}
	return errors.Join(err, release(s.region, s.buffer))
}

// release frees a buffer, unless the NIC may still reach it. Either may be nil.
func release(region *rdma.Region, buffer *gpu.Buffer) error {
	if region != nil {
		if err := region.Close(); err != nil {
			return err
		}
	}
	if buffer != nil {
		return buffer.Free()
	}
	return nil
}
