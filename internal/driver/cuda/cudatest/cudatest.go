// Package cudatest gives tests a GPU: the real one, or a mock. Only tests import it.
//
// The mock's device memory faults when the CPU touches it, and its streams run asynchronously. Code
// that omits a copy or an event therefore fails on the mock as it would on hardware.
package cudatest

import (
	"testing"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

// Real returns the machine's first GPU, or ends the test if there is none.
func Real(t testing.TB) *gpu.Device {
	t.Helper()
	d, err := gpu.Open(0)
	if err != nil {
		testenv.Missing(t, testenv.GPU, err)
	}
	return d
}

// Both runs a test on the mock, as subtest "mock", and on the real GPU, as subtest "GPU".
func Both(t *testing.T, test func(*testing.T, *gpu.Device)) {
	t.Run("mock", func(t *testing.T) { test(t, Install(t).Device(t)) })
	t.Run("GPU", func(t *testing.T) { test(t, Real(t)) })
}

// Write copies data to the start of a span in any memory.
func Write(t testing.TB, dst gpu.Span, data []byte) {
	t.Helper()
	testenv.NoError(t, gpu.Copy(dst, gpu.WrapBytes(data).Span()))
}

// Read returns a copy of a span in any memory.
func Read(t testing.TB, src gpu.Span) []byte {
	t.Helper()
	data := make([]byte, src.Len())
	testenv.NoError(t, gpu.Copy(gpu.WrapBytes(data).Span(), src))
	return data
}

// Alloc returns n bytes that are freed when the test ends.
func Alloc(t testing.TB, m gpu.Memory, n int) gpu.Span {
	b := testenv.Must(m.Alloc(n))
	t.Cleanup(func() { _ = b.Free() })
	return b.Span()
}

// Stream returns a stream that is closed when the test ends.
func Stream(t testing.TB, d *gpu.Device) *gpu.Stream {
	s := testenv.Must(d.NewStream())
	t.Cleanup(func() { _ = s.Close() })
	return s
}
