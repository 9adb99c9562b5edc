package locallink

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/host/hostmem"
)

// This file lets the GPU itself tell a consumer that a frame is in its slot. A kernel makes the copy, and then writes the
// transfer's ticket to a page of host memory that the consumer maps. After a fault, or the producer's death, it writes nothing.
//
// The page is the producer's, because unpinning one of the consumer's would wait for all the GPU's work whenever a consumer left.
// It therefore outlives connections, and no ticket is used twice: an evicted consumer cannot take another's signal for its own.

//go:embed copy.ptx
var copyPTX string

const (
	signalPageSize = 4096
	signalSize     = 128
	// These are as in copy.cu.
	copyThreads, copyBlockBytes, copyAlignment = 256, 16 << 10, 16
)

// A signal is one lane's part of the page. Each word holds the ticket of the newest copy that has got that far.
type signal struct{ begun, done atomic.Uint64 }

func signalAt(page []byte, lane int) *signal {
	return (*signal)(unsafe.Pointer(&page[lane*signalSize]))
}

// A signaller holds one GPU's kernel and page. Making or freeing those waits for all the GPU's work, so the listeners share them.
type signaller struct {
	device   *gpu.Device
	module   *gpu.Module
	kernel   *gpu.Kernel
	page     *gpu.Buffer
	readOnly *os.File // the page, for consumers
	tickets  atomic.Uint64
	users    int // under signallers' lock
}

var signallers = struct {
	sync.Mutex
	of map[*gpu.Device]*signaller
}{of: map[*gpu.Device]*signaller{}}

// retainSignaller returns the signaller for a ring, or nil if the producer's CPU must post every frame.
func retainSignaller(ring gpu.Memory) *signaller {
	if !ring.OnDevice() {
		return nil
	}
	signallers.Lock()
	defer signallers.Unlock()
	s := signallers.of[ring.Device()]
	if s == nil {
		s = &signaller{device: ring.Device()}
		if err := s.open(); err != nil { // some systems cannot pin shared memory
			_ = s.free()
			return nil
		}
		signallers.of[s.device] = s
	}
	s.users++
	return s
}

func (s *signaller) open() (err error) {
	if s.page, err = s.device.Pinned().AllocShared(signalPageSize); err != nil {
		return err
	}
	// A consumer that could write to the page could show another one a torn frame. Only this user may open it again.
	if s.readOnly, err = os.Open(fmt.Sprint("/proc/self/fd/", s.page.File().Fd())); err != nil {
		return err
	}
	if err = s.page.File().Chmod(0o400); err != nil {
		return err
	}
	if s.module, err = s.device.LoadPTX(copyPTX); err == nil {
		s.kernel, err = s.module.Kernel("copy_and_signal")
	}
	return err
}

// release undoes retainSignaller. The caller's copies must have ended.
func (s *signaller) release() error {
	if s == nil {
		return nil
	}
	signallers.Lock()
	defer signallers.Unlock()
	if s.users--; s.users > 0 {
		return nil
	}
	delete(signallers.of, s.device)
	return s.free()
}

func (s *signaller) free() (err error) {
	if s.module != nil {
		err = s.module.Close()
	}
	if s.readOnly != nil {
		s.readOnly.Close()
	}
	if s.page != nil {
		err = errors.Join(err, s.page.Free())
	}
	return err
}

// canCopy reports whether the kernel suits these two spans.
func (s *signaller) canCopy(dst, src gpu.Span) bool {
	return s != nil && (dst.Addr()|src.Addr())%copyAlignment == 0
}

// copy enqueues a copy that signals the ticket in a lane. A lane's copies must not overlap.
func (s *signaller) copy(stream *gpu.Stream, dst, src gpu.Span, lane int, ticket uint64) error {
	grid := gpu.Grid{Blocks: [3]int{(src.Len() + copyBlockBytes - 1) / copyBlockBytes}, Threads: [3]int{copyThreads}}
	words := s.page.Span().Slice(lane*signalSize, (lane+1)*signalSize)
	return stream.Launch(s.kernel, grid, gpu.Pointer(dst), gpu.Pointer(src), gpu.Int64(int64(src.Len())),
		gpu.Pointer(words), gpu.Int64(int64(ticket)), gpu.Int32(int32(lane)))
}

// mapSignal maps the producer's page, if it has given the connection a lane there.
func (r *receiver) mapSignal(ctx context.Context) error {
	lane := atomic.LoadUint64(r.queue.lane)
	if lane == 0 {
		return nil
	}
	files, err := receiveFiles(ctx, r.Conn, 1)
	if err != nil {
		return err
	}
	defer files[0].Close()
	page, err := hostmem.ImportReadOnly(files[0], signalPageSize)
	if err != nil {
		return fmt.Errorf("map the producer's signals: %w", err)
	}
	r.Defer(func() { _ = hostmem.Unmap(page) })
	r.early.signal = signalAt(page, int((lane-1)%maxLanes))
	return nil
}
