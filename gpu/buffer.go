package gpu

import (
	"errors"
	"fmt"
	"os"
	"sync/atomic"

	"github.com/penstock-go/penstock/internal/base/size"
)

// A Buffer is one contiguous allocation. It is not garbage collected: call [Buffer.Free].
type Buffer struct {
	memory Memory
	addr   uintptr
	mapped uintptr // the address that kernels use for pinned memory, which may differ from addr
	n      int
	host   []byte // nil in device memory
	file   *os.File
	free   func() error // nil for wrapped memory
	onFree []func()
	freed  atomic.Bool

	readOnly bool
}

// Memory returns the memory that holds the buffer.
func (b *Buffer) Memory() Memory { return b.memory }

// Len returns the buffer's size in bytes.
func (b *Buffer) Len() int { return b.n }

// ReadOnly reports whether the buffer is from [Memory.ImportReadOnly]. It may be nil.
func (b *Buffer) ReadOnly() bool { return b != nil && b.readOnly }

// Span returns the whole buffer.
func (b *Buffer) Span() Span { return Span{buffer: b, n: b.n} }

// File returns the file by which another process imports a buffer from [Memory.AllocShared], or
// nil for any other buffer. The buffer owns the file.
func (b *Buffer) File() *os.File { return b.file }

// ExportDMABuf exports a buffer in device memory as a dma-buf, which a NIC can register. The dma-buf
// covers whole pages, and offset is where the buffer starts in it. The caller must close the file.
func (b *Buffer) ExportDMABuf() (file *os.File, offset int, err error) {
	if !b.memory.OnDevice() {
		return nil, 0, fmt.Errorf("export a dma-buf: the buffer is in %s memory, not on a GPU", b.memory)
	}
	addr, page := b.Span().Addr(), os.Getpagesize()
	offset = int(addr % uintptr(page))
	fd, err := b.memory.device.ctx.ExportDMABuf(addr-uintptr(offset), size.RoundUp(offset+b.n, page))
	if err != nil {
		return nil, 0, fmt.Errorf("export %s of %s memory as a dma-buf: %w", size.String(b.n), b.memory, err)
	}
	return os.NewFile(uintptr(fd), "dma-buf"), offset, nil
}

// Free releases the buffer. First, wait for all work that uses it, and deregister it from any NIC.
// Afterwards, using one of its spans panics. A second call does nothing.
func (b *Buffer) Free() error {
	if b.freed.Swap(true) {
		return nil
	}
	var err error
	if b.free != nil {
		err = b.free()
	}
	if b.file != nil {
		err = errors.Join(err, b.file.Close())
	}
	for _, f := range b.onFree {
		f()
	}
	return err
}

// OnFree makes [Buffer.Free] call f once it has released the memory. Call it before sharing the buffer.
func (b *Buffer) OnFree(f func()) { b.onFree = append(b.onFree, f) }

// A Span is a range of bytes within a buffer. It does not own them, and is valid only as long as
// the buffer, ring slot or frame that it came from. The zero Span is empty.
type Span struct {
	buffer    *Buffer
	offset, n int
}

// Len returns the span's size in bytes.
func (s Span) Len() int { return s.n }

// Offset returns the position of the span's first byte within its buffer.
func (s Span) Offset() int { return s.offset }

// Buffer returns the buffer in which the span lies.
func (s Span) Buffer() *Buffer { return s.buffer }

// Memory returns the memory that holds the span.
func (s Span) Memory() Memory {
	if s.buffer == nil {
		return Host
	}
	return s.buffer.memory
}

// Slice returns the bytes from lo up to hi. It panics if they are out of range.
func (s Span) Slice(lo, hi int) Span {
	if lo < 0 || hi < lo || hi > s.n {
		panic(sliceError{lo, hi, s.n})
	}
	return Span{s.buffer, s.offset + lo, hi - lo}
}

// A sliceError is formatted only when it is printed, which lets the compiler inline Slice.
type sliceError struct{ lo, hi, n int }

func (e sliceError) Error() string {
	return fmt.Sprintf("gpu: slice [%d:%d] of a span of %d bytes", e.lo, e.hi, e.n)
}

// Addr returns the address of the first byte, for a NIC or another library. For a kernel, use
// [Pointer] instead: on some systems, kernels see imported or wrapped pinned memory at another address.
func (s Span) Addr() uintptr {
	if s.buffer == nil {
		return 0
	}
	s.checkLive()
	return s.buffer.addr + uintptr(s.offset)
}

// Bytes returns the span's memory, not a copy. It panics for device memory. Do not keep the slice
// after [Buffer.Free]: using it then crashes the process.
func (s Span) Bytes() []byte {
	if s.buffer == nil {
		return nil
	}
	s.checkLive()
	if s.buffer.memory.OnDevice() {
		panic("gpu: the CPU cannot touch " + s.buffer.memory.String() + " memory: copy it to the host first, with stages.ToHost or gpu.Copy")
	}
	return s.buffer.host[s.offset : s.offset+s.n : s.offset+s.n]
}

// mayBeGoMemory reports whether the garbage collector may own the buffer's memory.
func (b *Buffer) mayBeGoMemory() bool { return b.free == nil && b.host != nil }

func (s Span) checkLive() {
	if s.buffer.freed.Load() {
		panic("gpu: use of a freed buffer")
	}
}
