package cudatest

import (
	_ "embed"
	"encoding/binary"
	"sync"
	"testing"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/cuda"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

//go:embed trouble.ptx
var troublePTX string

func init() {
	Register("test_delay", func(c *Call) { time.Sleep(time.Duration(c.Uint64())) })
	Register("test_store", func(c *Call) { binary.LittleEndian.PutUint64(c.Bytes(c.Uint64(), 8), c.Uint64()) })
}

// Load returns one of two kernels: test_delay(nanoseconds) or test_store(pointer, word).
func Load(t testing.TB, d *gpu.Device, name string) *gpu.Kernel { return load(t, d, troublePTX, name) }

func load(t testing.TB, d *gpu.Device, ptx, name string) *gpu.Kernel {
	module, err := d.LoadPTX(ptx)
	testenv.NoError(t, err)
	k, err := module.Kernel(name)
	testenv.NoError(t, err)
	return k
}

// Delay returns a function that enqueues a delay of 5 ms on a stream.
func Delay(t testing.TB, d *gpu.Device) func(*gpu.Stream) {
	k := Load(t, d, "test_delay")
	return func(s *gpu.Stream) {
		if err := s.Launch(k, gpu.Grid{}, gpu.Int64(int64(5*time.Millisecond))); err != nil {
			t.Error(err)
		}
	}
}

// Hold blocks a stream of the mock until resume is called, or the test ends.
func Hold(t testing.TB, s *gpu.Stream) (resume func()) {
	t.Helper()
	gate := make(chan struct{})
	Register("hold", func(*Call) { <-gate })
	testenv.NoError(t, s.Launch(load(t, s.Device(), ".version 6.3 .entry hold()", "hold"), gpu.Grid{}))
	resume = sync.OnceFunc(func() { close(gate) })
	t.Cleanup(resume)
	return resume
}

// IllegalAddress is CUDA_ERROR_ILLEGAL_ADDRESS.
const IllegalAddress = 700

// Fail gives the mock a sticky error: no more work runs, and later calls fail with that code.
func (m *Mock) Fail(code int) {
	m.fault.Store(&cuda.Error{Call: "cuEventQuery", Code: code, Text: "the mock was told to fail"})
}
