package packet

import (
	"cmp"
	"encoding/binary"
	"flag"
	"net"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	pt "github.com/penstock-go/penstock/internal/packet/packettest"
)

var (
	senders = flag.Int("senders", max(runtime.NumCPU()/2, 1), "the threads that send, each to a queue of its own")
	trial   = flag.Duration("trial", time.Second, "how long each rate is tried; the sources' buffers can hide some 30 ms of it")
)

// BenchmarkSource finds the highest rate at which one goroutine reads every packet and copies it to its
// place in 16 MiB. One sender cannot reach that, so there are several. As they may still be the limit,
// it also gives the CPU time that a reader with no time to sleep takes for a packet.
func BenchmarkSource(b *testing.B) {
	pt.Compare(b, *senders, func(b *testing.B, w pt.Wire, source string) float64 {
		g := pt.Generator{Sockets: onePerQueue(b, w)}
		r, ring := open(b, w, source, Flow{Port: port}), make([]byte, 11520*pt.Payload)
		clear(ring)
		read := func() int {
			batch, err := r.Read()
			if err != nil {
				b.Error(err)
			}
			for _, p := range batch {
				copy(ring[int(binary.LittleEndian.Uint32(p.Data))*pt.Payload%len(ring):], p.Data[pt.Header:])
			}
			return len(batch)
		}
		b.ReportMetric(g.Backlog(b, read), "busy-reader-ns/packet")

		var received atomic.Uint64
		var stop atomic.Bool
		var wg sync.WaitGroup
		defer wg.Wait()
		defer stop.Store(true)
		wg.Go(func() {
			for !stop.Load() && !b.Failed() {
				received.Add(uint64(read()))
			}
		})
		return pt.Search(b, func(rate float64) pt.Trial {
			g.Rate, g.Packets = rate, int(cmp.Or(rate, 4e5*float64(*senders))*trial.Seconds())/40*40
			received.Store(0)
			return g.Run(b, received.Load)
		})
	})
}

// onePerQueue returns a socket for each queue. Which queue a socket gets is random, so it tries them.
func onePerQueue(b *testing.B, w pt.Wire) []*net.UDPConn {
	var r Reader
	var err error
	if w.Host.Do(func() { r, err = OpenXDP(Flow{Port: port}, pt.Device, "") }); err != nil {
		b.Fatal(err)
	}
	defer r.Close()
	queues := r.(*xdp).queues
	sockets := make([]*net.UDPConn, len(queues))
	for slices.Contains(sockets, nil) {
		conn := w.Sensor.Dial(pt.Host, port)
		if _, err := conn.Write([]byte{1}); err != nil {
			b.Fatal(err)
		}
		expect(b, r, pt.Sensor, []byte{1})
		sockets[slices.IndexFunc(queues, func(q *queue) bool { return q.inUse > 0 })] = conn
	}
	return sockets
}
