package rdma

import (
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"syscall"

	"github.com/penstock-go/penstock/internal/driver/verbs"
	"github.com/penstock-go/penstock/internal/host/hostmem"
)

// A Domain is a protection domain: the peers of its connections can write to its target regions,
// and to nothing else. Give each peer that is not trusted with the others' memory its own.
type Domain struct {
	port    *Port
	pd      verbs.PD
	conns   family[*Conn]
	regions family[*Region]
	closing closeOnce
}

// NewDomain makes a protection domain.
func (p *Port) NewDomain() (*Domain, error) {
	return p.domains.add(func() (*Domain, error) {
		pd, err := p.device.AllocPD()
		if err != nil {
			return nil, wrap("make a protection domain on "+p.Name(), err)
		}
		return &Domain{port: p, pd: pd}, nil
	})
}

// Close closes the domain's connections, then its regions, then the domain.
func (d *Domain) Close() error {
	return d.closing.do(func() error {
		defer d.port.domains.remove(d)
		return errors.Join(d.conns.closeAll(), d.regions.closeAll(), wrap("close a protection domain", d.pd.Close()))
	})
}

// A Use says what a region is for. No peer can read a region of either use.
type Use int

// The uses of a region.
const (
	Source Use = iota // this side writes from it; peers cannot touch it
	Target            // peers may also write to it
)

// A Region is registered memory.
type Region struct {
	domain     *Domain
	mr         verbs.MR
	addr       uint64 // as requests name it, which for a dma-buf the library's own field is not
	size       int
	lkey, rkey uint32
	use        Use
	pages      verbs.Pages          // if the region owns its memory
	kept       atomic.Pointer[byte] // the caller's memory, as the garbage collector cannot see the NIC's use of it
	closed     atomic.Bool
	closing    closeOnce
}

// A Remote is what a peer needs in order to write to a region. Keep it from strangers.
type Remote struct {
	Addr uint64 `json:"addr,string"` // a string, since many JSON readers round above 2^53
	Size int    `json:"size"`
	Key  uint32 `json:"key"`
}

// Alloc maps and registers zeroed host memory, which [Region.Bytes] returns and Close frees.
func (d *Domain) Alloc(size int, use Use) (*Region, error) {
	pages, err := verbs.AllocPages(size)
	if err != nil {
		return nil, wrap("allocate "+inBytes(size), err)
	}
	r, err := d.register(pages.Addr(), size, use, pages, func(access verbs.Access) (verbs.MR, error) {
		return d.pd.RegMR(pages.Addr(), size, access)
	})
	if err != nil {
		return nil, errors.Join(wrapPinning(d.registering(size, "host memory"), err), pages.Free())
	}
	return r, nil
}

// Register registers host memory, which must stay mapped until the region is closed. For a Go slice,
// take the address from gpu.WrapBytes, which keeps it off the stack. The region then keeps it alive.
func (d *Domain) Register(addr uintptr, size int, use Use) (*Region, error) {
	r, err := d.register(addr, size, use, nil, func(access verbs.Access) (verbs.MR, error) {
		return d.pd.RegMR(addr, size, access)
	})
	if errors.Is(err, syscall.EFAULT) {
		err = fmt.Errorf("%w: the range is not all mapped host memory (a GPU's needs RegisterDMABuf or RegisterPeer)", err)
	}
	if err == nil {
		r.kept.Store(&hostmem.At(addr, 1)[0])
	}
	return r, wrapPinning(d.registering(size, "host memory"), err)
}

// RegisterPeer registers GPU memory by its device address, which takes a peer-memory kernel module
// such as nvidia-peermem. Try [Domain.RegisterDMABuf] first.
func (d *Domain) RegisterPeer(addr uintptr, size int, use Use) (*Region, error) {
	r, err := d.register(addr, size, use, nil, func(access verbs.Access) (verbs.MR, error) {
		return d.pd.RegMR(addr, size, access)
	})
	if errors.Is(err, syscall.EFAULT) {
		err = fmt.Errorf("%w: no peer-memory module took it; run modprobe nvidia-peermem, which needs MLNX_OFED or DOCA", err)
	}
	return r, wrap(d.registering(size, "GPU memory by peermem"), err)
}

// RegisterDMABuf registers size bytes from offset in a dma-buf, such as a GPU's driver exports.
// addr is the device address of that first byte. The file may be closed afterwards.
//
// If the NIC's driver or the kernel has no dma-buf support, the error is [errors.ErrUnsupported].
func (d *Domain) RegisterDMABuf(file *os.File, offset int, addr uintptr, size int, use Use) (*Region, error) {
	op := d.registering(size, "GPU memory by dma-buf")
	if page := uint64(os.Getpagesize()); offset < 0 || uint64(offset)%page != uint64(addr)%page {
		return nil, fmt.Errorf("rdma: %s: offset %#x and address %#x must be the same distance into a page", op, offset, addr)
	}
	raw, err := file.SyscallConn()
	if err != nil {
		return nil, wrap(op, err)
	}
	r, err := d.register(addr, size, use, nil, func(access verbs.Access) (mr verbs.MR, err error) {
		if closed := raw.Control(func(fd uintptr) {
			mr, err = d.pd.RegDMABuf(int(fd), uint64(offset), size, uint64(addr), access)
		}); closed != nil {
			return nil, closed
		}
		return mr, err
	})
	const notSupportedByExporter = syscall.Errno(524) // ENOTSUPP, which is meant to stay inside the kernel
	switch {
	case errors.Is(err, syscall.EOPNOTSUPP), errors.Is(err, syscall.EPROTONOSUPPORT):
		err = fmt.Errorf("%w: it takes Linux 5.12, rdma-core 34 and a NIC whose driver has dma-buf support", errors.ErrUnsupported)
	case errors.Is(err, notSupportedByExporter):
		err = fmt.Errorf("%w: the GPU's driver refuses peer-to-peer DMA with this NIC; put both under one PCI switch", err)
	}
	return r, wrap(op, err)
}

func (d *Domain) registering(size int, what string) string {
	return fmt.Sprintf("register %s of %s with %s", inBytes(size), what, d.port.Name())
}

func (d *Domain) register(addr uintptr, size int, use Use, own verbs.Pages, call func(verbs.Access) (verbs.MR, error)) (*Region, error) {
	if addr == 0 || size <= 0 || use != Source && use != Target {
		return nil, fmt.Errorf("invalid address %#x, size %d or use %d", addr, size, use)
	}
	return d.regions.add(func() (*Region, error) {
		var access verbs.Access
		if use == Target {
			access = verbs.LocalWrite | verbs.RemoteWrite
		}
		// Relaxed ordering is much faster across some PCIe roots, and a completion still covers all earlier writes.
		mr, err := call(access | verbs.RelaxedOrdering)
		if errors.Is(err, syscall.EINVAL) || errors.Is(err, syscall.EOPNOTSUPP) {
			mr, err = call(access)
		}
		if err != nil {
			return nil, err
		}
		r := &Region{domain: d, mr: mr, addr: uint64(addr), size: size, use: use, pages: own}
		r.lkey, r.rkey = mr.Keys()
		return r, nil
	})
}

// Len returns the region's length in bytes.
func (r *Region) Len() int { return r.size }

// Bytes returns the memory of a region from [Domain.Alloc], which is valid until Close. For any
// other region it returns nil.
func (r *Region) Bytes() []byte { return r.pages }

// Remote returns the region's address and key for a peer. It is zero unless the region is a [Target].
func (r *Region) Remote() Remote {
	if r.use != Target {
		return Remote{}
	}
	return Remote{Addr: r.addr, Size: r.size, Key: r.rkey}
}

// Close deregisters the memory; afterwards the NIC does not touch it. A write that still uses the
// region, from either side, fails its connection.
func (r *Region) Close() error {
	return r.closing.do(func() error {
		defer r.domain.regions.remove(r)
		r.closed.Store(true)
		if err := r.mr.Close(); err != nil {
			return wrap("deregister "+inBytes(r.size), err)
		}
		r.kept.Store(nil)
		if r.pages == nil {
			return nil
		}
		return r.pages.Free()
	})
}
