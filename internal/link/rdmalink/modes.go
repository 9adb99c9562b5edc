package rdmalink

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/host/hostmem"
	"github.com/penstock-go/penstock/internal/host/pci"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/gpudirect"
	"github.com/penstock-go/penstock/rdma"
)

// A ringMemory is one end's ring, as a NIC registers it.
type ringMemory struct {
	buffer *gpu.Buffer
	slots  int
}

// moveNear moves a ring in ordinary host memory to the NIC's NUMA node. Call it before registering, which pins the pages.
// A failure only costs speed, so it is ignored.
func (m ringMemory) moveNear(port *rdma.Port) {
	if info, err := port.Info(); err == nil && info.NUMANode >= 0 && m.buffer.Memory() == gpu.Host {
		_ = hostmem.MoveTo(m.buffer.Span().Bytes(), info.NUMANode)
	}
}

// register registers the whole ring. If that fails only because the ring is too large, the error says what would fit.
func (m ringMemory) register(domain *rdma.Domain, mode string, use rdma.Use) (*rdma.Region, error) {
	region, err := gpudirect.Register(domain, m.buffer, mode, use)
	if mode == link.PeerMem && (errors.Is(err, syscall.ENOMEM) || errors.Is(err, syscall.EPERM)) { // a full BAR1 may give these too
		if overLimit := gpudirect.CheckMemlock(system(), m.buffer.Len()); overLimit != nil {
			return nil, overLimit
		}
	}
	const small = 64 << 10 // one page of BAR1
	if err == nil || mode == link.Host || m.buffer.Len() <= small || errors.Is(err, errors.ErrUnsupported) {
		return region, err
	}
	// Drivers report a full BAR1 with many different errnos, so test instead whether a small part of the ring registers.
	start, smallErr := m.buffer.Memory().Wrap(m.buffer.Span().Addr(), small)
	if smallErr == nil {
		region, smallErr = gpudirect.Register(domain, start, mode, use)
	}
	if smallErr != nil {
		return nil, err
	}
	device := m.buffer.Memory().Device()
	bar1 := pci.Device{Tree: system(), Address: device.Info().PCIAddress}.BAR1()
	return nil, errors.Join(gpudirect.RingTooLarge(device.String(), m.buffer.Len(), m.slots, bar1), region.Close())
}

// A stagingBuffer is pinned host memory that the NIC uses in place of GPU memory, and the stream that copies between the two.
type stagingBuffer struct {
	buffer *gpu.Buffer
	region *rdma.Region
	stream *gpu.Stream
}

func newStagingBuffer(domain *rdma.Domain, o link.Options, device *gpu.Device, bytes int, use rdma.Use) (*stagingBuffer, error) {
	s := new(stagingBuffer)
	var err error
	if s.buffer, err = o.Alloc(device.Pinned(), bytes); err == nil {
		if s.region, err = gpudirect.Register(domain, s.buffer, link.Staged, use); err == nil {
			s.stream, err = device.SharedStream()
		}
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("create a staging buffer for %v: %w", device, err), s.close())
	}
	return s, nil
}

// close waits for the copies, and frees the buffer. s may be nil.
func (s *stagingBuffer) close() (err error) {
	if s == nil {
		return nil
	}
	if s.stream != nil {
		err = s.stream.Close()
	}
	return errors.Join(err, release(s.region, s.buffer))
}

// release deregisters a region and frees its buffer. Either may be nil. If deregistering fails, the NIC may still use the
// buffer, so it is not freed.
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
