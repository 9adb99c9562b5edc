package verbstest

import (
	"runtime"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/cuda"
	"github.com/penstock-go/penstock/internal/host/hostmem"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

// GPUOptions changes how [Fabric.AttachGPU] behaves.
type GPUOptions struct {
	// Withhold makes the GPU say that it needs the GPUDirect flush, and hides a NIC's writes until then.
	Withhold bool
	// CUDACopies moves bytes as on a real GPU even if it is a fake, whose Copies then count the NIC's too.
	CUDACopies bool
}

// AttachGPU lets the NICs reach the first GPU of the current CUDA driver, real or fake, and returns
// it. Where there is none, it ends the test. Only memory from the returned device is known to the NICs.
//
// As a kernel would, the fabric learns of allocations and dma-bufs by standing between the program and that driver.
func (f *Fabric) AttachGPU(t testing.TB, o GPUOptions) *gpu.Device {
	t.Helper()
	if _, err := gpu.Open(0); err != nil {
		testenv.Missing(t, testenv.GPU, err)
	}
	driver, err := cuda.Load()
	testenv.NoError(t, err)
	ctx, err := driver.Open(0)
	testenv.NoError(t, err)
	g := &gpuMemory{Context: ctx, f: f, withhold: o.Withhold, exports: map[fileID]span{}}
	if fake, ok := driver.(visibleMemory); ok && !o.CUDACopies {
		g.mover = directMover{fake}
	} else {
		m := &cudaMover{ctx: ctx}
		m.stream, err = ctx.NewStream()
		testenv.NoError(t, err)
		m.event, err = ctx.NewEvent()
		testenv.NoError(t, err)
		t.Cleanup(func() {
			testenv.NoError(t, ctx.DestroyEvent(m.event))
			testenv.NoError(t, ctx.DestroyStream(m.stream))
		})
		g.mover = m
	}
	f.Do(func() { f.gpu = g })
	t.Cleanup(cuda.Install(&watchedDriver{driver, g}))
	device, err := gpu.Open(0)
	testenv.NoError(t, err)
	return device
}

type watchedDriver struct {
	cuda.Driver
	first *gpuMemory
}

func (d *watchedDriver) Open(ordinal int) (cuda.Context, error) {
	if ordinal == 0 {
		return d.first, nil
	}
	return d.Driver.Open(ordinal)
}

type span struct {
	addr uintptr
	size int
}

func (s span) holds(addr uintptr) bool { return addr-s.addr < uintptr(s.size) }

// gpuMemory is a CUDA context that takes notes. They are under the fabric's lock.
type gpuMemory struct {
	cuda.Context
	f           *Fabric
	mover       mover
	allocations []span
	exports     map[fileID]span
	withhold    bool
	withheld    []withheldWrite
}

type withheldWrite struct {
	addr uintptr
	data []byte
}

type fileID struct{ device, inode uint64 }

func identify(fd int) (fileID, error) {
	var stat unix.Stat_t
	err := unix.Fstat(fd, &stat)
	return fileID{uint64(stat.Dev), stat.Ino}, err //nolint:unconvert // Dev is narrower on some systems
}

// extent returns the bytes from addr to the end of its allocation, or 0 for host memory. g may be nil.
func (g *gpuMemory) extent(addr uintptr) int {
	if g != nil {
		for _, a := range g.allocations {
			if a.holds(addr) {
				return a.size - int(addr-a.addr)
			}
		}
	}
	return 0
}

func (g *gpuMemory) export(id fileID) (s span, ok bool) {
	if g != nil {
		s, ok = g.exports[id]
	}
	return s, ok
}

func (g *gpuMemory) allocated(addr uintptr, n int, err error) {
	if err == nil {
		g.f.Do(func() { g.allocations = append(g.allocations, span{addr, n}) })
	}
}

func (g *gpuMemory) freeing(addr uintptr) {
	g.f.Do(func() {
		gone := span{addr, g.extent(addr)}
		for key, r := range g.f.regions {
			if key == r.lkey && gone.holds(r.addr) {
				_ = g.f.refuse(0, "GPU memory was freed while it was registered")
			}
		}
		for id, export := range g.exports {
			if gone.holds(export.addr) {
				delete(g.exports, id)
			}
		}
		g.withheld = slices.DeleteFunc(g.withheld, func(w withheldWrite) bool { return gone.holds(w.addr) })
		g.allocations = slices.DeleteFunc(g.allocations, func(a span) bool { return a.addr == addr })
	})
}

func (g *gpuMemory) Alloc(n int) (uintptr, error) {
	addr, err := g.Context.Alloc(n)
	g.allocated(addr, n, err)
	return addr, err
}

func (g *gpuMemory) AllocShared(n int) (uintptr, int, error) {
	addr, fd, err := g.Context.AllocShared(n)
	g.allocated(addr, n, err)
	return addr, fd, err
}

func (g *gpuMemory) Free(addr uintptr) error {
	g.freeing(addr)
	return g.Context.Free(addr)
}

func (g *gpuMemory) Unmap(addr uintptr, n int) error {
	g.freeing(addr)
	return g.Context.Unmap(addr, n)
}

func (g *gpuMemory) ExportDMABuf(addr uintptr, n int) (int, error) {
	fd, err := g.Context.ExportDMABuf(addr, n)
	if err != nil {
		return fd, err
	}
	id, err := identify(fd)
	if err != nil {
		unix.Close(fd)
		return -1, err
	}
	g.f.Do(func() { g.exports[id] = span{addr, n} })
	return fd, nil
}

func (g *gpuMemory) Attribute(a cuda.Attribute) int {
	switch {
	case g.withhold && a == cuda.WriteOrdering:
		return 0
	case g.withhold && a == cuda.FlushOptions:
		return cuda.FlushFromHost
	}
	return g.Context.Attribute(a)
}

func (g *gpuMemory) withholdWrite(to, from uintptr, n int) error {
	w := withheldWrite{to, make([]byte, n)}
	g.withheld = append(g.withheld, w)
	return g.mover.move(hostmem.Addr(w.data), from, n)
}

func (g *gpuMemory) FlushRemoteWrites() error {
	g.f.mu.Lock()
	defer g.f.mu.Unlock()
	g.f.counts.Flushes++
	for _, w := range g.withheld {
		if err := g.mover.move(w.addr, hostmem.Addr(w.data), len(w.data)); err != nil {
			return err
		}
	}
	g.withheld = nil
	return g.Context.FlushRemoteWrites()
}

// A mover copies between unified addresses, and waits for it.
type mover interface {
	move(to, from uintptr, n int) error
}

// visibleMemory is a mock GPU, which shows the bytes behind its addresses.
type visibleMemory interface {
	Bytes(addr uintptr, n int) []byte
}

type directMover struct{ visibleMemory }

func (m directMover) move(to, from uintptr, n int) error {
	view := func(addr uintptr) []byte {
		if b := m.Bytes(addr, n); b != nil {
			return b
		}
		return hostmem.At(addr, n)
	}
	copy(view(to), view(from))
	return nil
}

// cudaMover has a stream of its own, which like a NIC is ordered with no other.
type cudaMover struct {
	ctx    cuda.Context
	stream cuda.Stream
	event  cuda.Event
}

func (m *cudaMover) move(to, from uintptr, n int) error {
	if err := m.ctx.Copy(m.stream, to, from, n); err != nil {
		return err
	}
	if err := m.ctx.Record(m.event, m.stream); err != nil {
		return err
	}
	for {
		if done, err := m.ctx.Query(m.event); done || err != nil {
			return err
		}
		runtime.Gosched()
	}
}
