package cudatest

import (
	"encoding/binary"
	"fmt"
	"math"
	"runtime/debug"
	"strings"
	"sync"

	"github.com/penstock-go/penstock/internal/driver/cuda"
)

// A Kernel is the Go version of a PTX entry, and does the work of the whole grid. A panic counts as
// a GPU fault, after which every call on the mock fails.
type Kernel func(*Call)

var kernels sync.Map

// Register gives every mock the Go version of a PTX entry.
func Register(name string, k Kernel) { kernels.Store(name, k) }

// A Call holds a kernel's parameters. The kernel reads them in order.
type Call struct {
	mock   *Mock
	params []byte
	offset int
}

// Uint32 reads a 32-bit parameter.
func (c *Call) Uint32() uint32 {
	c.offset += 4
	return binary.LittleEndian.Uint32(c.params[c.offset-4:])
}

// Float32 reads a float parameter.
func (c *Call) Float32() float32 { return math.Float32frombits(c.Uint32()) }

// Uint64 reads a 64-bit parameter or a pointer.
func (c *Call) Uint64() uint64 {
	c.offset = (c.offset+7)&^7 + 8
	return binary.LittleEndian.Uint64(c.params[c.offset-8:])
}

// Bytes returns the memory at a pointer. It faults unless that is device or pinned memory.
func (c *Call) Bytes(pointer uint64, n int) []byte {
	m, addr := c.mock, uintptr(pointer)
	m.mu.Lock()
	defer m.mu.Unlock()
	if b := m.deviceBytes(addr, n); b != nil {
		return b
	}
	if b := m.pinnedBytes(addr, n); b != nil {
		return b
	}
	panic(fmt.Sprintf("%d bytes at %#x", n, addr))
}

func (c *Call) run(k Kernel) {
	debug.SetPanicOnFault(true) // for a write to read-only memory
	defer func() {
		if r := recover(); r != nil {
			c.mock.fault.Store(&cuda.Error{Call: "cuEventQuery", Code: IllegalAddress, Text: fmt.Sprint("an illegal memory access was encountered: ", r)})
		}
	}()
	k(c)
}

func (d device) Load(ptx string) (cuda.Module, error) {
	d.m.Stalls.Add(1)
	if !strings.Contains(ptx, ".version") {
		return 0, &cuda.Error{Call: "cuModuleLoadDataEx", Code: 218, Text: "a PTX JIT compilation failed"}
	}
	return create(d.m, d.m.modules, ptx)
}

func (d device) Unload(m cuda.Module) error { return destroy(d.m, d.m.modules, m) }

func (d device) Function(m cuda.Module, name string) (cuda.Function, error) {
	d.m.mu.Lock()
	defer d.m.mu.Unlock()
	k, ok := kernels.Load(name)
	if !ok || !strings.Contains(d.m.modules[m], ".entry "+name+"(") {
		return 0, &cuda.Error{Call: "cuModuleGetFunction", Code: 500, Text: "named symbol not found"}
	}
	d.m.functions = append(d.m.functions, k.(Kernel))
	return cuda.Function(len(d.m.functions)), nil
}

func (d device) Launch(s cuda.Stream, f cuda.Function, l cuda.Launch, params []byte) error {
	d.m.mu.Lock()
	defer d.m.mu.Unlock()
	op := operation{kernel: d.m.functions[f-1]}
	if len(params) > 4096 || l.Block[0]*l.Block[1]*l.Block[2] > 1024 {
		return invalid("cuLaunchKernel", "too many parameters or threads")
	}
	if d.m.spareParams.Len() > 0 {
		op.params = d.m.spareParams.Pop()
	}
	op.params = append(op.params[:0], params...)
	return d.m.enqueue("cuLaunchKernel", s, op)
}
