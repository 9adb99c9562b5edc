package gpudirect

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/rdma"
)

// TrialBytes is how much a trial writes in each direction: enough to span many packets, and many pages of BAR1.
const TrialBytes = 1 << 20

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

// Try runs a trial of a mode. It registers a buffer, and connects the port to itself. It then writes random bytes into the
// buffer and other bytes out of it, and checks both. If gidIndex is nil, it uses the port's best GID.
func Try(ctx context.Context, memory gpu.Memory, mode, port string, gidIndex *int) (err error) {
	buffer, err := memory.Alloc(TrialBytes)
	if err != nil {
		return err
	}
	p, domain, err := OpenDomain(port)
	if err != nil {
		return errors.Join(err, buffer.Free())
	}
	defer func() {
		closeErr := p.Close()
		if closeErr == nil { // otherwise the NIC may still use the buffer, so it must not be freed
			closeErr = buffer.Free()
		}
		err = cmp.Or(err, closeErr)
	}()
	var gid rdma.GID
	info, err := p.Info()
	if err == nil && gidIndex != nil {
		gid, err = info.GID(*gidIndex)
	}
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
	write, err := connectLoopback(domain, gid)
	if err != nil {
		return err
	}

	scratch := gpu.WrapBytes(make([]byte, TrialBytes)).Span()
	rand.Read(host.Bytes())
	if err := write(ctx, host, region); err != nil {
		return probeError("into", err)
	}
	if memory.OnDevice() {
		err = memory.Device().FlushRemoteWrites()
	}
	if err = cmp.Or(err, gpu.Copy(scratch, buffer.Span())); err != nil {
		return err
	}
	if !bytes.Equal(scratch.Bytes(), host.Bytes()) {
		return probeError("into", errWrongBytes)
	}

	rand.Read(scratch.Bytes())
	if err := gpu.Copy(buffer.Span(), scratch); err != nil {
		return err
	}
	if err := write(ctx, region, host); err != nil {
		return probeError("out of", err)
	}
	if !bytes.Equal(scratch.Bytes(), host.Bytes()) {
		return probeError("out of", errWrongBytes)
	}
	return nil
}

var errWrongBytes = errors.New("it completed, but its bytes did not arrive")

func probeError(direction string, err error) error {
	if _, fromNIC := errors.AsType[rdma.Status](err); !fromNIC && !errors.Is(err, errWrongBytes) {
		return err
	}
	return fmt.Errorf("%w (%s the buffer): %w", ErrProbe, direction, err)
}

// connectLoopback connects a port to itself. write copies a whole region, and returns when both ends have seen it complete.
func connectLoopback(domain *rdma.Domain, gid rdma.GID) (write func(ctx context.Context, from, to *rdma.Region) error, err error) {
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
