package gpu_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"os"
	"strings"
	"testing"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/cuda"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

// checkKernelReaches has a kernel store a word in the middle of a pinned span.
func checkKernelReaches(t *testing.T, d *gpu.Device, span gpu.Span) {
	t.Helper()
	s, word := cudatest.Stream(t, d), span.Slice(16, 24)
	clear(word.Bytes())
	testenv.NoError(t, errors.Join(s.Launch(cudatest.Load(t, d, "test_store"), gpu.Grid{}, gpu.Pointer(word), gpu.Int64(77)), s.Sync(t.Context())))
	if got := binary.LittleEndian.Uint64(word.Bytes()); got != 77 {
		t.Errorf("the host reads %d", got)
	}
}

func TestKernelsReachEveryKindOfPinnedMemory(t *testing.T) {
	test := func(t *testing.T, d *gpu.Device) {
		checkKernelReaches(t, d, cudatest.Alloc(t, d.Pinned(), 100))
		shared, err := d.Pinned().AllocShared(5000)
		testenv.NoError(t, err)
		checkKernelReaches(t, d, shared.Span())
		imported, err := d.Pinned().Import(shared.File(), 5000)
		testenv.NoError(t, err)
		checkKernelReaches(t, d, imported.Span())
		wrapped, err := d.Pinned().Wrap(shared.Span().Addr()+4096, 100)
		testenv.NoError(t, err)
		checkKernelReaches(t, d, wrapped.Span())
		testenv.NoError(t, errors.Join(imported.Free(), shared.Free()))

		_, err = d.Pinned().Wrap(cudatest.Alloc(t, gpu.Host, 100).Addr(), 100)
		if err == nil || !strings.Contains(err.Error(), "wrap it as gpu.Host") {
			t.Errorf("wrapping ordinary memory as pinned: %v", err)
		}
	}
	t.Run("at another address", func(t *testing.T) {
		mock := cudatest.Install(t)
		mock.NoHostPointer = true
		test(t, mock.Device(t))
	})
	cudatest.Both(t, test)
}

// noRegistration is the current driver, real or mock, but for cuMemHostRegister.
type noRegistration struct{ cuda.Driver }

type noRegistrationContext struct{ cuda.Context }

func (d noRegistration) Open(ordinal int) (cuda.Context, error) {
	ctx, err := d.Driver.Open(ordinal)
	return noRegistrationContext{ctx}, err
}

func (noRegistrationContext) Pin(uintptr, int) error {
	return &cuda.Error{Call: "cuMemHostRegister", Code: cuda.NotSupported}
}

func TestPinnedMemoryWhereRegistrationIsRefused(t *testing.T) {
	cudatest.Both(t, func(t *testing.T, _ *gpu.Device) {
		driver, err := cuda.Load()
		testenv.NoError(t, err)
		t.Cleanup(cuda.Install(noRegistration{driver}))
		d, err := gpu.Open(0)
		testenv.NoError(t, err)
		for _, n := range []int{100, 100, 3 << 20} {
			b, err := d.Pinned().Alloc(n)
			testenv.NoError(t, err)
			span := b.Span()
			if span.Addr()%uintptr(os.Getpagesize()) != 0 || !bytes.Equal(span.Bytes(), make([]byte, n)) {
				t.Errorf("the %d bytes at %#x are not zeroed and page-aligned", n, span.Addr())
			}
			checkKernelReaches(t, d, span)
			testenv.NoError(t, b.Free())
		}
		if mock, ok := driver.(*cudatest.Mock); ok && mock.Buffers() != 0 {
			t.Errorf("%d buffers are left", mock.Buffers())
		}
	})
}
