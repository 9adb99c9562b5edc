package cudatest

import (
	_ "embed"
	"encoding/binary"
	"testing"
	"time"

	"github.com/penstock-go/penstock/gpu"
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
