package cudatest

import (
	_ "embed"
	"encoding/binary"
	"sync"
	"testing"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/cuda"
)

//go:embed trouble.ptx
var troublePTX string

func init() {
	Register("test_delay", func(c *Call) { time.Sleep(time.Duration(c.Uint64())) })
	Register("test_store", func(c *Call) { binary.LittleEndian.PutUint64(c.Bytes(c.Uint64(), 8), c.Uint64()) })
}

// Load returns test_delay(nanoseconds) or test_store(pointer, word).
func Load(t testing.TB, d *gpu.Device, name string) *gpu.Kernel {
	t.Helper()
	module, err := d.LoadPTX(troublePTX)
	if err != nil {
		t.Fatal(err)
	}
	k, err := module.Kernel(name)
	if err != nil {
		t.Fatal(err)
	}
	return k
}

// Delay returns a function that holds a stream up for 5 ms.
func Delay(t testing.TB, d *gpu.Device) func(*gpu.Stream) {
	k := Load(t, d, "test_delay")
	return func(s *gpu.Stream) {
		if err := s.Launch(k, gpu.Grid{}, gpu.Int64(int64(5*time.Millisecond))); err != nil {
			t.Error(err)
		}
	}
}

// Hold stops a mock's stream until resume is called, or the test ends.
func Hold(t testing.TB, s *gpu.Stream) (resume func()) {
	t.Helper()
	gate := make(chan struct{})
	Register("hold", func(*Call) { <-gate })
	module, err := s.Device().LoadPTX(".version 6.3 .entry hold()")
	if err != nil {
		t.Fatal(err)
	}
	k, err := module.Kernel("hold")
	if err == nil {
		err = s.Launch(k, gpu.Grid{})
	}
	if err != nil {
		t.Fatal(err)
	}
	resume = sync.OnceFunc(func() { close(gate) })
	t.Cleanup(resume)
	return resume
}

// IllegalAddress is CUDA_ERROR_ILLEGAL_ADDRESS.
const IllegalAddress = 700

// Fail gives the mock a sticky error: no more work runs, and later calls fail with that code.
func (f *Mock) Fail(code int) {
	f.fault.Store(&cuda.Error{Call: "cuEventQuery", Code: code, Text: "the mock was told to fail"})
}
