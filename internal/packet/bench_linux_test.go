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

	pt "github.com/penstock-go/penstock/internal/packet/packettest"
)

var senders = flag.Int("senders", max(runtime.NumCPU()/2, 1), "the threads that send, each to a queue of its own")

// BenchmarkSource finds the highest rate at which one goroutine reads every packet and copies it to its
// place in 16 MiB. One sender cannot reach that, so there are several.
func BenchmarkSource(b *testing.B) {
	pt.Compare(b, *senders, func(b *testing.B, w pt.Wire, source string) float64 {
		g := pt.Generator{Sockets: onePerQueue(b, w)}
		r, ring := open(b, w, source, Flow{Port: port}), make([]byte, 11520*pt.Payload)
		clear(ring)
		var received atomic.Uint64
		var stop atomic.Bool
		var wg sync.WaitGroup
		defer wg.Wait()
		defer stop.Store(true)
		wg.Go(func() {
			for !stop.Load() {
				batch, err := r.Read()
				if err != nil {
					b.Error(err)
					return
				}
				for _, p := range batch {
					copy(ring[int(binary.LittleEndian.Uint32(p.Data))*pt.Payload%len(ring):], p.Data[pt.Header:])
				}
				received.Add(uint64(len(batch)))
			}
		})
		return pt.Search(b, func(rate float64) pt.Trial {
			// A trial takes a second, of which the sources' buffers can hide a few hundredths.
			g.Rate, g.Packets = rate, int(cmp.Or(rate, 4e5*float64(*senders)))/40*40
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
		sockets[slices.IndexFunc(queues, func(q *queue) bool { return q.lent > 0 })] = conn
	}
	return sockets
}
