package gpu_test

import (
	"bytes"
	"errors"
	"runtime"
	"testing"
	"time"
	"weak"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

// deeper calls f that many frames further down the stack.
//
//go:noinline
func deeper(depth int, f func()) {
	if depth == 0 {
		f()
		return
	}
	var padding [64]byte
	deeper(depth-1, f)
	runtime.KeepAlive(&padding)
}

// A small slice of constant length is one that the compiler would put on the stack. At some depths
// the stack then grows, and so moves, within the copy.
func TestCopiesOfASliceSurviveAMovingStack(t *testing.T) {
	cudatest.Both(t, func(t *testing.T, d *gpu.Device) {
		const size, depths = 64, 200
		span, wrong := cudatest.Alloc(t, d.Memory(), size), make(chan bool)
		failures := 0
		for depth := range depths {
			want := bytes.Repeat([]byte{byte(depth + 1)}, size)
			cudatest.Write(t, span, want)
			go deeper(depth, func() {
				got := make([]byte, size)
				err := gpu.Copy(gpu.WrapBytes(got).Span(), span)
				wrong <- err != nil || !bytes.Equal(got, want)
			})
			if <-wrong {
				failures++
			}
		}
		if failures > 0 {
			t.Errorf("the copy was wrong at %d of %d call depths", failures, depths)
		}
	})
}

func TestAWrappedSliceKeepsItsAddress(t *testing.T) {
	data := make([]byte, 64)
	before := gpu.WrapBytes(data).Span().Addr()
	deeper(10_000, func() {})
	if after := gpu.WrapBytes(data).Span().Addr(); after != before {
		t.Errorf("it moved from %#x to %#x", before, after)
	}
}

func TestASliceLivesUntilItsCopyHasRun(t *testing.T) {
	mock := cudatest.Install(t)
	d := mock.Device(t)
	stream, span := cudatest.Stream(t, d), cudatest.Alloc(t, d.Memory(), 4096)
	resume := cudatest.Hold(t, stream)
	source, target := bytes.Repeat([]byte{7}, 4096), make([]byte, 4096)
	slices := []weak.Pointer[byte]{weak.Make(&source[0]), weak.Make(&target[0])}
	testenv.NoError(t, errors.Join(stream.Copy(span, gpu.WrapBytes(source).Span()), stream.Copy(gpu.WrapBytes(target).Span(), span)))
	alive := func() (n int) {
		runtime.GC()
		for _, s := range slices {
			if s.Value() != nil {
				n++
			}
		}
		return n
	}
	if n := alive(); n != 2 {
		mock.Fail(cudatest.IllegalAddress) // so that the copies do not run
		t.Fatalf("%d of 2 slices are alive while their copies wait", n)
	}
	resume()
	for deadline := time.Now().Add(2 * time.Minute); alive() > 0; time.Sleep(time.Millisecond) { // with no further call on the stream
		if time.Now().After(deadline) {
			t.Fatal("the slices are still alive after their copies")
		}
	}
}

func TestCopyingAWrappedSliceAllocatesNothing(t *testing.T) {
	d := cudatest.Install(t).Device(t)
	slice, span := gpu.WrapBytes(make([]byte, 64)).Span(), cudatest.Alloc(t, d.Memory(), 64)
	if n := testing.AllocsPerRun(200, func() { testenv.NoError(t, gpu.Copy(span, slice)) }); n != 0 && !testenv.Race { // the race detector makes pools drop what they hold
		t.Errorf("%v allocations for each copy", n)
	}
}
