package packettest

import (
	"encoding/binary"
	"errors"
	"net"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/penstock-go/penstock/internal/test/testenv"
)

// The generator sends DCA1000 packets, with one system call for each burst.
const (
	Header  = 10
	Payload = 1456
	burst   = 40
)

// ActLikeANIC makes the wire carry single packets, as a cable does. By default, veth delivers a burst to a socket
// in one piece. With gro set, the receiving host merges the packets again, as a NIC's driver can.
func (w Wire) ActLikeANIC(gro bool) {
	w.Sensor.t.Helper()
	testenv.NoError(w.Sensor.t, w.Sensor.Netlink.LinkSetGSOMaxSegs(w.Sensor.Link, 1))
	w.Sensor.ethtool(unix.ETHTOOL_STSO, 0) // else veth skips GRO
	if gro {
		w.Host.ethtool(unix.ETHTOOL_SGRO, 1)
	}
}

func (e *End) ethtool(command, value uint32) {
	e.t.Helper()
	request := struct {
		name [unix.IFNAMSIZ]byte
		data *[2]uint32
		_    [24]byte
	}{data: &[2]uint32{command, value}}
	copy(request.name[:], Device)
	e.Do(func() {
		fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
		testenv.NoError(e.t, err)
		defer unix.Close(fd)
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), unix.SIOCETHTOOL, uintptr(unsafe.Pointer(&request))); errno != 0 {
			testenv.NoError(e.t, errno)
		}
	})
}

// A Generator sends numbered packets, with a thread for each socket. On a veth pair, those threads also
// run the kernel's receive path.
type Generator struct {
	Sockets []*net.UDPConn
	Packets int     // a multiple of 40
	Rate    float64 // 0: as fast as it can
	// Fill, if set, writes the payload of packet n. The first is number 0.
	Fill func(n int, payload []byte)
}

// A Trial is the result of one run of a generator.
type Trial struct {
	Rate        float64 // packets a second
	Sender      float64 // CPU nanoseconds a packet in the generator's threads
	Receiver    float64 // the same in the rest of the process
	Allocations float64 // for each packet
	LossFree    bool
}

// Run sends the packets. It then polls received until that has counted them all, or has stopped rising.
func (g Generator) Run(t testing.TB, received func() uint64) Trial {
	t.Helper()
	var next, sending atomic.Int64
	var wg sync.WaitGroup
	allocated, cpu, start := Mallocs(), cpuTime(unix.CLOCK_PROCESS_CPUTIME_ID), time.Now()
	for _, conn := range g.Sockets {
		wg.Go(func() {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			before := cpuTime(unix.CLOCK_THREAD_CPUTIME_ID)
			if err := g.send(conn, &next, start); err != nil {
				t.Error(err)
			}
			sending.Add(cpuTime(unix.CLOCK_THREAD_CPUTIME_ID) - before)
		})
	}
	wg.Wait()
	n := float64(g.Packets)
	rate := n / time.Since(start).Seconds()
	for seen, still := uint64(0), 0; seen < uint64(g.Packets) && still < 10; time.Sleep(10 * time.Millisecond) {
		still++
		if now := received(); now != seen {
			seen, still = now, 0
		}
	}
	return Trial{
		Rate: rate, Sender: float64(sending.Load()) / n, Receiver: float64(cpuTime(unix.CLOCK_PROCESS_CPUTIME_ID)-cpu-sending.Load()) / n,
		Allocations: float64(Mallocs()-allocated) / n, LossFree: received() == uint64(g.Packets),
	}
}

func (g Generator) send(conn *net.UDPConn, next *atomic.Int64, start time.Time) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	err = errors.Join(raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_UDP, unix.UDP_SEGMENT, Header+Payload) }), err)
	for buffer := make([]byte, burst*(Header+Payload)); err == nil; {
		first := int(next.Add(burst)) - burst
		if first >= g.Packets {
			break
		}
		for i := range burst {
			p := buffer[i*(Header+Payload):][:Header+Payload]
			binary.LittleEndian.PutUint32(p, uint32(first+i+1))
			binary.LittleEndian.PutUint64(p[4:], uint64((first+i)*Payload))
			if g.Fill != nil {
				g.Fill(first+i, p[Header:])
			}
		}
		for g.Rate > 0 && time.Since(start).Seconds() < float64(first)/g.Rate {
			continue // a sleep is too coarse
		}
		_, err = conn.Write(buffer)
	}
	return err
}

// Backlog returns the CPU nanoseconds that a packet costs a reader that never has to wait. It is the median of several
// rounds, each of which sends all its packets before reading any. read returns how many packets it has read.
func (g Generator) Backlog(t testing.TB, read func() int) float64 {
	t.Helper()
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	g.Packets, g.Rate = 8000, 2e5 // slowly, so that veth's own short ring does not overflow
	var costs []float64
	for range 11 {
		testenv.NoError(t, g.send(g.Sockets[0], new(atomic.Int64), time.Now()))
		n, before := 0, cpuTime(unix.CLOCK_THREAD_CPUTIME_ID)
		for more := true; more && n < g.Packets; {
			got := read()
			n, more = n+got, got > 0
		}
		if n == 0 {
			t.Fatalf("none of %d packets came", g.Packets)
		}
		costs = append(costs, float64(cpuTime(unix.CLOCK_THREAD_CPUTIME_ID)-before)/float64(n))
	}
	slices.Sort(costs)
	return costs[len(costs)/2]
}

// Search finds the highest loss-free rate, to within 4% of the generator's top rate, and reports it as metrics.
// try runs a trial at a rate, or at full speed if the rate is 0.
func Search(b *testing.B, try func(rate float64) Trial) (rate float64) {
	b.Helper()
	full := try(0)
	best := full
	if full.LossFree {
		b.Log("the sender is the limit")
	} else {
		b.Logf("the generator reaches %.2f Mpackets/s, with loss", full.Rate/1e6)
	}
	for low, high := 0.0, full.Rate; !full.LossFree && high-low > full.Rate/25; {
		if got := try((low + high) / 2); got.LossFree {
			low, best = (low+high)/2, got
		} else {
			high = (low + high) / 2
		}
	}
	if !best.LossFree {
		b.Fatal("every rate loses packets: the machine is too busy")
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(best.Rate/1e6, "Mpackets/s")
	b.ReportMetric(best.Rate*Payload*8/1e9, "Gbit/s")
	b.ReportMetric(best.Receiver, "receiver-ns/packet")
	b.ReportMetric(full.Sender, "sender+kernel-ns/packet")
	b.ReportMetric(best.Allocations, "allocs/packet")
	return best.Rate
}

// Compare runs a benchmark, which returns its rate, for a socket without GRO, one with it, and XDP.
func Compare(b *testing.B, queues int, run func(b *testing.B, w Wire, source string) float64) {
	bestSocket := 0.0
	for _, name := range []string{"socket", "socket-gro", "xdp"} {
		b.Run(name, func(b *testing.B) {
			w := NewWire(b, 1500, queues)
			w.ActLikeANIC(name == "socket-gro")
			if name != "xdp" {
				bestSocket = max(bestSocket, run(b, w, "socket"))
			} else if rate := run(b, w, name); bestSocket > 0 {
				b.ReportMetric(rate/bestSocket, "×socket")
			}
		})
	}
}

func cpuTime(clock int32) int64 {
	var now unix.Timespec
	_ = unix.ClockGettime(clock, &now) // it cannot fail
	return now.Nano()
}

// Mallocs returns how many objects the process has allocated.
func Mallocs() uint64 {
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return m.Mallocs
}
