package gpudirect

import (
	"errors"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/rdma"
)

// Register registers a buffer in the given mode. The modes host and staged register it as host memory.
func Register(domain *rdma.Domain, buffer *gpu.Buffer, mode string, use rdma.Use) (*rdma.Region, error) {
	addr := buffer.Span().Addr()
	switch mode {
	case link.DMABuf:
		file, offset, err := buffer.ExportDMABuf()
		if err != nil {
			return nil, err
		}
		defer file.Close()
		return domain.RegisterDMABuf(file, offset, addr, buffer.Len(), use)
	case link.PeerMem:
		return domain.RegisterPeer(addr, buffer.Len(), use)
	}
	return domain.Register(addr, buffer.Len(), use)
}

// OpenDomain opens a port, and creates a protection domain on it. Closing the port closes the domain too.
func OpenDomain(name string) (*rdma.Port, *rdma.Domain, error) {
	port, err := rdma.Open(name)
	if err != nil {
		return nil, nil, err
	}
	domain, err := port.NewDomain()
	if err != nil {
		return nil, nil, errors.Join(err, port.Close())
	}
	return port, domain, nil
}
