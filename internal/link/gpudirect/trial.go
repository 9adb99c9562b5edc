package gpudirect

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/host/pci"
	"github.com/penstock-go/penstock/internal/host/sysfs"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/rdma"
)

// TrialBytes is what a trial writes each way: many packets, and many pages of BAR1.
const TrialBytes = 1 << 20

// Register registers a buffer in a mode: as host memory if that is host or staged.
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

// Nearest returns the ports in the order in which a stream on a GPU prefers them.
func Nearest(tree *sysfs.Tree, gpuAddress string, ports []rdma.PortInfo) []rdma.PortInfo {
	cost := func(p rdma.PortInfo) int {
		return pci.Between(pci.Device{Tree: tree, Address: gpuAddress}, pci.Device{Tree: tree, Address: p.PCIAddress}).Cost(p.Emulated)
	}
	return slices.SortedStableFunc(slices.Values(ports), func(a, b rdma.PortInfo) int { return cmp.Compare(cost(a), cost(b)) })
}

// Try registers a buffer in a mode. Then, through a connection from the port to itself, it writes
// random bytes into the buffer and other bytes out of it, and checks both. A zero gid is the port's best.
func Try(ctx context.Context, memory gpu.Memory, mode, port string, gid rdma.GID) (err error) {
	buffer, err := memory.Alloc(TrialBytes)
	if err != nil {
		return err
	}
	p, err := rdma.Open(port)
	if err != nil {
		return errors.Join(err, buffer.Free())
	}
	defer func() {
		if stuck := p.Close(); stuck == nil { // or else the NIC may still reach the buffer
			err = cmp.Or(err, buffer.Free())
		} else {
			err = cmp.Or(err, stuck)
		}
	}()
	domain, err := p.NewDomain()
	if err != nil {
		return err
	}
	region, err := Register(domain, buffer, mode, rdma.Target)
	if err != nil {
		return err
	}
	// The other end of each write is host memory, so that a fault in one direction cannot hide one in the other.
	host, err := domain.Alloc(TrialBytes, rdma.Target)
	if err != nil {
		return err
	}
	write, err := loop(domain, gid)
	if err != nil {
		return err
	}

	own := gpu.WrapBytes(make([]byte, TrialBytes)).Span()
	rand.Read(host.Bytes())
	if err := write(ctx, host, region); err != nil {
		return probeError("into", err)
	}
	if memory.OnDevice() {
		err = memory.Device().FlushRemoteWrites()
	}
	if err = cmp.Or(err, gpu.Copy(own, buffer.Span())); err != nil {
		return err
	}
	if !bytes.Equal(own.Bytes(), host.Bytes()) {
		return probeError("into", errWrongBytes)
	}

	rand.Read(own.Bytes())
	if err := gpu.Copy(buffer.Span(), own); err != nil {
		return err
	}
	if err := write(ctx, region, host); err != nil {
		return probeError("out of", err)
	}
	if !bytes.Equal(own.Bytes(), host.Bytes()) {
		return probeError("out of", errWrongBytes)
	}
	return nil
}

var errWrongBytes = errors.New("it completed, but its bytes did not arrive")

func probeError(direction string, err error) error {
	if _, fromCard := errors.AsType[rdma.Status](err); !fromCard && !errors.Is(err, errWrongBytes) {
		return err
	}
	return fmt.Errorf("%w (%s the buffer): %w", ErrProbe, direction, err)
}

// loop connects a port to itself. write returns once both ends have seen a whole region's write complete.
func loop(domain *rdma.Domain, gid rdma.GID) (write func(ctx context.Context, from, to *rdma.Region) error, err error) {
	var ends [2]*rdma.Conn
	for i := range ends {
		if ends[i], err = domain.NewConn(rdma.ConnConfig{SendDepth: 16, RecvDepth: 2, GID: gid}); err != nil {
			return nil, err
		}
	}
	sender, receiver := ends[0], ends[1]
	err = cmp.Or(sender.Connect(receiver.Endpoint()), receiver.Connect(sender.Endpoint()))
	return func(ctx context.Context, from, to *rdma.Region) error {
		if err := receiver.Expect(1); err != nil {
			return err
		}
		if err := sender.Write(0, rdma.Write{From: from, Len: from.Len(), To: to.Remote(), Notify: true}); err != nil {
			return err
		}
		for _, end := range ends {
			if _, err := end.Wait(ctx, make([]rdma.Completion, 1)); err != nil {
				return err
			}
		}
		return nil
	}, err
}
