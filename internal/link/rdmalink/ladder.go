package rdmalink

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/size"
	"github.com/penstock-go/penstock/rdma"
)

// A ladder finds the most direct way in which a card can use one end's ring.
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
	device := l.buffer.Memory().Device()
	info := device.Info()
	var reasons []string
	ruleOut := func(format string, args ...any) {
		reason := fmt.Sprintf(format, args...)
		reasons = append(reasons, reason)
		l.stepDown(reason)
	}

	direct := []string{link.DMABuf, link.PeerMem}
	switch {
	case info.Integrated:
		direct = nil
		ruleOut("%v (%s) shares the host's memory and has no GPUDirect RDMA; keep the ring in pinned memory to avoid a copy", device, info.Name)
	case !info.GPUDirect:
		direct = nil
		ruleOut("%v (%s) has no GPUDirect RDMA; that takes a data-centre or professional GPU", device, info.Name)
	}
	for _, mode := range direct {
		if mode == link.DMABuf && !info.DMABuf {
			ruleOut("no dmabuf: %v (%s) cannot export one; that takes NVIDIA's open kernel modules (515 or later), a Turing or later GPU and Linux 5.12", device, info.Name)
		} else if slices.Contains(avoid, mode) {
			ruleOut("no %s: %s", mode, probeFailed(port, device.String()))
		} else if err := try(mode); err != nil {
			ruleOut("no %s: %v", mode, err)
		} else {
			return mode, "", nil
		}
	}
	why = strings.Join(reasons, "; ")
	if zeroCopy {
		return "", "", fmt.Errorf("%w: %s", link.ErrNotZeroCopy, why)
	}
	return link.Staged, why, try(link.Staged)
}

func probeFailed(port, gpu string) string {
	return fmt.Sprintf("%s registered the memory of %s, but a probe write did not get through; "+
		"turn off ACS on the PCI bridges between them, and boot with iommu=pt", port, gpu)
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
	return nil, errors.Join(l.tooLarge(), region.Close())
}

// bar1Reserved is about what NVIDIA's driver keeps of BAR1 for itself.
const bar1Reserved = 32 << 20

func (l ladder) tooLarge() error {
	device := l.buffer.Memory().Device()
	fault := fmt.Sprintf("small buffers on %v register, but the ring of %s (%d slots) does not", device, size.String(l.buffer.Len()), l.slots)
	bar1 := bar1Size(device.Info().PCI)
	depth := (bar1 - bar1Reserved) / max(1, l.buffer.Len()/l.slots)
	switch {
	case bar1 == 0:
		return fmt.Errorf("%s: compare it with the free BAR1 that nvidia-smi -q shows, and use fewer slots", fault)
	case depth >= l.slots:
		return fmt.Errorf("%s: BAR1 is %s, so other registrations must be holding it (see nvidia-smi -q); use fewer slots", fault, size.String(bar1))
	case depth < 1:
		return fmt.Errorf("%s: BAR1 is %s, too small for one slot; enlarge it (Resizable BAR in the firmware)", fault, size.String(bar1))
	}
	return fmt.Errorf("%s: BAR1 is %s, in which a depth of %d would fit; use --slots %[3]d, or enlarge BAR1 (Resizable BAR in the firmware)",
		fault, size.String(bar1), depth)
}

// register registers a buffer: host memory if the mode is host or staged.
func register(domain *rdma.Domain, buffer *gpu.Buffer, mode string, use rdma.Use) (*rdma.Region, error) {
	addr := buffer.Span().Addr()
	switch mode {
	case link.DMABuf:
		file, offset, err := buffer.ExportDMABuf()
		if err != nil {
			return nil, err
		}
		defer file.Close()
		return domain.RegisterDMABuf(file, int64(offset), addr, buffer.Len(), use)
	case link.PeerMem:
		return domain.RegisterPeer(addr, buffer.Len(), use)
	}
	return domain.Register(addr, buffer.Len(), use)
}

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

// release frees a buffer, unless the card may still reach it. Either may be nil.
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
