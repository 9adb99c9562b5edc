package locallink

import (
	"net"
	"os"
	"runtime"
	"strconv"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/sock"
)

const (
	// fastFrames is the most time for each frame at which a stream counts as fast, averaged over at least rateWindow. Sleeping
	// and being woken would then take about as long as the wait itself.
	fastFrames = 50 * time.Microsecond
	rateWindow = time.Millisecond
	// pollsPerYield is how often a spinner reads its word before it lets other goroutines run, which takes a global lock.
	pollsPerYield = 4096
)

// spinFor is how long an end of a fast stream polls before it sleeps.
var spinFor = time.Duration(tune("SPIN_US", 100)) * time.Microsecond

func tune(name string, n int) int {
	if v, err := strconv.Atoi(os.Getenv(name)); err == nil {
		return v
	}
	return n
}

// spareCores is how many more goroutines may spin. With few cores none may, as it would take the core of the work that it
// waits for.
var spareCores atomic.Int32

func init() { spareCores.Store(int32(tune("SPINNERS", runtime.GOMAXPROCS(0)/4))) }

// A spinner polls shared memory in place of sleeping: briefly while frames flow fast, and always with Options.BusyPoll.
type spinner struct {
	always bool
	fast   bool
	since  time.Time // the start of the window in which the rate is being measured
	frames uint64    // the stream's count then
}

func newSpinner(conn *sock.Conn, o link.Options) spinner {
	busy, stop := o.StartBusyPoll()
	conn.Defer(stop)
	return spinner{always: busy}
}

// worthwhile reports whether to spin, given how many frames the stream has had.
func (s *spinner) worthwhile(frames uint64) bool {
	if s.always {
		return true
	}
	if spareCores.Load() <= 0 {
		return false
	}
	if elapsed := time.Since(s.since); elapsed >= rateWindow {
		s.fast = frames-s.frames >= uint64(elapsed/fastFrames)
		s.since, s.frames = time.Now(), frames
	}
	return s.fast
}

// spin waits briefly for a word to change. If it returns false, the caller should sleep.
func (s *spinner) spin(word *uint64, old, frames uint64) bool {
	if !s.worthwhile(frames) {
		return false
	}
	if s.always {
		poll(word, old)
		return true
	}
	defer spareCores.Add(1)
	if spareCores.Add(-1) < 0 {
		return false
	}
	for start := time.Now(); time.Since(start) < spinFor; {
		if poll(word, old) {
			return true
		}
	}
	return false
}

// poll reads a word for a microsecond or two, and reports whether it changed. It yields first, because a goroutine that the
// caller has just woken waits for this thread.
func poll(word *uint64, old uint64) bool {
	runtime.Gosched()
	for range pollsPerYield {
		if atomic.LoadUint64(word) != old {
			return true
		}
	}
	return false
}

// A bell wakes a peer that is reading the second socket.
type bell struct {
	socket syscall.RawConn
	write  func(fd uintptr) // made once, so that ringing allocates nothing
}

func newBell(conn *sock.Conn) *bell {
	socket, _ := conn.Sockets[1].(*net.UnixConn).SyscallConn() // it fails only for a nil socket
	message := []byte{0}
	return &bell{socket, func(fd uintptr) { _, _ = unix.Write(int(fd), message) }}
}

// ring never blocks. If the socket is full, the peer has a wake-up to read already. If it has failed, the readers report that.
func (b *bell) ring() { _ = b.socket.Control(b.write) }
