package cufft

import (
	"encoding/binary"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
)

func TestOnlyVersionsThatTheDriverRunsAreTried(t *testing.T) {
	venv := t.TempDir()
	var files []string
	for _, name := range []string{"cufft/lib/libcufft.so.11", "cu13/lib/libcufft.so.12"} {
		path := filepath.Join(venv, "lib/python3.12/site-packages/nvidia", name)
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, nil, 0o644); err != nil {
			t.Fatal(err)
		}
		files = append(files, path)
	}
	t.Setenv("VIRTUAL_ENV", venv)
	t.Setenv(override, "")
	if list := candidates(12040); list[0] != "libcufft.so.11" || !slices.Contains(list, files[0]) || slices.Contains(list, files[1]) {
		t.Errorf("for CUDA 12: %q", list)
	}
	if list := candidates(14000); list[0] != "libcufft.so.12" || !slices.Contains(list, files[1]) {
		t.Errorf("for CUDA 14: %q", list)
	}
	if text := missing(12040, "").Error(); !strings.Contains(text, "libcufft.so.11") || !strings.Contains(text, "pip install nvidia-cufft-cu12") {
		t.Error(text)
	}
}

func setUp(t *testing.T, d *gpu.Device, n int) (*gpu.Stream, gpu.Span) {
	buffer, err := d.Memory().Alloc(n)
	if err != nil {
		t.Fatal(err)
	}
	stream, err := d.NewStream()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _, _ = stream.Close(), buffer.Free() })
	return stream, buffer.Span()
}

func TestAMissingLibraryIsNamed(t *testing.T) {
	t.Setenv(override, "/absent/libcufft.so")
	if _, err := gpu.Count(); err == nil {
		t.Skip("on a machine with a GPU, another test may have loaded the library already")
	}
	stream, data := setUp(t, cudatest.Install(t).Device(t), 8)
	if _, err := NewPlan(stream, data, Shape{1, 1, 1}); err == nil || !strings.Contains(err.Error(), "PENSTOCK_CUFFT is /absent/libcufft.so, which cannot be loaded") {
		t.Error(err)
	}
}

func TestEachCallMayComeFromANewThread(t *testing.T) {
	shape := Shape{Batch: 2, Rows: 2, Columns: 2}
	stream, data := setUp(t, cudatest.Real(t), shape.Bytes())
	values := []complex64{1, 2, 3, 4, 1i, 0, 0, 0}
	raw, _ := binary.Append(nil, binary.LittleEndian, values)
	cudatest.Write(t, data, raw)
	var plan Plan
	for _, call := range []func() error{
		func() (err error) { plan, err = NewPlan(stream, data, shape); return err },
		func() error { return plan.Forward() },
		func() error { return stream.Sync(t.Context()) },
		func() error { return plan.Close() },
	} {
		done := make(chan error)
		go func() {
			runtime.LockOSThread() // and so the thread ends with the goroutine
			done <- call()
		}()
		if err := <-done; err != nil {
			t.Fatal(err)
		}
	}
	if _, err := binary.Decode(cudatest.Read(t, data), binary.LittleEndian, values); err != nil || !slices.Equal(values, []complex64{10, -2, -4, 0, 1i, 1i, 1i, 1i}) {
		t.Errorf("got %v, %v", values, err)
	}
}
