package verbstest

import (
	"errors"
	"maps"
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
	// CUDACopies makes the NIC move bytes by CUDA copies even on the mock GPU, whose Copies then includes them.
	CUDACopies bool
}

// AttachGPU lets the NICs reach the first GPU of the current CUDA driver, real or mock, and returns
// it. Where there is none, it ends the test. Only memory from the returned device is known to the NICs.
//
// It wraps the CUDA driver, so that the fabric learns of allocations and dma-bufs, as Linux would.
func (f *Fabric) AttachGPU(t testing.TB, o GPUOptions) *gpu.Device {
	t.Helper()
	if _, err := gpu.Open(0); err != nil {
		testenv.Missing(t, testenv.GPU, err)
	}
	driver := testenv.Must(cuda.Load())
	ctx := testenv.Must(driver.Open(0))
	g := &gpuMemory{Context: ctx, f: f, withhold: o.Withhold, exports: map[fileID]span{}}
	if mock, ok := driver.(mockGPU); ok && !o.CUDACopies {
		g.dma = directDMA(mock)
	} else {
		g.dma = cudaDMA(t, ctx)
	}
	f.Do(func() { f.gpu = g })
	t.Cleanup(cuda.Install(&trackingDriver{driver, g}))
	return testenv.Must(gpu.Open(0))
}

type trackingDriver struct {
	cuda.Driver
	first *gpuMemory
}

func (d *trackingDriver) Open(ordinal int) (cuda.Context, error) {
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

// gpuMemory is a CUDA context that tracks allocations. The fabric's lock guards its fields.
type gpuMemory struct {
	cuda.Context
	f           *Fabric
	dma         dmaFunc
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

// extent returns the bytes from addr to the end of its allocation, or 0 for host memory.
func (g *gpuMemory) extent(addr uintptr) int {
	for _, a := range g.allocations {
		if a.holds(addr) {
			return a.size - int(addr-a.addr)
		}
	}
	return 0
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
				_ = g.f.misused(0, "GPU memory was freed while it was registered")
			}
		}
		maps.DeleteFunc(g.exports, func(_ fileID, export span) bool { return gone.holds(export.addr) })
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
	if err == nil {
		id := testenv.Must(identify(fd))
		g.f.Do(func() { g.exports[id] = span{addr, n} })
	}
	return fd, err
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
	return g.dma(hostmem.Addr(w.data), from, n)
}

func (g *gpuMemory) FlushRemoteWrites() error {
	g.f.mu.Lock()
	defer g.f.mu.Unlock()
	g.f.counts.Flushes++
	for _, w := range g.withheld {
		if err := g.dma(w.addr, hostmem.Addr(w.data), len(w.data)); err != nil {
			return err
		}
	}
	g.withheld = nil
	return g.Context.FlushRemoteWrites()
}

// A dmaFunc copies between host or device addresses, and waits for the copy.
type dmaFunc func(to, from uintptr, n int) error

// A mockGPU gives the CPU the bytes behind its device addresses.
type mockGPU interface {
	Bytes(addr uintptr, n int) []byte
}

func directDMA(mock mockGPU) dmaFunc {
	view := func(addr uintptr, n int) []byte {
		if b := mock.Bytes(addr, n); b != nil {
			return b
		}
		return hostmem.At(addr, n)
	}
	return func(to, from uintptr, n int) error {
		copy(view(to, n), view(from, n))
		return nil
	}
}

// cudaDMA copies on a stream of its own. Like a NIC's writes, its copies are not ordered with other streams.
func cudaDMA(t testing.TB, ctx cuda.Context) dmaFunc {
	stream, event := testenv.Must(ctx.NewStream()), testenv.Must(ctx.NewEvent())
	t.Cleanup(func() { testenv.NoError(t, errors.Join(ctx.DestroyEvent(event), ctx.DestroyStream(stream))) })
	return func(to, from uintptr, n int) error {
		err := errors.Join(ctx.Copy(stream, to, from, n), ctx.Record(event, stream))
		for done := false; !done && err == nil; runtime.Gosched() {
			done, err = ctx.Query(event)
		}
		return err
	}
}
