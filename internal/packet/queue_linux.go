package packet

import (
	"errors"
	"fmt"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/penstock-go/penstock/internal/base/size"
	"github.com/penstock-go/penstock/internal/host/hostmem"
)

// A ring is an AF_XDP ring, in memory that is shared with the kernel. Its counters only increase, and wrap at 32 bits.
type ring[T any] struct {
	mapping            []byte
	producer, consumer *atomic.Uint32
	entries            []T // the length is a power of two
}

func (r *ring[T]) open(fd int, page int64, at unix.XDPRingOffset, n int) (err error) {
	var entry T
	length := int(at.Desc) + n*int(unsafe.Sizeof(entry))
	if r.mapping, err = unix.Mmap(fd, page, length, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_POPULATE); err != nil {
		return err
	}
	r.producer = (*atomic.Uint32)(unsafe.Pointer(&r.mapping[at.Producer]))
	r.consumer = (*atomic.Uint32)(unsafe.Pointer(&r.mapping[at.Consumer]))
	r.entries = unsafe.Slice((*T)(unsafe.Pointer(&r.mapping[at.Desc])), n)
	return nil
}

func (r *ring[T]) at(i uint32) *T { return &r.entries[i&uint32(len(r.entries)-1)] }

// A queue is the AF_XDP socket of one receive queue. Each of its rings has room for every chunk, so neither overflows.
type queue struct {
	fd    int
	umem  []byte       // the packet buffers
	chunk int          // the size of each buffer
	fill  ring[uint64] // gives free chunks to the kernel
	rx    ring[unix.XDPDesc]
	inUse uint32 // entries of rx that the last batch is still using
}

// open creates and binds the socket. The caller must call close even if it fails.
func (q *queue) open(device, index, chunks int, flags uint16) (err error) {
	if q.fd, err = unix.Socket(unix.AF_XDP, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0); errors.Is(err, unix.EAFNOSUPPORT) {
		return fmt.Errorf("this kernel has no AF_XDP (CONFIG_XDP_SOCKETS), so use a UDP socket: %w", errors.ErrUnsupported)
	} else if err != nil {
		return fmt.Errorf("make an AF_XDP socket: %w", err)
	}
	if q.umem, err = hostmem.Map(chunks * q.chunk); err != nil {
		return err
	}
	region := unix.XDPUmemReg{Addr: uint64(hostmem.Addr(q.umem)), Len: uint64(len(q.umem)), Size: uint32(q.chunk)}
	if _, _, errno := unix.Syscall6(unix.SYS_SETSOCKOPT, uintptr(q.fd), unix.SOL_XDP, unix.XDP_UMEM_REG,
		uintptr(unsafe.Pointer(&region)), unsafe.Sizeof(region), 0); errno == unix.ENOBUFS {
		return fmt.Errorf("lock %s for each queue: %w: it needs CAP_IPC_LOCK, or a higher ulimit -l", size.String(len(q.umem)), unix.EPERM)
	} else if errno != 0 {
		return fmt.Errorf("register the packet buffers: %w", errno)
	}
	var offsets unix.XDPMmapOffsets
	if err := errors.Join(
		unix.SetsockoptInt(q.fd, unix.SOL_XDP, unix.XDP_UMEM_FILL_RING, chunks),
		unix.SetsockoptInt(q.fd, unix.SOL_XDP, unix.XDP_UMEM_COMPLETION_RING, 1), // unused, but bind requires it
		unix.SetsockoptInt(q.fd, unix.SOL_XDP, unix.XDP_RX_RING, chunks),
		getOption(q.fd, unix.SOL_XDP, unix.XDP_MMAP_OFFSETS, &offsets),
	); err != nil {
		return fmt.Errorf("make the rings: %w", err)
	}
	if err := errors.Join(
		q.fill.open(q.fd, unix.XDP_UMEM_PGOFF_FILL_RING, offsets.Fr, chunks),
		q.rx.open(q.fd, unix.XDP_PGOFF_RX_RING, offsets.Rx, chunks),
	); err != nil {
		return fmt.Errorf("map the rings: %w", err)
	}
	for i := range q.fill.entries {
		q.fill.entries[i] = uint64(i * q.chunk)
	}
	q.fill.producer.Store(uint32(chunks))

	// Retry on EBUSY, because the kernel releases a queue only some time after its previous socket was closed.
	for deadline := time.Now().Add(5 * time.Second); ; time.Sleep(10 * time.Millisecond) {
		err = unix.Bind(q.fd, &unix.SockaddrXDP{Flags: flags, Ifindex: uint32(device), QueueID: uint32(index)})
		switch {
		case err == nil:
			return nil
		case errors.Is(err, unix.EINVAL) && flags&unix.XDP_USE_SG != 0:
			return fmt.Errorf("bind queue %d for jumbo frames, which needs Linux 6.6: %w", index, err)
		case !errors.Is(err, unix.EBUSY) || time.Now().After(deadline):
			return fmt.Errorf("bind queue %d: %w", index, err)
		}
	}
}

// refill returns the chunks of the last batch to the kernel.
func (q *queue) refill() {
	if q.inUse == 0 {
		return
	}
	from, to := q.rx.consumer.Load(), q.fill.producer.Load()
	for i := range q.inUse {
		*q.fill.at(to + i) = q.rx.at(from+i).Addr &^ uint64(q.chunk-1)
	}
	q.rx.consumer.Store(from + q.inUse)
	q.fill.producer.Store(to + q.inUse)
	q.inUse = 0
}

// next returns the next Ethernet frame, or nil. A frame that spans several chunks is copied to the end of
// scratch. The kernel publishes all of a frame's chunks at once.
func (q *queue) next(scratch *[]byte) []byte {
	first, end, start := q.rx.consumer.Load()+q.inUse, q.rx.producer.Load(), len(*scratch)
	for i := first; i != end; i++ {
		d := q.rx.at(i)
		part, last := q.umem[d.Addr:][:d.Len], d.Options&unix.XDP_PKT_CONTD == 0
		if !last || i != first {
			*scratch = append(*scratch, part...)
			part = (*scratch)[start:]
		}
		if last {
			q.inUse += i - first + 1
			return part
		}
	}
	return nil
}

func (q *queue) zeroCopy() bool {
	var options uint32
	return getOption(q.fd, unix.SOL_XDP, unix.XDP_OPTIONS, &options) == nil && options&unix.XDP_OPTIONS_ZEROCOPY != 0
}

func (q *queue) dropped() uint64 {
	var s unix.XDPStatistics
	_ = getOption(q.fd, unix.SOL_XDP, unix.XDP_STATISTICS, &s) // it cannot fail on an open socket
	return s.Rx_dropped + s.Rx_ring_full
}

func (q *queue) close() (err error) {
	for _, mapping := range [][]byte{q.fill.mapping, q.rx.mapping, q.umem} {
		if mapping != nil {
			err = errors.Join(err, unix.Munmap(mapping))
		}
	}
	if q.fd >= 0 {
		err = errors.Join(err, unix.Close(q.fd))
	}
	return err
}
