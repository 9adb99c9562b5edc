package packet

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/penstock-go/penstock/internal/base/size"
	"github.com/penstock-go/penstock/internal/host/nap"
)

type mmsghdr struct {
	unix.Msghdr
	length uint32
}

// A message holds the buffers that recvmmsg fills, with one datagram or with several that GRO has merged.
type message struct {
	iovec   unix.Iovec
	from    unix.RawSockaddrInet6
	control struct {
		unix.Cmsghdr
		segment, _ int32
	}
	data [maxDatagram]byte
}

type socket struct {
	fd       int
	flow     Flow
	why      string
	headers  [batchSize]mmsghdr
	messages [batchSize]message
	used     int // how many headers the kernel has changed, which need resetting
	batch    []Packet
	poller   poller
	drops    uint32 // the kernel's count, which wraps
	dropped  uint64
}

// OpenSocket reads a flow from a UDP socket. A multicast group is joined on the interface joinOn, if that is not empty.
func OpenSocket(flow Flow, joinOn string) (Reader, error) {
	s := new(socket)
	if err := s.open(flow, joinOn); err != nil {
		return nil, err
	}
	return s, nil
}

func (s *socket) open(flow Flow, joinOn string) error {
	conn, err := listen(flow, joinOn)
	if err != nil {
		return err
	}
	// Keep a duplicate descriptor and close conn. That takes the socket out of Go's poller, which every packet would wake.
	defer conn.Close()
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	if e := raw.Control(func(fd uintptr) { s.fd, err = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) }); e != nil || err != nil {
		return fmt.Errorf("listen on %v: %w", flow, cmp.Or(e, err))
	}
	s.flow, s.used = flow.withoutZones(), batchSize
	s.poller.add(s.fd)

	// These options are not essential, and may fail on an old kernel or for the other address family.
	_ = unix.SetsockoptInt(s.fd, unix.SOL_UDP, unix.UDP_GRO, 1)
	_ = unix.SetsockoptInt(s.fd, unix.SOL_IP, unix.IP_MULTICAST_ALL, 0) // ignore the groups that other sockets have joined
	_ = unix.SetsockoptInt(s.fd, unix.SOL_IPV6, unix.IPV6_MULTICAST_ALL, 0)
	if unix.SetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, socketBuffer) != nil {
		_ = unix.SetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_RCVBUF, socketBuffer)
	}
	if got, err := unix.GetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_RCVBUF); err == nil && got/2 < socketBuffer {
		s.why = fmt.Sprintf("the socket's buffer is only %s, so bursts may be lost: sysctl -w net.core.rmem_max=%d", size.String(got/2), socketBuffer)
	}
	return nil
}

func (s *socket) Read() ([]Packet, error) { return s.poller.read(s.readNow) }

// readNow returns the packets that have arrived, without waiting.
func (s *socket) readNow() ([]Packet, error) {
	for i := range s.used {
		h, m := &s.headers[i], &s.messages[i]
		m.iovec.Base = &m.data[0]
		m.iovec.SetLen(len(m.data))
		h.Iov, h.Name, h.Control = &m.iovec, (*byte)(unsafe.Pointer(&m.from)), (*byte)(unsafe.Pointer(&m.control))
		h.Namelen = unix.SizeofSockaddrInet6
		h.SetIovlen(1)
		h.SetControllen(int(unsafe.Sizeof(m.control)))
	}
	s.used, s.batch = 0, s.batch[:0]
	n, _, errno := unix.Syscall6(unix.SYS_RECVMMSG, uintptr(s.fd), uintptr(unsafe.Pointer(&s.headers)), batchSize, unix.MSG_DONTWAIT, 0, 0)
	if errno == unix.EAGAIN || errno == unix.EINTR {
		return nil, nil
	} else if errno != 0 {
		return nil, fmt.Errorf("receive on %v: %w", s.flow, errno)
	}
	s.used = int(n)
	now := time.Now().UnixNano()
	for i := range s.used {
		h, m := &s.headers[i], &s.messages[i]
		p := Packet{Time: now, From: netip.AddrFrom16(m.from.Addr).Unmap(), Port: s.flow.Port}
		if m.from.Family == unix.AF_INET {
			var address [4]byte // a sockaddr_in has its address where a sockaddr_in6 has Flowinfo
			binary.NativeEndian.PutUint32(address[:], m.from.Flowinfo)
			p.From = netip.AddrFrom4(address)
		}
		if !s.flow.matchesHosts(p.From, s.flow.Address) {
			p.Skip = Foreign
		}
		data, segment := m.data[:h.length], maxDatagram
		if h.Controllen > 0 && m.control.Level == unix.SOL_UDP && m.control.Type == unix.UDP_GRO && m.control.segment > 0 {
			segment = int(m.control.segment)
		}
		for more := true; more; more = len(data) > 0 {
			n := min(segment, len(data))
			p.Data, data = data[:n], data[n:]
			s.batch = append(s.batch, p)
		}
	}
	return s.batch, nil
}

func (s *socket) Status() Status {
	var info [unix.SK_MEMINFO_VARS]uint32
	if getOption(s.fd, unix.SOL_SOCKET, unix.SO_MEMINFO, &info) == nil {
		s.dropped += uint64(info[unix.SK_MEMINFO_DROPS] - s.drops)
		s.drops = info[unix.SK_MEMINFO_DROPS]
	}
	return Status{Source: "socket", Why: s.why, Dropped: s.dropped}
}

func (s *socket) Close() error { return unix.Close(s.fd) }

func getOption[T any](fd, level, name int, value *T) error {
	length := uint32(unsafe.Sizeof(*value))
	_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), uintptr(level), uintptr(name),
		uintptr(unsafe.Pointer(value)), uintptr(unsafe.Pointer(&length)), 0)
	if errno != 0 {
		return errno
	}
	return nil
}

// coalesceTime is how long a reader sleeps after a partial batch, to let more packets arrive. Waking for every packet
// would cost the reader and the kernel's receive path more than handling the packet does.
const coalesceTime = 200 * time.Microsecond

// A poller waits until one of its sockets has packets.
type poller struct {
	files []unix.PollFd
	last  int // packets in the last batch
}

func (w *poller) add(fd int) {
	w.files = append(w.files, unix.PollFd{Fd: int32(fd), Events: unix.POLLIN})
}

// read calls readNow. If that finds no packets, it waits for up to a Tick and tries once more.
func (w *poller) read(readNow func() ([]Packet, error)) ([]Packet, error) {
	if w.last > 0 && w.last < batchSize {
		nap.For(coalesceTime)
	}
	batch, err := readNow()
	if err == nil && len(batch) == 0 {
		if _, err := unix.Poll(w.files, int(Tick/time.Millisecond)); err != nil && !errors.Is(err, unix.EINTR) {
			return nil, fmt.Errorf("wait for packets: %w", err)
		}
		batch, err = readNow()
	}
	w.last = len(batch)
	return batch, err
}
