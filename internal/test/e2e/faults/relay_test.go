//go:build linux

package faults

import (
	"fmt"
	"math"
	"math/rand/v2"
	"net"
	"strconv"
	"sync"
	"testing"
	"time"
)

// ownLoopback returns an address on which nobody else takes a port, even while it is unused.
func ownLoopback() string {
	return fmt.Sprintf("127.%d.%d.%d", 1+rand.N(254), rand.N(256), 1+rand.N(254))
}

// A relay stands between a producer's tcp link and its consumers.
type relay struct {
	front, behind string        // its own address, and the producer's
	flags         []string      // for the producer
	pace          time.Duration // for each byte of a frame; set before the first connection

	mu        sync.Mutex
	changed   *sync.Cond
	wires     []*wire
	allowance int  // bytes that may still pass
	mute      bool // new sockets carry only the set-up towards the consumer
	busyUntil time.Time
}

// A wire is one relayed socket.
type wire struct {
	consumer, producer   *net.TCPConn
	spared, closed, mute bool
	carried              int // bytes, both ways
}

func (r *rig) relay() *relay { return newRelay(r.T) }

func newRelay(t testing.TB) *relay {
	l, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.ParseIP(ownLoopback())})
	if err != nil {
		t.Fatal(err)
	}
	behind := net.JoinHostPort(ownLoopback(), strconv.Itoa(l.Addr().(*net.TCPAddr).Port))
	x := &relay{flags: []string{"--listen=" + behind, "--advertise=" + l.Addr().String()}, front: l.Addr().String(), behind: behind, allowance: math.MaxInt}
	x.changed = sync.NewCond(&x.mu)
	t.Cleanup(func() {
		l.Close()
		x.reset(func(*wire) bool { return true })
	})
	go func() {
		for {
			consumer, err := l.AcceptTCP()
			if err != nil {
				return
			}
			producer, err := net.Dial("tcp", behind)
			if err != nil {
				consumer.Close()
				continue
			}
			w := &wire{consumer: consumer, producer: producer.(*net.TCPConn)}
			x.mu.Lock()
			x.wires, w.mute = append(x.wires, w), x.mute
			x.mu.Unlock()
			go x.carry(w, w.consumer, w.producer)
			go x.carry(w, w.producer, w.consumer)
		}
	}()
	return x
}

// carry copies one way. While the relay is cut, not even the end of the stream gets through.
func (x *relay) carry(w *wire, to, from *net.TCPConn) {
	defer to.Close()
	const setup = 3 // the bytes by which a producer takes a connection
	for buffer, total := make([]byte, 16<<10), 0; ; {
		n, err := from.Read(buffer)
		if total += n; from == w.producer && w.mute && total > setup && err == nil {
			continue
		}
		if from == w.producer && x.pace > 0 && n > 1024 { // messages would not wait behind frames
			time.Sleep(time.Until(x.reserve(n)))
		}
		for rest := buffer[:n]; ; {
			passed := x.admit(w, len(rest))
			if _, err := to.Write(rest[:passed]); err != nil {
				return
			}
			if rest = rest[passed:]; len(rest) == 0 {
				break
			}
		}
		if err != nil {
			return
		}
	}
}

// reserve returns when a link of the relay's pace would have carried n more bytes.
func (x *relay) reserve(n int) time.Time {
	x.mu.Lock()
	defer x.mu.Unlock()
	if idle := time.Now().Add(-2 * time.Millisecond); x.busyUntil.Before(idle) { // a sleep runs over by about that
		x.busyUntil = idle
	}
	x.busyUntil = x.busyUntil.Add(time.Duration(n) * x.pace)
	return x.busyUntil
}

func (x *relay) setMute(mute bool) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.mute = mute
}

func (x *relay) admit(w *wire, n int) int {
	x.mu.Lock()
	defer x.mu.Unlock()
	for x.allowance == 0 && !w.spared && !w.closed {
		x.changed.Wait()
	}
	if !w.spared && !w.closed {
		n = min(n, x.allowance)
		x.allowance -= n
	}
	w.carried += n
	return n
}

// spare exempts the connections so far from cuts.
func (x *relay) spare() {
	x.mu.Lock()
	defer x.mu.Unlock()
	for _, w := range x.wires {
		w.spared = true
	}
}

// cutAfter lets n more bytes pass, and then holds back the rest.
func (x *relay) cutAfter(n int) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.allowance = n
	x.changed.Broadcast()
}

func (x *relay) restore() { x.cutAfter(math.MaxInt) }

func (x *relay) isCut() bool {
	x.mu.Lock()
	defer x.mu.Unlock()
	return x.allowance == 0
}

// reset sends both ends of the chosen sockets a TCP reset. What was held back is lost.
func (x *relay) reset(chosen func(*wire) bool) {
	x.mu.Lock()
	defer x.mu.Unlock()
	for _, w := range x.wires {
		if !w.closed && chosen(w) {
			w.closed = true
			for _, socket := range []*net.TCPConn{w.consumer, w.producer} {
				_ = socket.SetLinger(0) // it may have been closed
				socket.Close()
			}
		}
	}
	x.changed.Broadcast()
}

// resetNewest resets one socket of the latest connection. They are dialled in parallel, so it may be any of them.
func (x *relay) resetNewest() { x.reset(func(w *wire) bool { return w == x.wires[len(x.wires)-1] }) }

// resetDataSocket resets one socket that carries frames: the busiest of those that have not been reset.
func (x *relay) resetDataSocket() {
	x.mu.Lock()
	busiest := &wire{}
	for _, w := range x.wires {
		if !w.closed && w.carried > busiest.carried {
			busiest = w
		}
	}
	x.mu.Unlock()
	x.reset(func(w *wire) bool { return w == busiest })
}

// carried returns the bytes so far, both ways.
func (x *relay) carried() (n int) {
	x.mu.Lock()
	defer x.mu.Unlock()
	for _, w := range x.wires {
		n += w.carried
	}
	return n
}
